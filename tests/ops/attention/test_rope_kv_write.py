"""The fused norms, RoPE and cache write: on the CPU, through the emulator and on a GPU."""

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.formats.kv_cache import PlainKVCache
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops.kv_cache import write_kv_cache
from kernel_routes.ops.norm import rms_norm
from kernel_routes.ops.rope import rope
from kernel_routes.ops.rope_kv_write import HeadNorms, Rotary, rope_and_write_kv_cache
from support import kv_caches
from support.kv_caches import any_bits, packed_cache, with_escapes
from support.tensors import assert_same_bits, gaussian

PAGES, PAGE_SIZE, POSITIONS = 6, 4, 50


def new_cache(kv_heads, head_size, device, packed, pages=PAGES):
    if packed:
        pool = OverflowPool(head_size, pages * PAGE_SIZE * kv_heads, device)
        return packed_cache(pages, kv_heads, PAGE_SIZE, pool)
    both = torch.zeros(2, pages, PAGE_SIZE, kv_heads, head_size, device=device).bfloat16()
    return PlainKVCache(*both.transpose(2, 3))


def contents(cache):
    """[2, slots, heads, head size]"""
    if isinstance(cache, PlainKVCache):
        return torch.stack(cache.tensors).transpose(2, 3).flatten(1, 2)
    return torch.stack(kv_caches.read_all(cache).chunk(2, dim=2))


