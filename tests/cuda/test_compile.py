"""Every kernel compiles for every GPU, fits it, and does not spill."""

import itertools
import os
import pickle
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kernel_routes import tiles
from kernel_routes.autotune.timer import READ_ALL
from kernel_routes.comm import ipc
from kernel_routes.cuda import compiler
from kernel_routes.formats import kv_reclaim
from kernel_routes.formats.kv_cache import HEAD_SIZES
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.attention import (
    paged_attention,
    prefill_attention,
    rope,
    rope_kv_write,
    topk,
)
from kernel_routes.kernels.attention.heuristics import (
    MIN_ATTENTION_ARCH,
    choose_attention_block,
    topk_schedules,
)
from kernel_routes.kernels.formats import kv_cache, kv_unpack, kv_write, lookup, pack, unpack
from kernel_routes.kernels.gdn import backward as gdn_backward
from kernel_routes.kernels.gdn import runtime as gdn
from kernel_routes.kernels.gemm import (
    decode_gemm,
    decode_gemm_activated,
    gated_gemm,
    heuristics,
    plain_gemm,
    reduce_partials,
    sm80_core,
    sm80_packed_gemm,
    sm80_schedules,
    sm90_packed_gemm,
    sm90_prefill_gemm,
    sm90_prefill_schedules,
    sm90_schedules,
)
from kernel_routes.kernels.moe import (
    decode_experts,
    experts_down_sum,
    experts_route,
    experts_route_sigmoid,
    experts_sort,
    experts_spread,
    experts_sum,
    experts_tree,
    sm80_experts,
    sm90_experts,
    sm90_prefill_experts,
)
from kernel_routes.kernels.moe import heuristics as moe_heuristics
from kernel_routes.kernels.moe.expert_operands import Activation, Experts, Projection
from kernel_routes.kernels.norm import (
    act_and_mul,
    gated_silu,
    logsumexp,
    rms_norm,
    rms_norm_backward,
)
from kernel_routes.ops import Fp13Weight, PackedWeight

pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC")

ROOT = Path(__file__).parents[2]
NVRTC_12 = ROOT / ".venvs" / "nvrtc12"
GPUS = [row.example for row in tiles.TABLE.values()]
FORMATS = (None, PackedWeight, Fp13Weight)
EVERY_TILE_ON = (75, 80, 90)  # One for each way to copy and multiply that CUDA 13 compiles.
# Hopper has its own.
SM80_KERNELS = {"sm80_packed_gemm.cu", "sm80_experts.cu", "sm80_prefill_attention.cu"}
EXPERT_KERNELS = {
    tiles.Tile: decode_experts,
    sm80_core.Block: sm80_experts,
    sm90_experts.Schedule: sm90_experts,
    sm90_prefill_experts.Schedule: sm90_prefill_experts,
}


def linear_tiles_for(gpu):
    """Every tile as the routes launch it."""
    chosen = {
        tiles.for_linear(gpu, tokens, rows, columns)
        for tokens in tiles.TOKEN_COUNTS
        for rows in range(512, 40000, 512)
        for columns in (512, 3072, 4096)
    }
    return [
        decode_gemm.kernel_spec(t, torch.bfloat16, PackedWeight, 1, aligned=True) for t in chosen
    ]


def linear_variants_for(gpu):
    """Every other path of the kernel, on one tile."""
    cases = []
    for tokens, (rows, projections) in itertools.product((8, 16), ((2624, 3), (1024, 1))):
        tile, early = (tiles.for_linear(gpu, tokens, rows, 4096, early=e) for e in (False, True))
        cases += [
            (tile, dtype, weight_format, projections)
            for dtype in DTYPES
            for weight_format in FORMATS
        ]
        cases.append((early, torch.bfloat16, None, projections))
    if gpu.arch >= 80:
        for segments in (1, 2, 4):
            cases.append((tiles.for_linear(gpu, 8, 4096, 512, segments), torch.bfloat16, None, 1))
    specs = [decode_gemm.kernel_spec(*case, aligned=True) for case in cases]
    return [*specs, decode_gemm.kernel_spec(*cases[-1], aligned=False)]


