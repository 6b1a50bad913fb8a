"""The experts' op: on the CPU path, on the kernels through the emulator, and on a GPU."""

import pytest
import torch

from kernel_routes import tiles
from kernel_routes.autotune import stock_experts
from kernel_routes.cuda import launch
from kernel_routes.kernels.moe import runtime
from kernel_routes.kernels.moe.expert_operands import Experts
from kernel_routes.kernels.moe.heuristics import Choice
from kernel_routes.ops import fused_experts, library, pack, pack_fp13, repack, unpack
from support import gpus
from support.experts import batch_for, exact_experts, packed, weights_for
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, inside_nans, relative_error

EXPERTS, HIDDEN, INNER, TOP_K = 5, 80, 48, 2
BOUND = 2**-8  # Three roundings to BF16 come to about 2^-8.5.
ACTIVATIONS = {
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "clamped": {"limit": 0.5},
    "shifted": {"alpha": 1.702, "beta": 1, "limit": 1},
    "silu_then_clamp": {"activation": "silu_then_clamp", "limit": 0.5},
}


def operands(device, tokens=3):
    x, weights, ids = batch_for(tokens, HIDDEN, EXPERTS, TOP_K, device)
    return x, *weights_for(EXPERTS, HIDDEN, INNER, device), weights, ids


def assert_right(x, w13, w2, *routing, **options):
    out = fused_experts(x, *packed((w13, w2)), *routing, **options)
    assert relative_error(out, exact_experts(x, w13, w2, *routing, **options)) < BOUND
    return out


def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_format(where):
    x, w13, w2, weights, ids = operands(where, 70)
    whole, held = assert_right(x, w13, w2, weights, ids), packed((w13, w2))
    for part in (slice(0, 1), slice(69, 70), slice(3, 8), slice(20, 39)):
        assert_same_bits(fused_experts(x[part], *held, weights[part], ids[part]), whole[part])
    assert_same_bits(fused_experts(x[:4], w13, w2, weights[:4], ids[:4]), whole[:4])
    assert_same_bits(fused_experts(x[:4], held[0], w2, weights[:4], ids[:4]), whole[:4])


