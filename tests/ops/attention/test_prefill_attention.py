"""Prefill attention: on the CPU, through the emulator and on a GPU."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import scaled_dot_product_attention

from kernel_routes import tiles
from kernel_routes.cuda import device as devices
from kernel_routes.errors import RouteError
from kernel_routes.kernels.attention import attention_cpu, prefill_backward
from kernel_routes.ops.prefill_attention import prefill_attention
from support import gpus, graphs
from support.dense_batches import converted, cut, prefill, starts_of
from support.kv_caches import Batch, Sequence, random_sequences
from support.tensors import assert_same_bits, gaussian, relative_error

OPTIONS = [
    {},
    {"window": 70, "scale": 0.2},
    {"softcap": 3.0, "sinks": torch.float32, "window": 100},
    {"sinks": torch.bfloat16},
]


def name_of(options):
    return "-".join(options) or "plain"


def with_sinks(options, heads, device):
    if "sinks" not in options:
        return options
    return options | {"sinks": gaussian(heads, scale=4, dtype=options["sinks"], device=device)}


def assert_close_to_float64(out, sequences, bound=2.6e-3, **options):
    """Rounding the result alone to BF16 gives 1.7e-3. No single row may be far off either."""
    exact = torch.cat([each.exact(**options) for each in sequences])
    assert relative_error(out, exact) < bound
    assert ((out - exact).norm(dim=2) / exact.norm(dim=2)).max() < 2.5 * bound


def assert_matches_float64_and_decode(sequences, **options):
    out = prefill(sequences, **options)
    assert_close_to_float64(out, sequences, **options)
    assert_same_bits(out, Batch(sequences).attend(**options))


@pytest.mark.parametrize(("head_size", "group"), [(64, 7), (128, 4), (256, 3)])
def test_a_mixed_batch_matches_float64_with_the_bits_of_decode(where, head_size, group):
    shapes = [(20, 20), (0, 0), (1, 1), (0, 5), (9, 260)]
    assert_matches_float64_and_decode(random_sequences(shapes, 2, group, head_size, where))


@pytest.mark.parametrize("options", OPTIONS[1:], ids=name_of)
def test_windows_soft_caps_and_sinks_match_float64_with_the_bits_of_decode(where, options):
    sequences = random_sequences([(8, 260), (3, 3)], 1, 4, 128, where)
    assert_matches_float64_and_decode(sequences, **with_sinks(options, 4, where))


@pytest.mark.parametrize("window", [None, 1100])
def test_spans_of_two_lengths_have_the_bits_of_decode(where, window):
    assert_matches_float64_and_decode(random_sequences([(2, 1537)], 1, 4, 64, where), window=window)


def test_float16_matches_float64_with_the_bits_of_decode(where):
    sequences = random_sequences([(4, 150), (3, 3)], 1, 2, 64, where)
    sequences = [converted(each, torch.Tensor.half) for each in sequences]
    out = prefill(sequences)
    assert_close_to_float64(out, sequences, bound=2.6e-3 / 8)
    assert_same_bits(out, Batch(sequences, packed=False).attend())


@pytest.mark.parametrize("window", [None, 1, 45])
def test_bits_do_not_depend_on_the_cuts_the_dropped_keys_or_the_other_heads(where, window):
    (whole,) = random_sequences([(200, 200)], 2, 1, 64, where)
    out = prefill([whole], window=window)
    assert_close_to_float64(out, [whole], window=window)
    cuts = [(0, 1), (1, 64), (64, 131), (131, 199), (199, 200)]
    firsts = [max(start + 1 - (window or 200), 0) for start, _ in cuts]
    chunks = [cut(whole, *ends, first) for ends, first in zip(cuts, firsts, strict=True)]
    one_rank = [converted(each, lambda x: x[:, 1:]) for each in chunks]
    first_positions = torch.tensor(firsts, dtype=torch.int32, device=where)
    assert_same_bits(prefill(one_rank, window=window, first_positions=first_positions), out[:, 1:])


def test_the_cpu_takes_any_head_size_with_the_same_bits_in_any_chunks(monkeypatch):
    sequences = random_sequences([(45, 45)], 2, 3, 24, "cpu")
    out = prefill(sequences, window=20)
    assert_close_to_float64(out, sequences, window=20)
    monkeypatch.setattr(attention_cpu, "_MOST_TERMS", 20000)
    assert_same_bits(prefill(sequences, window=20), out)


def test_one_sequences_nans_do_not_reach_its_neighbours(where):
    sequences = random_sequences([(3, 70), (5, 70), (3, 70)], 1, 4, 128, where)
    first_positions = torch.tensor([0, 37, 0], dtype=torch.int32, device=where)
    out = prefill(sequences, first_positions=first_positions)
    for neighbour in sequences[::2]:
        neighbour.keys.fill_(torch.nan)
        neighbour.values.fill_(torch.nan)
    assert_same_bits(prefill(sequences, first_positions=first_positions)[3:8], out[3:8])


def test_a_query_with_no_key_gives_zeros_and_other_rows_are_left_alone(where):
    (x,) = random_sequences([(9, 3)], 1, 4, 128, where)
    out, other_heads = x.q.new_full((9, 8, 128), torch.nan).chunk(2, dim=1)
    query_starts = torch.tensor([1, 6, 8], dtype=torch.int32, device=where)
    key_starts = torch.tensor([0, 3, 1000], dtype=torch.int32, device=where)
    prefill_attention(x.q, x.keys, x.values, query_starts, key_starts, out=out)
    assert out[[0, 8]].isnan().all()
    assert other_heads.isnan().all()
    assert not out[[1, 2, 6, 7]].any()
    assert_close_to_float64(out[3:6], [Sequence(x.q[3:6], x.keys, x.values)])


def gradients_of(attend, sequences, sinks, convert):
    """Of q, k, v and any sinks."""
    sequences = [converted(each, lambda x: convert(x).requires_grad_()) for each in sequences]
    sinks = None if sinks is None else convert(sinks).requires_grad_()
    out = attend(sequences, sinks)
    out.backward(gaussian(*out.shape, seed=5).to(out))
    names = "q", "keys", "values"
    found = [torch.cat([getattr(each, name).grad for each in sequences]) for name in names]
    return found if sinks is None else [*found, sinks.grad]


def our_and_exact_gradients(sequences, sinks=None, **options):
    def ours(sequences, sinks):
        return prefill(sequences, sinks=sinks, **options)

    def exact(sequences, sinks):
        return torch.cat([each.exact(sinks=sinks, **options) for each in sequences])

    return (
        gradients_of(ours, sequences, sinks, torch.clone),
        gradients_of(exact, sequences, sinks, torch.Tensor.double),
    )


@pytest.mark.parametrize("options", OPTIONS, ids=name_of)
@pytest.mark.parametrize("shapes", [[(150, 150)] * 2, [(150, 150), (1, 1), (30, 140)]], ids=len)
def test_gradients_match_float64(device, monkeypatch, shapes, options):
    monkeypatch.setattr(prefill_backward, "_MOST_SCORES", 50000)
    sequences = random_sequences(shapes, 2, 3, 64, device)
    found = our_and_exact_gradients(sequences, **with_sinks(options, 6, device))
    for ours, exact in zip(*found, strict=True):
        assert relative_error(ours, exact) < (5e-3 if ours.ndim > 1 else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("lengths", [(1024, 1024), (700, 1500, 9)], ids=len)
def test_errors_are_within_a_tenth_of_torchs(head_size, lengths):
    def by_torch(sequences, _=None):
        heads = [converted(each, lambda x: x.transpose(0, 1)[None]) for each in sequences]
        outs = [
            scaled_dot_product_attention(x.q, x.keys, x.values, is_causal=True, enable_gqa=True)
            for x in heads
        ]
        return torch.cat(outs, dim=2)[0].transpose(0, 1)

    sequences = random_sequences([(n, n) for n in lengths], 2, 4, head_size, "cuda")
    ours, exact = our_and_exact_gradients(sequences)
    theirs = gradients_of(by_torch, sequences, None, torch.clone)
    ours.append(prefill(sequences))
    theirs.append(by_torch(sequences))
    exact.append(torch.cat([each.exact() for each in sequences]))
    ratios = [
        relative_error(x, truth) / relative_error(y, truth)
        for x, y, truth in zip(ours, theirs, exact, strict=True)
    ]
    print(head_size, lengths, ratios)
    assert max(ratios) < 1.1


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=name_of)
@pytest.mark.parametrize(("head_size", "group"), [(64, 7), (128, 4), (256, 2)])
def test_long_sequences_have_the_same_bits_in_every_kernel(monkeypatch, head_size, group, options):
    options = with_sinks(options, 2 * group, "cuda")
    sequences = random_sequences(
        [(3000, 3000), (77, 500), (700, 17000)], 2, group, head_size, "cuda"
    )
    out = prefill(sequences, **options)
    last_queries = [Sequence(each.q[-40:], each.keys, each.values) for each in sequences]
    ends = starts_of([each.q for each in sequences])[1:].tolist()
    last_rows = torch.cat([out[end - 40 : end] for end in ends])
    assert_close_to_float64(last_rows, last_queries, **options)
    assert_same_bits(last_rows, Batch(last_queries).attend(**options))
    gpus.pretend(monkeypatch, tiles.TABLE[89].example)
    assert_same_bits(prefill(sequences, **options), out)


@pytest.mark.gpu
def test_a_graph_follows_the_starts():
    (x,) = random_sequences([(900, 900)], 8, 4, 128, "cuda")
    starts = torch.tensor([0, 400, 900], dtype=torch.int32, device="cuda")

    def run():
        return prefill_attention(x.q, x.keys, x.values, starts, starts)

    replay = graphs.capture(run)
    for middle in (1, 899, 333):
        starts[1] = middle
        assert_same_bits(replay(), run())


def test_the_op_can_be_traced(device):
    (x,) = random_sequences([(5, 9)], 1, 2, 64, device)
    operands = x.q, x.keys, x.values, starts_of([x.q]), starts_of([x.keys])
    torch.library.opcheck(
        torch.ops.kernel_routes.prefill_attention.default, (*operands, None, None, 0.1, 4, 0.0)
    )


def test_bad_operands_are_refused(monkeypatch):
    (x,) = random_sequences([(5, 9)], 2, 2, 64, "cpu")
    good = {"q": x.q, "k": x.keys, "v": x.values}
    good |= {"query_starts": starts_of([x.q]), "key_starts": starts_of([x.keys])}

    def refuses(message, error=ValueError, **changes):
        with pytest.raises(error, match=message):
            prefill_attention(**good | changes).sum().backward()

    refuses("all bfloat16 or all float16", TypeError, q=x.q.half())
    refuses("whole number of query heads", q=x.q[:, :3])
    refuses("k and v alike", v=x.values[1:])
    refuses("no keys", k=x.keys[:0], v=x.values[:0])
    refuses("must be torch.int32", TypeError, key_starts=good["key_starts"].long())
    refuses("2 and 3 entries", key_starts=starts_of([x.keys, x.keys]))
    refuses("as many first_positions", first_positions=good["key_starts"])
    refuses("at least 1 key", window=0)
    refuses("not negative", softcap=-1)
    refuses("vector of 4", sinks=torch.zeros(2))
    refuses("out must have q's shape", out=x.q[1:].clone())
    learned = x.q.clone().requires_grad_()
    refuses("has no gradient", q=learned, out=x.q.clone())
    refuses("must rise from 0", q=learned, query_starts=starts_of([x.q[1:]]))
    short = {"k": x.keys[:4], "v": x.values[:4], "key_starts": starts_of([x.keys[:4]])}
    refuses("more queries than keys", q=learned, **short)

    gpus.pretend(monkeypatch, tiles.TABLE[80].example)
    monkeypatch.setattr(devices, "index_of", lambda _: 0)
    refuses("64, 128 or 256, not 32", q=x.q[..., :32], k=x.keys[..., :32], v=x.values[..., :32])
    refuses("rows of q must be contiguous", q=gaussian(5, 4, 65)[..., 1:])
    gpus.pretend(monkeypatch, tiles.TABLE[75].example)
    refuses("not sm_75", RouteError)