def deterministic_specs_for(gpu, *, variants=False):
    """The deepest tree needs the most registers. The variants cover each remaining path."""
    if gpu.arch < plain_gemm.MIN_ARCH:
        return []
    usual, *others = [
        (torch.bfloat16, (False, False), 8, False),
        (torch.float16, (False, True), 8, True),
        (torch.bfloat16, (True, True), 1, False),
    ]
    clusters = [(2, 1), (1, 2)] if gpu.arch == tiles.HOPPER else []
    specs = [
        plain_gemm.kernel_spec(config, *case[:3], fp32=case[3])
        for case in (others if variants else [usual])
        for config in (*clusters, plain_gemm.default_block(gpu, case[2], aligned=True))
    ]
    specs.append(gated_silu.kernel_spec(torch.bfloat16, backward=variants))
    if variants:
        block = plain_gemm.default_block(gpu, 8, aligned=False)
        return [*specs, plain_gemm.kernel_spec(block, *usual[:3], fp32=False, aligned=False)]
    return [*specs, reduce_partials.kernel_spec(8, fp16=False)]


def gated_specs_for(gpu, *, variants=False):
    """Every tile in the type that the engines use there, or the first in the other."""
    usual, other = DTYPES if gpu.arch >= 80 else DTYPES[::-1]
    specs = {gated_gemm.finish_spec(k, usual, 16) for k in ("down", "mix") if gpu.arch >= 80}
    batches = [(8, other)] if variants else [(n, usual) for n in tiles.TOKEN_COUNTS]
    for tokens, dtype in batches:
        down = tiles.for_down(gpu, tokens, 10240, early=True)
        mix = tiles.for_mix(gpu, tokens, 320, 4, early=True)
        for kernel, tile in (("down", down), ("mix", mix)):
            specs.add(gated_gemm.kernel_spec(kernel, tile, dtype, aligned=True))
    return list(specs)


def wgmma_specs_for(gpu, *, variants=False):
    """Every block size, the deepest tree and one split-K reduction. The variants are the others."""
    if gpu.arch != tiles.HOPPER:
        return []
    schedules = [s for n in (None, 8) for s in sm90_schedules.candidates(n)]
    usual = [s for s in schedules if s.segments == 1 or s == (128, 8, 1, 8) or s == (64, 8, 4, 8)]
    chosen = [s for s in schedules if (s in usual) != variants]
    if variants:
        chosen += sm90_schedules.decode_candidates(8)
    specs = [sm90_packed_gemm.kernel_spec(s, torch.bfloat16, fp32=False) for s in chosen]
    prefill = [sm90_prefill_gemm.Schedule(256)]
    if variants:
        prefill = [s for n in (None, 8) for s in sm90_prefill_schedules.candidates(n)]
        for segments in (1, 2, 4):  # A rank's part of a tree.
            widest = sm90_prefill_schedules.candidates(segments)[-1]
            specs.append(sm90_prefill_gemm.kernel_spec(widest, torch.float16, fp32=True))
    specs += {sm90_prefill_gemm.kernel_spec(s, torch.bfloat16, fp32=False) for s in prefill}
    return specs + activated_specs_for(gpu, variants=variants)


def activated_specs_for(gpu, *, variants):
    """The usual two, or all that some weight takes."""
    silu, gelu = act_and_mul.Activation
    shapes = [(rows, columns) for rows in range(3072, 40000, 2048) for columns in (1024, 4096)]
    weights = [PackedWeight(torch.empty(0), shape) for shape in shapes]
    choices = {
        decode_gemm_activated.Block(tiles.Tile(1, 8, 3), True),
        sm90_packed_gemm.Schedule(128, 8, 1, 1),
    }
    epilogues = [(torch.bfloat16, silu)]
    if variants:
        epilogues.append((torch.float16, gelu))
        for weight, segments in itertools.product(weights, (None, 8)):
            choices.update(heuristics.activated_choices(gpu, weight, segments))
    return [activated_spec(choice, dtype, kind) for choice in choices for dtype, kind in epilogues]


