"""The public PagedKVCache and DecodeAttention."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx

from kernel_routes.ops import DecodeAttention, OverflowPoolFullError, PagedKVCache
from support.kv_caches import Sequence, any_bits, limit_host_memory
from support.tensors import assert_same_bits

HEADS, GROUP, SIZE, PAGE = 2, 3, 64, 4


class Served:
    """One sequence of 10 tokens, of which two are queries, in the second of two layers."""

    def __init__(self, device, **options):
        self.sequence = Sequence.random(2, 10, HEADS, GROUP, SIZE, 0, device)
        self.cache = PagedKVCache(8, HEADS, SIZE, page_size=PAGE, layers=2, device=device)
        self.ints = lambda *values: torch.tensor(values, device=device)
        self.table = self.ints([5, 0, 3])
        self.slots = self.ints(20, 21, 22, 23, 0, 1, 2, 3, 12, 13)
        limits = {"max_sequences": 2, "max_length": 64, "max_query_length": 2}
        self.attention = DecodeAttention(self.cache, HEADS * GROUP, **limits, **options)
        self.batch = self.table, self.ints(10), self.ints(0, 2)
        self.operands = self.sequence.q, self.sequence.keys, self.sequence.values

    def step(self, q, keys, values):
        self.cache.write(keys, values, self.slots, layer=1)
        self.attention.plan(*self.batch)
        return self.attention(q, layer=1)


def assert_close(out, exact):
    assert float((out - exact).norm() / exact.norm()) < 2**-8


def test_any_bits_come_back_from_a_copy_though_every_token_overflows(device):
    cache = PagedKVCache(64, HEADS, SIZE, layers=2, device=device)
    written = any_bits(2, 2, 500, HEADS, SIZE, seed=0, device=device)
    pages = torch.arange(64, device=device)
    slots = torch.arange(500, device=device)
    for layer, (keys, values) in enumerate(written):
        cache.write(keys, values, slots, layer)
    cache.copy_pages(pages[:32], pages[32:])
    for layer, both in enumerate(written):
        cache.write(*torch.zeros_like(both), slots, layer)
        assert_same_bits(torch.stack(cache.read(pages[32:], 500, layer)), both)


def test_attention_takes_its_options_and_any_layout(device):
    served = Served(device, window=7)
    shifted = [torch.nn.functional.pad(x, (1, 0))[..., 1:] for x in served.operands]
    served.step(*shifted)
    options = {"scale": 0.1, "softcap": 2.0, "sinks": torch.ones(12, device=device)[::2]}
    out = served.attention(shifted[0], 1, **options)
    assert_close(out, served.sequence.exact(window=7, **options))


def test_under_torch_compile_it_breaks_the_graph_and_keeps_its_bits(device):
    served = Served(device)

    def doubled(q, keys, values):
        return 2 * served.step(q, 2 * keys, values)

    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"PagedKVCache\.write"):
        torch.compile(doubled, backend="aot_eager", fullgraph=True)(*served.operands)
    torch._dynamo.reset()
    compiled = torch.compile(doubled, backend="aot_eager")(*served.operands)
    assert_same_bits(compiled, doubled(*served.operands))


def test_other_tracers_and_autograd_are_refused():
    served = Served("cpu")
    q, keys, values = served.operands
    with pytest.raises(RuntimeError, match=r"PagedKVCache\.write cannot be traced"):
        make_fx(lambda *operands: served.step(*operands))(q, keys, values)
    with pytest.raises(RuntimeError, match="has no gradient"):
        served.step(q, keys, values.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="has no gradient"):
        served.step(q.requires_grad_(), keys, values)
    with torch.no_grad():
        assert_close(served.step(q, keys, values), served.sequence.exact())


def write_to(served, *slots):
    served.cache.write(*(x[: len(slots)] for x in served.operands[1:]), served.ints(*slots))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: PagedKVCache(8, 2, 96), "head size must be 64, 128 or 256"),
        (lambda s: PagedKVCache(0, 2, 64), "pages must be at least 1"),
        (lambda s: Served("cpu", window=7.0), "window must be an integer or None, not 7.0"),
        (lambda s: Served("cpu", window=(7, 0)), "window must be an integer or None"),
        (lambda s: copy.deepcopy(s.cache), "cannot be copied"),
        (lambda s: copy.deepcopy(s.attention), "cannot be copied"),
        (lambda s: write_to(s, 32), "A slot must be from 0 to 31, not 32"),
        (lambda s: write_to(s, 3, -1, 3), "must all differ"),
        (lambda s: s.cache.write(*s.operands[1:], s.slots[:3]), r"keys must be .* \[3, 2, 64\]"),
        (lambda s: s.cache.write(*s.operands[1:], s.slots.float()), "int32 or int64"),
        (lambda s: s.step(*(x.half() for x in s.operands)), "must be bfloat16"),
        (lambda s: s.cache.read(s.table[0], 13), "lack 13 tokens"),
        (lambda s: s.cache.read(s.table[0], 1, layer=2), "layer must be from 0 to 1"),
        (lambda s: s.cache.copy_pages(s.ints(0, 1), s.ints(1, 2)), "must all differ"),
        (lambda s: s.attention(s.sequence.q), "Call `plan`"),
        (lambda s: s.step(s.sequence.q[:1], *s.operands[1:]), "has 2 query tokens"),
        (lambda s: s.attention.plan(s.table, s.ints(65)), "from 0 to 64, not 65"),
        (lambda s: s.attention.plan(s.table, s.ints(13)), "from 0 to 12, not 13"),
        (lambda s: s.attention.plan(s.table, s.ints(9), s.ints(0, 3)), "from 0 to 2, not 3"),
        (lambda s: s.attention.plan(s.ints([0, 8]), s.ints(5)), "A page must be from 0 to 7"),
        (lambda s: s.attention.plan(s.table, s.ints(1, 1)), "They have 1, 2 and 3"),
    ],
)
def test_a_bad_call_gets_its_cause(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(Served("cpu"))


def test_a_write_that_finds_no_memory_raises(monkeypatch):
    limit_host_memory(monkeypatch, "1KiB")
    cache = PagedKVCache(8, HEADS, SIZE)
    with pytest.raises(OverflowPoolFullError):
        cache.write(*any_bits(2, 128, HEADS, SIZE, seed=0), torch.arange(128))


@pytest.mark.gpu
def test_a_graph_follows_new_lengths_and_values():
    served = Served("cuda")
    served.step(*served.operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = served.step(*served.operands)
    shorter = Sequence.random(2, 6, HEADS, GROUP, SIZE, 1, "cuda")
    for static, new in zip(served.operands, (shorter.q, shorter.keys, shorter.values), strict=True):
        static[: len(new)] = new
    served.batch[1].fill_(6)
    served.cache.reserve(10)
    graph.replay()
    served.cache.check()
    served.attention.check()
    assert_close(out, shorter.exact())
