"""One rank of a gather. Each knows every rank's input, and so what it must receive."""

import contextlib
import faulthandler
import itertools
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from kernel_routes.comm import b12x, ipc
from kernel_routes.comm.gatherer import B12X, GLOO, IPC, Gatherer
from kernel_routes.cuda.shared_buffer import SharedBuffer
from kernel_routes.ops import all_gather, all_gather_pair
from kernel_routes.ops.gather import connection_of
from kernel_routes.routes.gather import model as route
from support import b12x_on_gloo
from support.ranks import join_group

FP8 = torch.float8_e4m3fn
DTYPES = (torch.float16, torch.bfloat16, torch.float32, FP8)
# -0.0, subnormals, signalling and quiet NaNs with payloads, and all ones, at both widths.
SPECIAL_WORDS = (
    0x80000000,
    0x80008000,
    1,
    0x00010001,
    0x7F800001,
    0x7FC12345,
    0x7D017F81,
    2**32 - 1,
)
SPECIAL = torch.tensor(SPECIAL_WORDS, dtype=torch.uint32).view(torch.uint8)


def bytes_of(rank, shape, dtype):
    generator = torch.Generator().manual_seed(rank)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    values = torch.randint(256, size, dtype=torch.uint8, generator=generator)
    known = torch.cat([SPECIAL.roll(4 * rank), torch.arange(256).byte()])[: values.numel()]
    values.view(-1)[: len(known)] = known
    return values


def assert_gathers(group, device, by, *kinds, dim=-1, offset=0):
    """`kinds` are one shape and type, or two. `by` is the transport, or None for the standard."""
    gatherer = connection_of(group, device).gatherer
    expected_calls = {name: count + (name == by) for name, count in gatherer.calls.items()}
    tensors = []
    for shape, dtype in kinds:
        padding = (offset * dtype.itemsize,) * 2
        wider = torch.nn.functional.pad(bytes_of(group.rank(), shape, dtype), padding)
        tensors.append(wider.to(device).view(dtype)[..., offset : offset + shape[-1]])
    if len(tensors) == 1:
        outputs = [all_gather(*tensors, group, dim)]
    else:
        outputs = all_gather_pair(*tensors, group, dim)
    for out, (shape, dtype) in zip(outputs, kinds, strict=True):
        expected = torch.cat([bytes_of(rank, shape, dtype) for rank in range(group.size())], dim)
        assert out.dtype == dtype
        assert torch.equal(out.view(torch.uint8).cpu(), expected), (kinds, dim, offset)
    assert gatherer.calls == expected_calls, (kinds, dim, gatherer.unavailable())


def check_bytes(group, device):
    own = IPC if device.type == "cuda" else GLOO
    for dtype, width, dim in itertools.product(DTYPES, (1, 33, 132, 448), (0, -1)):
        for rows, offset in ((1, 0), (3, 1 + group.rank()), (8, 0)):
            assert_gathers(group, device, own, ((rows, width), dtype), dim=dim, offset=offset)
    for (a, b), dim in itertools.product(itertools.permutations(DTYPES, 2), (0, -1)):
        assert_gathers(group, device, own, ((5, 131), a), ((5, 56), b), dim=dim)
    assert_gathers(group, device, own, ((8, 4, 576), FP8), dim=1)  # DCP's queries.
    assert_gathers(group, device, own, ((8, 75_971), DTYPES[1]), ((2, 5001), FP8))  # Many rounds.
    for rows in (9, 0):
        assert_gathers(group, device, None, ((rows, 40), FP8), ((1, 3), torch.float32))


def check_compiled(group, device):
    def doubled(x):
        return 2 * all_gather(x, group)

    compiled = torch.compile(doubled, fullgraph=True, backend="aot_eager", dynamic=True)
    calls = connection_of(group, device).gatherer.calls
    before = sum(calls.values())
    for rows in (512, 2):
        out = compiled(torch.full((rows, 3), group.rank(), device=device))
        assert out[-1, ::3].tolist() == list(range(0, 2 * group.size(), 2))
    assert sum(calls.values()) == before + 1


