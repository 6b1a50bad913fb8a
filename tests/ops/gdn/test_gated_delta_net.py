"""The gated delta net and its norm."""

import functools

import pytest
import torch

from kernel_routes.kernels.gdn import chunked, heuristics
from kernel_routes.ops import library
from kernel_routes.ops.gated_delta_net import advance_delta_net, gated_delta_net
from kernel_routes.ops.gated_norm import gated_rms_norm
from support import gpus
from support.delta_nets import Inputs, exact, inputs, pools, starts, with_vectors
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, inside_nans, relative_error

ROUNDING = {torch.bfloat16: 2**-9, torch.float16: 2**-12}


def assert_same_states(states, slot, others, other_slot):
    assert_same_bits(states.recurrent[slot], others.recurrent[other_slot])
    assert_same_bits(states.conv[slot], others.conv[other_slot])


def alone(x):
    """One sequence in one call: its outputs, and pools with its state in slot 0."""
    states = pools(x, 1, [0], has_initial_state=[False])
    return advance_delta_net(*x, starts([len(x.qkv)], x.qkv.device), states), states


@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, (2, 4)), (torch.float16, (1, 3))])
def test_only_the_result_is_rounded(where, dtype, heads):
    lengths = [2, 0, 37, 1]
    x = inputs(sum(lengths), *heads, device=where, dtype=dtype)
    states = pools(x, 4, [3, 1, 0, 2], has_initial_state=[False] * 4)
    out = advance_delta_net(*x, starts(lengths, where), states)
    exact_out, exact_states = exact(x, lengths)
    assert relative_error(out, exact_out) < ROUNDING[dtype]
    assert relative_error(states.recurrent[[3, 0, 2]], exact_states[[0, 2, 3]]) < 2e-6
    assert_same_bits(states.conv[0], x.qkv[36:39].T)
    assert states.recurrent[1].isnan().all()
    assert_same_bits(gated_delta_net(*x, starts(lengths, where)), out)


@pytest.mark.parametrize("channels_first", [True, False])
def test_any_cut_keeps_the_bits(where, channels_first):
    x = inputs(45, device=where)
    whole, final = alone(x)
    states = pools(x, 3, [2], channels_first=channels_first)
    first = 0
    for length in (1, 1, 2, 19, 1, 3, 18):
        rows = slice(first, first + length)
        states = with_vectors(states, has_initial_state=[first])
        out = advance_delta_net(*x.rows(rows), starts([length], where), states)
        assert_same_bits(out, whole[rows])
        first += length
    assert_same_states(states, 2, final, 0)


@pytest.mark.parametrize("empty_sequences", [0, 40])  # With many, it counts as a decode batch.
def test_a_mixed_batch_with_checkpoints_and_padding(where, empty_sequences):
    x = inputs(30, device=where)
    whole, _ = alone(x)
    after = functools.cache(lambda tokens: alone(x.rows(slice(tokens)))[1])
    # What each sequence has seen, and where it stops. The third and fourth are padding.
    spans = [(9, 10), (0, 1), (0, 1), (0, 5), (9, 30), (9, 14), (0, 4)]
    spans += [(0, 0)] * empty_sequences
    unused = [9] * empty_sequences
    states = pools(
        x,
        10,
        [1, 2, -1, 0, 3, 4, 5, *unused],
        has_initial_state=[first > 0 for first, _ in spans],
        checkpoint_offsets=[0, 1, 1, 2, 17, 1, 4, *unused],
        checkpoint_slots=[9, 0, 9, 9, 6, 7, 8, *unused],
    )._replace(padding_slot=0)
    states = states._replace(slots=torch.stack([states.slots.int()] * 2, dim=1)[:, 0])
    states.recurrent[[1, 3, 4]] = after(9).recurrent[0]
    states.conv[[1, 3, 4]] = after(9).conv[0]
    rows = [token for span in spans for token in range(*span)]
    batch = x.rows([*rows, 0, 0, 0])
    out = torch.full((len(rows) + 3, 2, 128), torch.nan, dtype=x.qkv.dtype, device=where)
    lengths = [end - first for first, end in spans]
    advance_delta_net(*batch, starts(lengths, where), states, out=out)

    expected = torch.cat((whole[rows], torch.zeros_like(whole[:3])))
    expected[2:8] = 0
    assert_same_bits(out, expected)
    for slot, tokens in {1: 10, 2: 1, 3: 30, 4: 14, 5: 4, 6: 26, 7: 10, 8: 4}.items():
        assert_same_states(states, slot, after(tokens), 0)
    assert states.recurrent[[0, 9]].isnan().all()
    assert states.conv[[0, 9]].isnan().all()