def activated_spec(choice, dtype, kind):
    if isinstance(choice, decode_gemm_activated.Block):
        return decode_gemm_activated.kernel_spec(choice, dtype, PackedWeight, kind)
    is_prefill = isinstance(choice, sm90_prefill_gemm.Schedule)
    kernel = sm90_prefill_gemm if is_prefill else sm90_packed_gemm
    return kernel.kernel_spec(choice, dtype, fp32=False, activation=kind)


def sm80_packed_specs():
    """Each block with its deepest tree."""
    deepest = {schedule.block: schedule for schedule in reversed(sm80_schedules.candidates(8))}
    return [sm80_packed_gemm.kernel_spec(s, torch.bfloat16, PackedWeight) for s in deepest.values()]


def expert_specs_for(gpu, batches=(1, 256, 8192), formats=(PackedWeight,), activation="silu"):
    specs = {experts_sort.SPEC, experts_spread.SPEC, experts_sum.kernel_spec(torch.bfloat16)}
    specs |= {
        experts_tree.kernel_spec(torch.bfloat16),
        experts_route.kernel_spec(torch.float32, 512),
        experts_route_sigmoid.kernel_spec(torch.float32, 160),
    }
    for tokens, weight_format in itertools.product(batches, formats):
        x = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta")
        shapes = (128, 1536, 2048), (128, 2048, 768)
        w13, w2 = (
            weight_format(x, shape) if weight_format else x.new_empty(shape) for shape in shapes
        )
        choice = moe_heuristics.choose(gpu, Experts(x, w13, w2, x[:, :8], x[:, :8]))
        gemms = Projection(x, w13, None, Activation(activation)), Projection(x, w2, None, None)
        kernels = [EXPERT_KERNELS[type(config)] for config in choice[:2]]
        kernels[1] = experts_down_sum if choice.sums else kernels[1]
        for kernel, config, gemm in zip(kernels, choice[:2], gemms, strict=True):
            specs.add(kernel.kernel_spec(config, gemm))
    return list(specs)


def norm_activation_specs(widths, activations, dtype=torch.bfloat16, aligned=True):
    norms = itertools.product((rms_norm, rms_norm_backward), widths)
    return [
        norm.kernel_spec(dtype, width, aligned=aligned)
        for norm, width in norms
        if width <= norm.MOST_COLUMNS
    ] + [
        act_and_mul.kernel_spec(dtype, gelu_tanh=gelu_tanh, backward=backward, aligned=aligned)
        for gelu_tanh, backward in activations
    ]


def kv_cache_specs_for(gpu, head_sizes=(128,), rows=(8,), caches=((16, torch.uint8),)):
    """A cache is its page size and the type of its tensors."""
    if gpu.arch < MIN_ATTENTION_ARCH:
        return []
    specs = set()
    for head_size, count, cache in itertools.product(head_sizes, rows, caches):
        page_size, dtype = cache
        packed, fp16 = dtype == torch.uint8, dtype == torch.float16
        block = choose_attention_block(gpu, head_size, count, packed=packed)
        specs.add(kv_cache.kernel_spec("kv_copy", head_size))
        specs.add(kv_reclaim.kernel_spec(head_size))
        specs |= {
            kv_unpack.kernel_spec(head_size, packed=packed),
            kv_write.kernel_spec(head_size, packed=packed),
            rope_kv_write.kernel_spec(head_size, packed=packed),
            rope_kv_write.kernel_spec(
                head_size, packed=packed, norms=False, interleaved=True, fp32_table=True
            ),
            paged_attention.schedule_spec(block.order),
            paged_attention.attention_spec(gpu, block, page_size, packed=packed, fp16=fp16),
            paged_attention.merge_spec(block.order, 8 * block.row_tiles, fp16=fp16),
        }
    return list(specs)