def new_rotary(head_size, device, size=None, dtype=torch.bfloat16, norms="usual", **options):
    size = size or head_size
    angles = torch.arange(POSITIONS)[:, None] * 1e4 ** -torch.linspace(0, 1, size // 2)
    table = torch.cat((angles.cos(), angles.sin()), dim=1).to(device, dtype)
    if norms is None:
        return Rotary(table, **options)
    weights = gaussian(2, head_size, seed=5, device=device)
    return Rotary(table, norms=HeadNorms(*weights, 1e-6, norms == "zero-centered"), **options)


class Step:
    """A GEMM's result, between heads that nothing may touch."""

    def __init__(self, tokens, query_heads, kv_heads, head_size, device, seed=0, pages=PAGES):
        self.sizes = 1, query_heads, kv_heads, kv_heads, 1
        self.before = with_escapes(tokens, sum(self.sizes), head_size, seed=seed, device=device)
        self.after = self.before.clone()
        generator = torch.Generator().manual_seed(seed)
        self.slots = torch.randperm(pages * PAGE_SIZE, generator=generator)[:tokens].to(device)
        self.positions = torch.randint(POSITIONS, (tokens,), generator=generator).to(device)

    def qkv(self, heads):
        return heads.split(self.sizes, dim=1)[1:4]

    def run(self, cache, rotary, **options):
        qkv = self.qkv(self.after)
        rope_and_write_kv_cache(cache, *qkv, self.slots, self.positions, rotary, **options)

    def by_separate_ops(self, cache, rotary, **options):
        expected = self.before.clone()
        q, k, v = self.qkv(expected)
        if norms := rotary.norms:
            for x, weight in ((q, norms.query_weight), (k, norms.key_weight)):
                x.copy_(rms_norm(x, weight, norms.eps, zero_centered=norms.zero_centered))
        rotated = rope(q.flatten(1), k.flatten(1), self.positions, rotary.table)
        for x, rows in zip((q, k), rotated, strict=True):
            x.copy_(rows.view(x.shape))
        write_kv_cache(cache, k, v, self.slots, **options)
        return expected


def in_float64(x, weight, positions, rotary):
    """The result, and the size of the terms that each value sums."""
    x = x.double()
    if norms := rotary.norms:
        x = x * (x.square().mean(2, keepdim=True) + norms.eps).rsqrt()
        x = x * (weight.double() + norms.zero_centered)
    size = rotary.table.shape[1]
    turns = torch.complex(*rotary.table[positions, None].double().chunk(2, dim=2))
    first, second = slice(0, size // 2), slice(size // 2, size)
    if rotary.interleaved:
        first, second = slice(0, size, 2), slice(1, size, 2)
    turned = torch.complex(x[..., first], x[..., second]) * turns
    sizes = x.abs()
    x[..., first], x[..., second] = turned.real, turned.imag
    sizes[..., first] = sizes[..., second] = turned.abs()
    return x, sizes


@pytest.mark.parametrize(
    ("head_size", "query_heads", "kv_heads", "norms", "packed"),
    [
        (128, 8, 2, "usual", True),
        (128, 3, 1, "usual", False),
        (64, 9, 3, None, True),
        (64, 2, 1, "zero-centered", True),
        (256, 5, 1, "zero-centered", True),
    ],
)
def test_the_bits_are_those_of_the_separate_ops(
    where, head_size, query_heads, kv_heads, norms, packed
):
    rotary = new_rotary(head_size, where, norms=norms)
    fused, separate = (new_cache(kv_heads, head_size, where, packed) for _ in range(2))
    for seed, tokens in enumerate((19, 1, 14)):  # Later steps overwrite slots that overflowed.
        step = Step(tokens, query_heads, kv_heads, head_size, where, seed)
        step.slots[5:8] = torch.tensor([-1, 0, PAGES * PAGE_SIZE])[: len(step.slots[5:8])]
        step.run(fused, rotary, padding_slot=0)
        assert_same_bits(step.after, step.by_separate_ops(separate, rotary, padding_slot=0))
        assert_same_bits(contents(fused), contents(separate))
        assert not contents(fused)[:, 0].any()
    if packed:
        assert fused.pool.current_stats() == separate.pool.current_stats()
        assert fused.pool.stats().entries_in_use > 0


@pytest.mark.parametrize(
    ("head_size", "options"),
    [
        (128, {}),
        (128, {"size": 48}),
        (128, {"dtype": torch.float32}),
        (64, {"size": 32, "interleaved": True, "norms": None}),
        (256, {"size": 64, "interleaved": True, "dtype": torch.float32, "norms": "zero-centered"}),
    ],
)
def test_every_kind_of_rope_is_within_two_roundings_of_float64(where, head_size, options):
    rotary = new_rotary(head_size, where, **options)
    cache = new_cache(2, head_size, where, packed=True)
    step = Step(11, 5, 2, head_size, where)
    step.run(cache, rotary)
    *inputs, values = step.qkv(step.before)
    q, k, _ = step.qkv(step.after)
    weights = rotary.norms[:2] if rotary.norms else (None, None)
    for x, weight, found in zip(inputs, weights, (q, k), strict=True):
        exact, sizes = in_float64(x, weight, step.positions, rotary)
        assert ((found - exact).abs() <= 2.01 * 2**-8 * sizes).all()
    assert_same_bits(contents(cache)[:, step.slots], torch.stack((k, values)))


def test_a_position_outside_the_table_gives_nans_to_its_token_alone(where):
    step = Step(4, 2, 1, 128, where)
    step.positions[1:3] = torch.tensor([-1, POSITIONS])
    step.run(new_cache(1, 128, where, packed=True), new_rotary(128, where))
    for x in step.qkv(step.after)[:2]:
        assert x[1:3].isnan().all()
        assert not x[[0, 3]].isnan().any()


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_plain_cache_is_written_bit_for_bit_and_padding_is_skipped(where, head_size):
    cache = new_cache(3, head_size, where, packed=False)
    both = any_bits(2, 7, 3, head_size, seed=0, device=where)
    slots = torch.tensor([9, -1, 2, 23, 24, 2**32 + 1, 0], device=where)
    write_kv_cache(cache, *both, slots, padding_slot=2)
    expected = torch.zeros_like(contents(cache)).view(torch.int16)
    expected[:, [9, 23, 0]] = both.view(torch.int16)[:, [0, 3, 6]]
    assert torch.equal(contents(cache).view(torch.int16), expected)


def test_bad_operands_are_refused():
    cache, rotary = new_cache(1, 64, "cpu", packed=True), new_rotary(64, "cpu")
    step = Step(3, 2, 1, 64, "cpu")
    with pytest.raises(TypeError, match=r"bfloat16 or float32, not torch\.float16"):
        step.run(cache, new_rotary(64, "cpu", dtype=torch.float16))
    for size in (24, 128):
        with pytest.raises(ValueError, match=f"of a head's 64 values, not {size}"):
            step.run(cache, new_rotary(64, "cpu", size=size))
    with pytest.raises(ValueError, match=r"must be \[64\] on cpu, not \[128\]"):
        step.run(cache, new_rotary(128, "cpu", size=64))
    step.positions = step.positions[:2]
    with pytest.raises(ValueError, match="2 positions for 3 tokens"):
        step.run(cache, rotary)
    step.positions = torch.zeros(3, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match="positions must be a contiguous vector"):
        step.run(cache, rotary)
    assert_same_bits(step.after, step.before)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300, 4000])
def test_a_graph_follows_operands_that_the_kernels_just_ahead_of_it_write(tokens):
    rotary = new_rotary(128, "cuda")
    fused, separate = (new_cache(8, 128, "cuda", packed=True, pages=1024) for _ in range(2))
    step, source = (Step(tokens, 32, 8, 128, "cuda", pages=1024) for _ in range(2))

    def run():
        torch.mul(source.before, 1, out=step.after)
        torch.add(source.slots, 0, out=step.slots)
        torch.add(source.positions, 0, out=step.positions)
        step.run(fused, rotary)

    run()
    source.by_separate_ops(separate, rotary)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for seed in range(1, 6):
        new = Step(tokens, 32, 8, 128, "cuda", seed, pages=1024)
        for name in ("before", "slots", "positions"):
            getattr(source, name).copy_(getattr(new, name))
        graph.replay()
        assert_same_bits(step.after, new.by_separate_ops(separate, rotary))
        assert_same_bits(contents(fused), contents(separate))
