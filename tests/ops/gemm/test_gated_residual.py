import dataclasses

import pytest
import torch

from kernel_routes import tiles
from kernel_routes.cuda import device as devices
from kernel_routes.errors import ConfigError
from kernel_routes.ops import gated_residual_down, gated_residual_mix
from support import gpus
from support.gated import exact_down, exact_mix, weights_for
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, inside_nans, relative_error

BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
BATCHES = (*range(1, 17), 17, 64, 300, 1024)


def sizes_on(device):
    """Hidden, streams, rank."""
    return (2560, 4, 320) if device == "cuda" else (40, 4, 24)


def both(xn, down, up, streams, **options):
    lowrank, inject = gated_residual_down(xn, down, streams, up.shape[1], **options)
    return lowrank, inject, gated_residual_mix(lowrank, xn, up, streams, **options)


@BOTH_DTYPES
@pytest.mark.parametrize("round_sums", [False, True])
@pytest.mark.parametrize("sizes", [(2560, 4, 320), (64, 5, 16), (27, 3, 5), (8, 1, 1)], ids=str)
def test_each_engines_rounding_points(sizes, round_sums, dtype, device):
    xn, down, up = weights_for(3, *sizes, device, dtype)
    streams, rank = sizes[1:]
    lowrank, inject, out = both(xn, down, up, streams, round_sums=round_sums)
    expected = [
        *exact_down(xn, down, streams, rank, round_sums),
        exact_mix(lowrank, xn, up, streams, round_sums),
    ]
    for found, exact in zip((lowrank, inject, out), expected, strict=True):
        assert found.is_contiguous()
        assert (found != exact.to(dtype)).sum() <= 1 + found.numel() / 100  # Near-ties.
        assert relative_error(found, exact) < torch.finfo(dtype).eps / 2


@BOTH_DTYPES
@pytest.mark.parametrize("use_combine", [True, False])
def test_it_is_as_close_to_transformers_in_float64_as_transformers_is(use_combine, dtype, device):
    modeling = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    config = modeling.Qwen4ExpTextConfig(hidden_size=2560, hc_count=4, hc_lowrank=320)
    torch.manual_seed(0)
    module = modeling.Qwen4ExpTextGatedResidual(config, use_combine).to(device, dtype)
    module.requires_grad_(False).hc_norm = torch.nn.Identity()
    xn = gaussian(5, 10240, scale=4, device=device, dtype=dtype)
    linears = filter(None, (module.input_mix_weight_down, module.block_inject_weight))
    down, up = torch.cat([linear.weight for linear in linears]), module.input_mix_weight_up.weight
    results = [both(xn, down, up, 4, round_sums=flag) for flag in (False, True)]
    stock, exact = module(xn), module.double()(xn.double())
    for _, inject, out in results:
        if use_combine:
            pairs = [
                (out, stock[0], exact[0]),
                (2 * (inject.double() / 4).sigmoid(), stock[2], exact[2]),
            ]
        else:
            assert inject is None
            pairs = [(out, stock, exact)]
        for ours, theirs, expected in pairs:
            assert relative_error(ours, expected) <= relative_error(theirs, expected)


def test_a_row_keeps_its_bits_in_any_batch_and_view(device):
    xn, down, up = weights_for(1024, *sizes_on(device), device)
    whole = both(xn, down, up, 4)
    views = [inside_nans(tensor, 1, 2) for tensor in (xn[-3:], down, up)]
    for tensors in [views, *((xn[-tokens:], down, up) for tokens in BATCHES)]:
        for found, expected in zip(both(*tensors, 4), whole, strict=True):
            assert_same_bits(found, expected[-len(found) :])


@pytest.mark.gpu
@BOTH_DTYPES
def test_every_row_of_the_table_gives_its_variants_bits(dtype, monkeypatch):
    real, references = devices.gpu(0), {}
    xn, down, up = weights_for(1024, *sizes_on("cuda"), "cuda", dtype)
    for arch, row in tiles.TABLE.items():
        if arch >= tiles.HOPPER > real.arch:
            continue
        shared_bytes = min(row.example.shared_bytes, real.shared_bytes)
        forced = dataclasses.replace(row.example, shared_bytes=shared_bytes)
        gpus.pretend(monkeypatch, forced)
        whole = references.setdefault(row.largest.variant, both(xn, down, up, 4))
        assert relative_error(whole[2], exact_mix(whole[0], xn, up, 4, False)) < 2**-8
        assert relative_error(whole[0], exact_down(xn, down, 4, 320, False)[0]) < 2**-8
        for tile in (None, "16x8x1", "32x16x2"):
            for tokens in BATCHES:
                found = both(xn[:tokens], down, up, 4, tile=tile, constant_weights=True)
                for out, expected in zip(found, whole, strict=True):
                    assert_same_bits(out, expected[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20, 200])
def test_64_inputs_under_graph_replay(tokens):
    xn, down, up = weights_for(tokens, *sizes_on("cuda"), "cuda")
    replay = capture(lambda: both(xn, down, up, 4, constant_weights=True))
    for _ in range(64):
        xn.normal_()
        for pair in zip(replay(), both(xn, down, up, 4, tile="16x8x2"), strict=True):
            assert_same_bits(*pair)


@pytest.mark.gpu
def test_a_tile_that_cannot_fit_gives_the_limit():
    xn, down, up = weights_for(1, *sizes_on("cuda"), "cuda")
    with pytest.raises(ConfigError, match=r"limit on sm_\d+ is \d+ KiB"):
        both(xn, down, up, 4, tile="64x32x8")


def test_compiled_it_takes_any_leading_dimensions(device):
    xn, down, up = weights_for(6, *sizes_on(device), device)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    expected = both(xn, down, up, 4)
    for rows in (6, 2, 0):
        found = compiled(xn[:rows].unflatten(0, (2, rows // 2)), down, up, 4)
        for out, wanted in zip(found, expected, strict=True):
            assert_same_bits(out.flatten(0, 1), wanted[:rows])


def test_bad_arguments_are_named():
    xn, down, up = weights_for(2, 8, 4, 16, "cpu")
    lowrank = xn[:, :16]
    for call, message in (
        (lambda: gated_residual_down(xn, down, 0), "streams must be"),
        (lambda: gated_residual_down(xn, down[:18], 4, 16), "none or 4 for the injection"),
        (lambda: gated_residual_down(xn, down.half(), 4), "float16"),
        (lambda: gated_residual_down(xn, down, 4, tile="16x8"), "ROWSxTOKENSxSTAGES"),
        (lambda: gated_residual_mix(lowrank, xn, up, 3), "3 equal streams"),
        (lambda: gated_residual_mix(lowrank, xn[:1], up, 4), "xn has shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