def prefill_specs_for(gpu, head_sizes=(128,), variants=((torch.bfloat16, False),)):
    """A variant is a type, and whether there is a soft cap."""
    if gpu.arch < MIN_ATTENTION_ARCH:
        return []
    return [
        prefill_attention.kernel_spec(gpu, head_size, dtype, softcap=softcap)
        for head_size, (dtype, softcap) in itertools.product(head_sizes, variants)
    ]


def compile_all(specs, arch):
    """In another process for Volta, since NVRTC 12 cannot be loaded beside NVRTC 13."""
    if arch >= 75 or compiler.nvrtc_version() < (13, 0):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compiler.compile_kernel, specs, itertools.repeat(arch)))
    if not (NVRTC_12 / "ready").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs NVRTC 12")
    code = (
        "import pickle, sys; from kernel_routes.cuda.compiler import compile_kernel;"
        f"done = [compile_kernel(spec, {arch}) for spec in pickle.load(sys.stdin.buffer)];"
        "pickle.dump(done, sys.stdout.buffer)"
    )
    command = [NVRTC_12 / "bin" / "python", "-c", code]
    environment = {"PYTHONPATH": str(ROOT / "plugin")}
    return pickle.loads(
        subprocess.check_output(command, input=pickle.dumps(specs), env=environment)
    )


def cases():
    for gpu in GPUS:
        name = f"sm_{gpu.arch}"
        is_usual = gpu.arch in EVERY_TILE_ON
        yield pytest.param(gpu, True, id=name, marks=() if is_usual else pytest.mark.full)
        if not is_usual:
            yield pytest.param(gpu, False, id=f"{name}, one tile")


@pytest.mark.parametrize(("gpu", "every_tile"), list(cases()))
def test_every_kernel_compiles_fits_and_does_not_spill(gpu, every_tile):
    specs = [READ_ALL, ipc.SPEC, *linear_tiles_for(gpu)]
    specs += deterministic_specs_for(gpu) + gated_specs_for(gpu) + wgmma_specs_for(gpu)
    specs += map(topk.kernel_spec, topk_schedules(gpu))
    specs.append(unpack.kernel_spec(PackedWeight, torch.bfloat16))
    specs += [pack.kernel_spec(which, aligned=True) for which in pack.PASSES]
    specs.append(lookup.kernel_spec(torch.bfloat16, torch.int64))
    specs += expert_specs_for(gpu) + norm_activation_specs([4096], [(False, False)])
    specs += [kernel.kernel_spec(torch.bfloat16) for kernel in (logsumexp, rope)]
    specs += kv_cache_specs_for(gpu)
    if gpu.arch >= gdn.MIN_ARCH:
        specs += [*gdn.all_specs(torch.bfloat16), gdn_backward.inputs_spec(torch.bfloat16)]
        specs += [gdn_backward.scan_spec(by_key=by_key) for by_key in (False, True)]
    specs += prefill_specs_for(gpu)
    if gpu.arch == 90:
        kernels = {name for name in compiler.sources() if name.endswith(".cu")}
        assert {f"{spec.name}.cu" for spec in specs} == kernels - SM80_KERNELS
    elif gpu.arch >= 80:
        specs += sm80_packed_specs()
        assert {f"{spec.name}.cu" for spec in specs} > SM80_KERNELS
    assert max(spec.shared_bytes for spec in specs) <= gpu.shared_bytes
    if not every_tile:
        specs = list({spec.name: spec for spec in sorted(specs, key=repr)}.values())
    assert_no_spills(specs, gpu)