@pytest.mark.parametrize("length", [1, 5])
def test_a_slot_past_the_pool_gives_nan(where, length):
    x = inputs(1 + length, device=where)
    states = pools(x, 1, [0, 1], has_initial_state=[False, False])
    out = advance_delta_net(*x, starts([1, length], where), states)
    assert out.isnan().flatten(1).all(1).tolist() == [False] + [True] * length


def test_a_rank_gets_the_bits_of_its_heads(where):
    x = inputs(5, 2, 4, device=where)
    heads = torch.tensor([1, 3, 6, 7])  # The second head of q and of k, and their value heads.
    channels = (128 * heads[:, None] + torch.arange(128)).flatten()
    qkv = inside_nans(x.qkv[:, channels], 3, 2)
    shard = qkv, x.a[:, 2:], x.b[:, 2:], x.conv_weight[channels], x.a_log[2:], x.dt_bias[2:]
    whole = gated_delta_net(*x, starts([5], where))
    assert_same_bits(gated_delta_net(*shard, starts([5], where)), whole[:, 2:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_block_has_the_same_bits(device, emulate_on_the_cpu, monkeypatch):
    x = inputs(70, 1, 1, device=device)
    results = []
    for block in heuristics.BLOCKS:
        monkeypatch.setattr(heuristics, "choose", lambda *_, block=block: block)
        monkeypatch.setattr(library, "_plans", {})
        results.append(alone(x))
    for out, states in results[1:]:
        assert_same_bits(out, results[0][0])
        assert_same_states(states, 0, results[0][1], 0)


@pytest.mark.parametrize("heads", [(1, 1), (2, 6), (1, 33)])  # 33 gates take two warps.
def test_decode_has_the_bits_of_prefill(where, heads):
    x = inputs(3, *heads, device=where)
    whole, final = alone(x)
    states = pools(x, 1, [0, -1])
    for rows in (slice(0, 2), slice(2, 3)):
        states = with_vectors(states, has_initial_state=[rows.start, 0])
        cu_seqlens = starts([rows.stop - rows.start, 0], where)
        assert_same_bits(advance_delta_net(*x.rows(rows), cu_seqlens, states), whole[rows])
    assert_same_states(states, 0, final, 0)


@pytest.mark.gpu
def test_a_graph_follows_the_batch_on_the_device():
    x = inputs(600, 16, 32, device="cuda")
    whole, final = alone(x)
    step = x.rows([0] * 4)
    states = pools(x, 5, [-1] * 4, has_initial_state=[False] * 4)
    cu_seqlens = starts([1] * 4, "cuda")
    replay = capture(lambda: advance_delta_net(*step, cu_seqlens, states))
    for token in range(600):
        for static, values in zip(step[:3], x[:3], strict=True):
            static[:] = values[token]
        states.slots.fill_(-1)
        states.slots[token % 4] = 3
        states.has_initial_state.fill_(token > 0)
        assert_same_bits(replay()[token % 4], whole[token])
    assert_same_states(states, 3, final, 0)


def test_gradients_of_packed_sequences(where, monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_HEAD_TOKENS", 1)  # The CPU takes one key head at a time.
    lengths = [3, 61, 0, 70, 1, 9]
    tokens = sum(lengths)
    x = Inputs(*(each.clone() for each in inputs(tokens + 2, 2, 4, device=where)))
    x.qkv[tokens:] = torch.nan
    wide = Inputs(*(each.double().requires_grad_() for each in x))
    x = Inputs(*(each.requires_grad_() for each in x))
    pull = gaussian(tokens + 2, 4, 128, seed=4, device=where)
    out = gated_delta_net(*x, starts(lengths, where))
    ours = torch.autograd.grad(out, x, pull)
    theirs = torch.autograd.grad(exact(wide, lengths)[0], wide, pull[:tokens].double())
    for found, expected in zip(ours, theirs, strict=True):
        assert relative_error(found, expected) < (1e-4 if found.dtype == torch.float32 else 2**-8)


def test_gradients_without_a_convolution(where):
    x = inputs(7, 1, 3, device=where)
    qkv = x.qkv.clone().requires_grad_()
    out = gated_delta_net(qkv, x.a, x.b, None, x.a_log, x.dt_bias, starts([7], where))
    wide = x._replace(qkv=qkv.detach().double().requires_grad_(), conv_weight=None)
    pull = gaussian(7, 3, 128, seed=4, device=where)
    (expected,) = torch.autograd.grad(exact(wide, [7])[0], wide.qkv, pull.double())
    assert relative_error(torch.autograd.grad(out, qkv, pull)[0], expected) < 2**-8


def test_autocast_rounds_master_weights_as_a_server_holds_them():
    x = inputs(5, size=16)
    masters = [each.float().requires_grad_() for each in x]
    with torch.autocast("cpu", torch.bfloat16):
        out = gated_delta_net(*masters, starts([5]), head_size=16)
    rounded = [each.bfloat16() for each in x]
    assert_same_bits(out.detach(), gated_delta_net(*rounded, starts([5]), head_size=16))
    assert all(each.abs().sum() > 0 for each in torch.autograd.grad(out.sum(), masters))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, s: (x._replace(qkv=x.qkv[:, :384]), s), "are not q, k and v"),
        (lambda x, s: (x._replace(b=x.b[:1]), s), r"b has shape \[1, 2\]"),
        (lambda x, s: (x._replace(a_log=x.a_log.double()), s), "a_log must be"),
        (lambda x, s: (x, s._replace(recurrent=s.recurrent.bfloat16())), "must be torch.float32"),
        (lambda x, s: (x, s._replace(recurrent=s.recurrent.mT)), "must be dense"),
        (lambda x, s: (x, s._replace(conv=s.conv.mT)), "convolution state has shape"),
        (lambda x, s: (x, s._replace(conv=None)), "weight and its state"),
        (lambda x, s: (x, s._replace(slots=s.slots[:0])), "slots has shape"),
        (lambda x, s: (x, s._replace(slots=None)), "slots must be a tensor, not NoneType"),
        (lambda x, s: (x, s._replace(has_initial_state=[0])), "must be a tensor, not list"),
        (lambda x, s: (x._replace(conv_weight=x.conv_weight[:, :0]), s), "has no taps"),
        (lambda x, s: (x, s._replace(checkpoint_slots=s.slots)), "checkpoint_offsets and"),
        (
            lambda x, s: (
                x._replace(conv_weight=x.conv_weight[:, 1:]),
                s._replace(conv=s.conv[..., 1:]),
            ),
            "width 4, not 3",
        ),
    ],
)
def test_bad_operands_are_named(change, message, monkeypatch):
    gpus.emulate(monkeypatch)
    x = inputs(2)
    x, states = change(x, pools(x, 1, [0]))
    with pytest.raises((TypeError, ValueError), match=message):
        advance_delta_net(*x, starts([2]), states)


@pytest.mark.parametrize("offset", [0, 3])
def test_the_gated_norm_and_its_gradients(where, offset):
    x = gaussian(7, 3, 128, scale=0.01, device=where)
    gate = inside_nans(gaussian(7, 3 * 128, scale=4, seed=1, device=where), offset, 8)
    operands = [x, gate.unflatten(1, (3, 128)), gaussian(128, seed=2, device=where)]
    wide = [each.double().requires_grad_() for each in operands]
    operands = [each.requires_grad_() for each in operands]
    out = gated_rms_norm(*operands, 1e-5)
    normed = wide[0] / (wide[0].square().mean(2, keepdim=True) + 1e-5).sqrt()
    expected = normed * wide[2] * wide[1] * wide[1].sigmoid()
    assert relative_error(out.detach(), expected.detach()) < 2**-9
    assert_same_bits(gated_rms_norm(x[5, 1], operands[1][5, 1], operands[2], 1e-5), out[5, 1])
    pull = gaussian(7, 3, 128, seed=3, device=where)
    ours = torch.autograd.grad(out, operands, pull)
    for found, exact_one in zip(ours, torch.autograd.grad(expected, wide, pull), strict=True):
        assert relative_error(found, exact_one) < 2**-8