@pytest.mark.parametrize(
    "where", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_skipping_the_sort_and_fusing_the_sum_change_no_bit(where):
    """The busiest expert has several runs, and the fused kernel a warp to spare."""
    x, weights, ids = batch_for(10, HIDDEN, EXPERTS, 3, where)
    ids[:, 0], ids[3, 1], ids[4], weights[3, 1] = 2, -1, -1, float("nan")
    held, bias = packed(weights_for(EXPERTS, HIDDEN, INNER, where)), gaussian(EXPERTS, HIDDEN)
    call = Experts(x, *held, weights, ids, w2_bias=bias.to(where), scale=2.5)
    tile, summing = (tiles.Tile(2, 8, 3, segments=warps) for warps in (2, 4))
    outs = []
    for choice in (
        Choice(tile, tile),
        Choice(tile, tile, False),
        Choice(tile, summing, False, True),
    ):
        outs.append(torch.full_like(x, float("nan")))
        runtime.prepare(0, call, choice)(outs[-1], call)
        assert_same_bits(outs[-1], outs[0])
    assert outs[0].isfinite().all()


def test_small_integers_give_the_exact_result(where):
    """From 32 up, silu(gate) is gate to the last bit, and no sum here needs rounding."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-1, 2, (4, HIDDEN), generator=generator)
    w13 = (torch.rand(EXPERTS, 2 * INNER, HIDDEN, generator=generator) < 0.03).long()
    w2 = (torch.rand(EXPERTS, HIDDEN, INNER, generator=generator) < 0.06).long()
    x[:, 0], w13[:, :INNER], w13[:, :INNER, 0] = 1, 0, 32
    ids, weights = batch_for(4, HIDDEN, EXPERTS, TOP_K)[2], torch.tensor([[1.0, -2.0]] * 4)
    given = [t.to(where) for t in (x.bfloat16(), w13.bfloat16(), w2.bfloat16(), weights, ids)]
    exact = exact_experts(*given).round()
    assert exact.count_nonzero() > exact.numel() / 2
    assert torch.equal(fused_experts(*given).double(), exact)


@pytest.mark.parametrize("tokens", [1, 5])
def test_ids_that_name_no_expert_add_nothing(where, tokens):
    x, w13, w2, weights, ids = operands(where, tokens)
    ids, weights[0, 0] = ids.long(), float("nan")
    ids[0, 0], ids[1:2], ids[2:3, 1], ids[3:4, 0] = -1, -1, EXPERTS, 2**32 + 1
    x[1:2] = float("nan")  # As a padded row of a CUDA graph may be.
    out = fused_experts(x, *packed((w13, w2)), weights, ids)
    assert relative_error(out, exact_experts(x.nan_to_num(), w13, w2, weights, ids)) < BOUND
    assert not fused_experts(x, *packed((w13, w2)), weights, torch.full_like(ids, -1)).any()


@pytest.mark.parametrize("tokens", [1, 9])
def test_an_expert_map_picks_this_ranks_experts(where, tokens):
    x, w13, w2, _, _ = operands(where, tokens)
    expert_map = torch.tensor([-1, 4, -1, 0, 1, -1, 3, 2, -1, -1], device=where)
    _, weights, ids = batch_for(tokens, HIDDEN, 10, 9, where)
    ids[0, :2] = torch.tensor([-1, 10])
    assert_right(x, w13, w2, weights, ids, expert_map)


def test_every_slot_on_one_expert(where):
    x, w13, w2, weights, ids = operands(where, 37)
    assert_right(x, w13, w2, weights, torch.full_like(ids, 3))


def test_more_experts_and_slots_than_the_sort_has_threads(where):
    x, weights, ids = batch_for(30, 16, 1100, 40, where)
    ids[:, 1:][ids[:, 1:] % 16 > 0] = -1  # Which spares the emulator.
    assert ids.max() > 1024
    assert_right(x, *weights_for(1100, 16, 16, where), weights, ids)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(options, id=name, marks=[pytest.mark.full] * ("activation" in options))
        for name, options in ACTIVATIONS.items()
    ],
)
def test_activations(where, options):
    x, *rest = operands(where)
    assert relative_error(assert_right(x, *rest, **options), exact_experts(x, *rest)) > 4 * BOUND


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_biases_and_the_scale(where, dtype):
    sizes = {"w13_bias": 2 * INNER, "w2_bias": HIDDEN}
    biases = {
        name: gaussian(size, EXPERTS, scale=0.1, device=where, dtype=dtype).T
        for name, size in sizes.items()
    }
    for scale in (2.5, 0.5):
        assert_right(*operands(where), **biases, scale=scale)


def test_views_give_the_same_bits(where):
    x, w13, w2, weights, ids = operands(where)
    held, weights = packed((w13, w2)), weights.bfloat16()
    expected = fused_experts(x, *held, weights.float(), ids)
    for same in (inside_nans(x, 8, 16), inside_nans(x, 1, 0), x.T.contiguous().T):
        found = fused_experts(same, *held, inside_nans(weights, 1, 1), ids.T.contiguous().T)
        assert_same_bits(found, expected)
    assert fused_experts(x[:0], *held, weights[:0], ids[:0]).shape == (0, HIDDEN)


@pytest.mark.full
@pytest.mark.parametrize("tokens", [3, 70])
def test_fp16_in_each_format(where, tokens):
    x, w13, w2, weights, ids = operands(where, tokens)
    x, w13, w2 = x.half(), w13.half().bfloat16().half(), w2.half().bfloat16().half()
    out = assert_right(x, w13, w2, weights, ids)
    assert_same_bits(fused_experts(x, w13, w2, weights, ids), out)
    lossy = [pack_fp13(w.clamp(-1, 1).bfloat16().half()) for w in (w13, w2)]
    expected = fused_experts(x, *map(unpack, lossy), weights, ids)
    assert_same_bits(fused_experts(x, *lossy, weights, ids), expected)


def test_updates_are_served_even_if_they_outgrow_the_buffer(device):
    x, w13, w2, *routing = operands(device, 70)
    held, kept = pack(w13), pack(w2.clone(), keep_original=True)
    w13, w2 = w13.tril(), w2.tril()
    assert repack(held, w13, grow=True)
    assert held.extra_nbytes
    assert not repack(kept, w2)
    assert_same_bits(fused_experts(x, held, kept, *routing), fused_experts(x, w13, w2, *routing))


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_half_written_weight_gives_no_numbers(device, emulate_on_the_cpu, tokens):
    x, w13, w2, *routing = operands(device, tokens)
    for which in range(2):
        held = packed((w13, w2))
        held[which].header.zero_()
        assert fused_experts(x, *held, *routing, limit=7).isnan().all()


def test_layers_of_one_shape_share_a_plan(device, emulate_on_the_cpu, monkeypatch):
    x, w13, w2, *routing = operands(device)
    fused_experts(x, *packed((w13, w2)), *routing)
    monkeypatch.setattr(launch, "prepare", None)
    assert_right(x, w13.tril(), w2.tril(), *routing)


def test_it_compiles_for_any_batch(device):
    x, w13, w2, weights, ids = operands(device, 9)
    held = pack(w13)

    def layer(x, weights, ids):
        return fused_experts(x, held, w2, weights, ids, scale=2)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (9, 2):
        batch = x[:tokens], weights[:tokens], ids[:tokens]
        assert_same_bits(compiled(*batch), layer(*batch))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"w2": a["w2"][:, :, :32]}, ValueError, r"\[E, 2I, H\] and \[E, H, I\]"),
        (lambda a: {"w13": a["w13"][:, :16], "w2": a["w2"][..., :8]}, ValueError, "multiples"),
        (lambda a: {"w2": a["w2"].mT.contiguous().mT}, ValueError, "contiguous"),
        (lambda a: {"w2": pack(a["w2"]), "x": a["x"].half()}, TypeError, "w13 must be"),
        (lambda a: {"w2": None}, TypeError, "a tensor or packed"),
        (lambda a: {"x": a["x"][:, :64]}, ValueError, "x has shape"),
        (lambda a: {"x": a["x"][None]}, ValueError, r"\[tokens, H\]"),
        (lambda a: {"topk_ids": a["topk_ids"][:2]}, ValueError, "topk_ids has shape"),
        (lambda a: {"topk_ids": a["topk_ids"].float()}, TypeError, "topk_ids must be"),
        (lambda a: {"topk_weights": a["topk_weights"][:, :1]}, ValueError, "topk_weights has"),
        (lambda a: {"expert_map": a["topk_ids"]}, ValueError, "expert_map has shape"),
        (lambda a: {"w2_bias": a["w2"][:, 0]}, ValueError, "w2_bias has shape"),
        (lambda a: {"activation": "relu"}, ValueError, "one of"),
        (lambda a: {"activation": "gelu", "alpha": 2}, ValueError, "GELU has none"),
        (lambda a: {"limit": 0}, ValueError, "positive"),
    ],
)
def test_bad_operands_are_named(change, error, message):
    given = dict(zip(Experts._fields, operands("cpu"), strict=False))
    with pytest.raises(error, match=message):
        fused_experts(**given | change(given))


@pytest.mark.parametrize("arch", tiles.TABLE)
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (129, 9), (512, 1)])
def test_no_batch_takes_a_kernel_that_was_not_preloaded(arch, experts, top_k, monkeypatch):
    loaded, gpu = set(), tiles.TABLE[arch].example
    gpus.emulate(monkeypatch)
    gpus.pretend(monkeypatch, gpu)
    monkeypatch.setattr(launch, "load_kernel", lambda spec, _: loaded.add(spec))
    x, weights, ids = batch_for(1, 16, experts, top_k)
    call = Experts(x, *weights_for(experts, 16, 16), weights, ids)
    runtime.preload(call)
    preloaded = set(loaded)
    for tokens in (*range(1, 70), *range(70, 50_000, 997)):
        batch = call._replace(x=x.expand(tokens, -1), topk_ids=ids.expand(tokens, -1))
        runtime.prepare(0, batch)
    assert loaded == preloaded
    assert max(spec.shared_bytes for spec in loaded) <= gpu.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, ACTIVATIONS["shifted"], ACTIVATIONS["gelu"]], ids=str)
def test_every_kernel_gives_the_same_bits(options):
    """The batches cross each change of kernel, and their runs take every width of wgmma."""
    x, weights, ids = batch_for(2500, 1104, 11, 3, "cuda", skew=1.5)
    plain = weights_for(11, 1104, 208, "cuda")
    if options:
        options = options | {"w13_bias": plain[0][..., 1], "w2_bias": plain[1][..., 1].float()}
    whole = assert_right(x, *plain, weights, ids, **options)
    for experts in (plain, packed(plain)):
        for tokens in (1, 2, 7, 12, 25, 50, 100, 200, 400, 900, 2500):
            found = fused_experts(x[:tokens], *experts, weights[:tokens], ids[:tokens], **options)
            assert_same_bits(found, whole[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [100, 900, 2500])
def test_the_bits_repeat_while_another_stream_competes(tokens):
    """A bulk copy that overtakes a read of shared memory spoils only a few calls in a hundred."""
    x, weights, ids = batch_for(tokens, 1104, 11, 3, "cuda", skew=1.5)
    plain, rival = weights_for(11, 1104, 208, "cuda"), torch.cuda.Stream()
    expected, ballast = assert_right(x, *plain, weights, ids), x.new_empty(1 << 24)
    differs = x.new_zeros((), dtype=torch.bool)
    for experts in (plain, packed(plain)) * 500:
        with torch.cuda.stream(rival):
            ballast.zero_()
        found = fused_experts(x, *experts, weights, ids)
        differs |= (found.view(torch.int16) != expected.view(torch.int16)).any()
    torch.cuda.synchronize()
    assert not differs


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 100, 700])
def test_64_changing_routings_through_one_graph(tokens, monkeypatch):
    plain = weights_for(16, 512, 256, "cuda")
    held, (x, weights, ids) = packed(plain), batch_for(tokens, 512, 16, 4, "cuda")
    other_ids = ids.flip(0).contiguous()

    def two_layers():
        first = fused_experts(x, *held, weights, ids)
        return first, fused_experts(first, *held, weights, other_ids)

    replay = capture(two_layers)
    monkeypatch.setattr(library, "_plans", {})
    for seed in range(64):
        batch = batch_for(tokens, 512, 16, 4, seed=seed, skew=seed % 4)
        for tensor, new in zip((x, weights, ids), batch, strict=True):
            tensor.copy_(new)
        other_ids.copy_(ids.flip(0) - seed % 2)
        first, second = replay()
        assert relative_error(first, exact_experts(x, *plain, weights, ids)) < BOUND
        assert_same_bits(second, fused_experts(first, *plain, weights, other_ids))


@pytest.mark.gpu
def test_the_benchmarks_baselines_do_the_whole_work():
    x, weights, ids = batch_for(700, 256, 4, 2, "cuda", skew=1)
    plain = weights_for(4, 256, 128, "cuda")
    outs = [bind(x, weights, ids)() for bind in stock_experts.triton(*plain).values()]
    for bind in stock_experts.flashinfer_gemms(*plain):
        outs.append((bind(x, weights, ids)().view(*ids.shape, -1) * weights[..., None]).sum(1))
    if not outs:
        pytest.skip("needs an engine or FlashInfer")
    exact = exact_experts(x, *plain, weights, ids)
    assert max(relative_error(out, exact) for out in outs) < 2 * BOUND