def check_replays(group, device):
    """An odd number of gathers, on two streams, with a late rank that changes."""
    kinds = [((8, 448), torch.bfloat16), ((8, 113), torch.float32), ((3, 40_001), FP8)]
    tensors = [bytes_of(group.rank(), *kind).to(device) for kind in kinds]
    a, b, c = (x.view(dtype) for x, (_, dtype) in zip(tensors, kinds, strict=True))
    wholes = [
        torch.cat([bytes_of(rank, *kind) for rank in range(group.size())], dim).to(device)
        for kind, dim in zip([*kinds, kinds[0]], (1, 1, 0, 1), strict=True)
    ]
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        outputs = [*all_gather_pair(a, b, group)]
        with torch.cuda.stream(side):
            outputs.append(all_gather(c, group, 0))
        outputs.append(all_gather(a, group))
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    for replay in range(1001):
        for tensor in (*tensors, *wholes):
            tensor += 1
        if replay % 25 == 0 and group.rank() == replay // 200 % group.size():
            torch.cuda.synchronize()
            time.sleep(0.02)
        graph.replay()
        for out, whole in zip(outputs, wholes, strict=True):
            wrong += (out.view(torch.uint8) != whole).sum()
    assert wrong == 0


def check_failed_set_up(world, device):
    def refuse(*_):
        raise RuntimeError("no peer access")

    faults = [
        (SharedBuffer, "open", refuse, "on rank 1, no peer access"),
        (SharedBuffer, "allocate", refuse, "on rank 1, no peer access"),
        (SharedBuffer, "fill", lambda *_, **__: None, "writes from peers do not arrive"),
    ]
    faults = [
        (ipc, "_node", lambda: "another", "more than one node"),
        *faults * (device.type == "cuda"),
    ]
    for owner, name, fault, reason in faults:
        group = dist.new_group()
        with (
            mock.patch.object(owner, name, fault) if world.rank() == 1 else contextlib.nullcontext()
        ):
            if device.type == "cpu":
                with pytest.raises(ipc.UnavailableError, match=reason):
                    ipc.connect(group, 0)
                continue
            assert reason in connection_of(group, device).gatherer.unavailable()[IPC]
        assert_gathers(group, device, None, ((2, 33), FP8))


def check_limits(world, device):
    with mock.patch.dict(os.environ, VLLM_DCP_A2A_MAX_TOKENS=str(3 * world.rank())):
        group = dist.new_group()
        assert connection_of(group, device).gatherer.max_tokens == 3
    assert_gathers(group, device, None, ((4, 8), FP8))
    with pytest.raises(ValueError, match="no dimension 2"):
        all_gather(torch.zeros(1, 8, device=device), group, 2)


def check_groups(world, device):
    """DCP shares TP's transports only with the same ranks in the same order."""
    everyone = list(range(world.size()))
    half, _ = dist.new_subgroups(2)

    def coordinator(ranks, group):
        return SimpleNamespace(
            ranks=ranks, world_size=len(ranks), cpu_group=group, device_group=group, all_gather=None
        )

    x, loaded = torch.zeros(1, device=device), SimpleNamespace(device=device)
    for ranks, group, is_shared in (
        (everyone, dist.new_group(), True),
        (everyone[::-1], dist.new_group(), False),
        (dist.get_process_group_ranks(half), half, world.size() == 2),
    ):
        tp, dcp = coordinator(everyone, dist.new_group()), coordinator(ranks, group)
        report = route.Gather(loaded, {"TP": tp, "DCP": dcp}).report()
        assert (route.find(tp, x) is route.find(dcp, x)) == is_shared
        assert any("TP and DCP" in name for name in report.calls) == is_shared
        assert route.find(dcp, x).size == len(ranks)


