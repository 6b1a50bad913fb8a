"""One rank of a Gloo group. It holds its share of each parallel result against one rank's."""

import pytest
import torch
import torch.distributed as dist

from kernel_routes.ops import (
    DeterministicFFN,
    deterministic_all_reduce,
    deterministic_ffn,
    deterministic_linear,
    deterministic_reduce_scatter,
)
from support.ffn import output_and_gradients, tensors_for
from support.ranks import join_group
from support.tensors import assert_same_bits, gaussian


def share(tensor, dim, *groups):
    for group in filter(None, groups):
        tensor = tensor.chunk(group.size(), dim)[group.rank()]
    return tensor


def check_ffn(device, tp, sequence_parallel, cp):
    for tokens, dim in (((8,), -2), ((3, 24), -2), ((24, 3), 0)):
        gradient, x, *weights = tensors_for(tokens, device)
        expected = output_and_gradients(deterministic_ffn, gradient, x, *weights)
        layout = {"tp_group": tp, "sequence_parallel": sequence_parallel, "cp_group": cp}
        module = DeterministicFFN(*weights[2].shape, **layout, sequence_dim=dim, device=device)
        module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))

        mine = (dim, cp, tp if sequence_parallel else None)
        x = share(x, *mine).clone().requires_grad_()
        out = module(x).mul_(1)
        out.backward(share(gradient, *mine))
        assert_same_bits(out.detach(), share(expected[0], *mine))
        assert_same_bits(x.grad, share(expected[1], *mine))
        for weight, whole, axis in zip(module.parameters(), expected[2:], (0, 0, 1), strict=True):
            assert_same_bits(weight.grad, share(whole, axis, tp))


def check_sums(device, group, collective, tokens, rows):
    shapes = (tokens, rows), (tokens, 128), (rows, 128), (rows,)
    gradient, x, weight, bias = (gaussian(*s, seed=i, device=device) for i, s in enumerate(shapes))
    expected = output_and_gradients(deterministic_linear, gradient, x, weight, bias)

    def row_parallel(x, weight, bias):
        partial = deterministic_linear(x, weight, shards=group.size())
        return collective(partial, group, dtype=x.dtype, bias=bias)

    rows_of = group if collective is deterministic_reduce_scatter else None
    shards = share(x, 1, group), share(weight, 1, group)
    found = output_and_gradients(row_parallel, share(gradient, 0, rows_of), *shards, bias)
    assert_same_bits(found[0], share(expected[0], 0, rows_of))
    for ours, whole in zip(found[1:3], expected[1:3], strict=True):
        assert_same_bits(ours, share(whole, 1, group))
    assert_same_bits(found[3], expected[3])


def check_refusals(device, group):
    partial = torch.zeros(3, 8, device=device)
    with pytest.raises(ValueError, match="shared equally"):
        deterministic_reduce_scatter(partial, group, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="float32"):
        deterministic_all_reduce(partial.bfloat16(), group, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="multiple of 128"):
        DeterministicFFN(64, 192, tp_group=group)


def main(world, device):
    layouts = [(world, False, None), (world, True, None), (None, False, world)]
    if world.size() == 4:
        tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        cp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        layouts += [(tp, False, cp), (tp, True, cp)]
    for layout in layouts:
        check_ffn(device, *layout)
    check_sums(device, world, deterministic_all_reduce, 5, 40)
    check_sums(device, world, deterministic_all_reduce, 131, 1024)  # Too large to gather.
    check_sums(device, world, deterministic_reduce_scatter, 12, 40)
    if world.size() > 1:
        check_refusals(device, world)
    dist.barrier()
    dist.destroy_process_group()
    print(f"{len(layouts)} layouts agree")


if __name__ == "__main__":
    main(*join_group())