@pytest.mark.full
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_every_other_type_format_and_split(gpu):
    specs = set(linear_variants_for(gpu))
    for specs_for in (deterministic_specs_for, gated_specs_for, wgmma_specs_for):
        specs.update(specs_for(gpu, variants=True))
    assert max(spec.shared_bytes for spec in specs) <= gpu.shared_bytes
    assert_no_spills(specs, gpu)


@pytest.mark.full
@pytest.mark.parametrize("gpu", [g for g in GPUS if g.arch >= 80], ids=lambda g: f"sm_{g.arch}")
def test_every_prefill_kernel(gpu):
    specs = prefill_specs_for(gpu, HEAD_SIZES, [(torch.bfloat16, False), (torch.float16, True)])
    assert max(spec.shared_bytes for spec in specs) <= gpu.shared_bytes
    assert_no_spills(specs, gpu)


@pytest.mark.full
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_every_kernel_for_experts(gpu):
    specs = expert_specs_for(gpu, [2**n for n in range(14)], (None, PackedWeight))
    assert_no_spills({*specs, *expert_specs_for(gpu, activation="gelu")}, gpu)


@pytest.mark.full
@pytest.mark.parametrize("gpu", [g for g in GPUS if g.arch >= 80], ids=lambda g: f"sm_{g.arch}")
def test_every_portable_kernel_for_many_tokens(gpu):
    """For Hopper too, which can stand in for the others."""
    specs = set()
    for dtype, schedule in itertools.product(DTYPES, sm80_schedules.candidates(8)):
        specs.add(sm80_packed_gemm.kernel_spec(schedule, dtype, PackedWeight))
    for dtype, weight_format, activation in itertools.product(
        DTYPES, FORMATS, (None, Activation("gelu"))
    ):
        x = torch.empty(2, 64, 64, dtype=dtype, device="meta")
        gemm = Projection(x[0], weight_format(x, x.shape) if weight_format else x, None, activation)
        blocks = sm80_core.FOR_64_TOKENS, sm80_core.FOR_128_TOKENS
        specs |= {sm80_experts.kernel_spec(block, gemm) for block in blocks}
    layouts = (False, False), (False, True), (True, True)
    for transposed, segments, fp32 in itertools.product(layouts, (1, 2, 4, 8), (False, True)):
        block = plain_gemm.default_block(gpu, segments, aligned=True)
        specs.add(plain_gemm.kernel_spec(block, torch.bfloat16, transposed, segments, fp32=fp32))
    assert max(spec.shared_bytes for spec in specs) <= gpu.shared_bytes
    assert_no_spills(specs, gpu)


@pytest.mark.full
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_every_kernel_for_norms_and_activations(gpu):
    widths = 8, 128, 576, 1152, 8192, 16384, rms_norm.MOST_COLUMNS
    activations = list(itertools.product((False, True), repeat=2))
    specs = norm_activation_specs([1001], activations, aligned=False)
    for dtype in DTYPES:
        specs += norm_activation_specs(widths, activations, dtype)
    assert_no_spills(specs, gpu)


@pytest.mark.full
@pytest.mark.parametrize("gpu", [g for g in GPUS if g.arch >= 80], ids=lambda g: f"sm_{g.arch}")
def test_every_kernel_for_the_kv_cache(gpu):
    caches = (16, torch.uint8), (1, torch.uint8), (16, torch.bfloat16), (528, torch.float16)
    specs = kv_cache_specs_for(gpu, HEAD_SIZES, (8, 16, 32), caches)
    assert max(spec.shared_bytes for spec in specs) <= gpu.shared_bytes
    assert_no_spills(specs, gpu)


def assert_no_spills(specs, gpu):
    for spec, compiled in zip(specs, compile_all(specs, gpu.arch), strict=True):
        assert compiled.cubin.startswith(b"\x7fELF")
        assert "Performance Loss" not in compiled.log, spec  # wgmma was serialised.
        if dict(spec.macros).get("ALIGNED", True):
            assert re.findall(r"(\d+) bytes spill stores", compiled.log) == ["0"], spec