def check_choice_of_transport(device):
    for choice, expected in (("auto", [B12X, GLOO]), ("b12x", [B12X]), ("IPC", [GLOO])):
        with mock.patch.dict(os.environ, KERNEL_ROUTES_GATHER_TRANSPORT=choice):
            assert list(Gatherer(dist.new_group(), device).transports) == expected
    for finding, expected in ((ipc.LOST_WRITES, []), ("no peer access", [B12X])):
        refusal = ipc.UnavailableError(f"on rank 1, {finding}")
        with mock.patch.object(ipc, "connect", side_effect=refusal):
            assert list(Gatherer(dist.new_group(), torch.device("cuda", 0)).transports) == expected


def check_b12x(world, device):
    fp16, bf16, fp32, _ = DTYPES
    with contextlib.ExitStack() as stack:
        launches, group = b12x_on_gloo.install(stack), dist.new_group()
        for kinds, widths in (
            ([((3, 132), bf16)], [272]),
            ([((8, 1), fp16)], [16]),
            ([((1, 56), fp32)], [224]),
            ([((8, 448), FP8)], [448]),
            ([((5, 132), bf16), ((5, 56), fp32)], [272, 224]),
        ):
            for dim, offset in ((-1, 0), (0, 0), (-1, 1)):
                assert_gathers(group, device, B12X, *kinds, dim=dim, offset=offset)
                assert launches[-1] == widths
        assert_gathers(group, device, B12X, ((8, 4, 576), FP8), dim=1)
        for kinds in (
            [((3, 33), FP8)],
            [((3, 5), fp32)],
            [((8, 4, 16), bf16)],
            [((3, 8), bf16), ((2, 8), bf16)],
        ):
            assert_gathers(group, device, GLOO, *kinds)
        assert_gathers(group, device, None, ((9, 8), bf16))
        gatherer = connection_of(group, device).gatherer
        for tokens in (1, 5):  # SGLang's queries: heads first.
            x = bytes_of(group.rank(), (12, tokens, 32), FP8)
            (out,) = gatherer.try_gather([x], 0, token_dim=1)
            assert torch.equal(out, torch.cat([bytes_of(r, x.shape, FP8) for r in range(2)]))
            assert launches[-1] == [12 * 32]

        check_choice_of_transport(device)

        import b12x.comm.pcie as pcie

        with contextlib.ExitStack() as fault:
            if world.rank() == 1:
                fault.enter_context(mock.patch.object(pcie, "plan", side_effect=OSError("full")))
                fault.enter_context(mock.patch.object(pcie, "is_supported", return_value=False))
            assert_gathers(group, device, GLOO, ((1, 800), FP8))
            unsupported = connection_of(dist.new_group(), device).gatherer.unavailable()
        assert unsupported == {B12X: "on rank 1, b12x does not support these GPUs"}
        found = connection_of(group, device).gatherer.unavailable()
        assert found == {"B12X, rows of 800 bytes": "on rank 1, full"}
        assert_gathers(group, device, GLOO, ((1, 1 << 20), FP8))  # Its channel would take 64 MiB.
        assert b12x.WORLD_SIZES == pcie.pcie_dcp_a2a.SUPPORTED_WORLD_SIZES


def fail(group, device, fault):
    x = torch.ones(1, 64, device=device)
    all_gather(x, group).cpu()
    if group.rank() == 1 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    faulthandler.dump_traceback_later(
        float(os.environ["KERNEL_ROUTES_GATHER_TIMEOUT"]) + 4, exit=True
    )
    print("received", all_gather(x[:, : 8 if group.rank() == 1 else 64], group).cpu())


def main(world, device, task):
    device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    if task == "b12x":
        check_b12x(world, device)
    elif task == "bytes":
        checks = [check_bytes, check_failed_set_up, check_limits, check_groups]
        checks += [check_compiled] * (world.size() == 2) + [check_replays] * (device.type == "cuda")
        for check in checks:
            check(world, device)
    else:
        return fail(world, device, task)
    dist.barrier()
    dist.destroy_process_group()
    print("every byte arrived")


if __name__ == "__main__":
    main(*join_group())
