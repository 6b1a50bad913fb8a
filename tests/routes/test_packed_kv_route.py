"""packed-kv's self-test, `check`, calibration and list of kernels, with no engine."""

import inspect
import json
import logging
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from engine_harness import faults
from engine_harness.checkpoints import TINY
from kernel_routes import gpus as cards
from kernel_routes import selection
from kernel_routes.autotune import stock_attention, timer
from kernel_routes.autotune.autotuner import Autotuner
from kernel_routes.cuda import launch
from kernel_routes.errors import RouteError
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.kernels.attention.paged_attention import DeviceSchedule
from kernel_routes.kernels.attention.paged_attention_cpu import CpuSchedule
from kernel_routes.layers.attention import vllm_layers
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.planning import config
from kernel_routes.routes.packed_kv import autotune, check, scratch_batch, self_tests
from kernel_routes.tools import estimate, signatures
from support import gpus

SHAPE = AttentionShape(query_heads=4, kv_heads=2, head_size=64, page_size=16)


def spoil_attention(monkeypatch):
    for schedule in (CpuSchedule, DeviceSchedule):
        monkeypatch.setattr(
            schedule,
            "prepare",
            lambda *args, prepare=schedule.prepare: faults.wrong_attention(prepare, *args),
        )


def lose_overflow(monkeypatch):
    """Only slots that overflow come back wrong."""
    write = scratch_batch.write_kv_cache

    def write_and_forget(cache, *operands):
        write(cache, *operands)
        cache.pool.current_stats()  # Waits for the write.
        cache.pool.entries.parts[-1].patches.zero_()

    monkeypatch.setattr(scratch_batch, "write_kv_cache", write_and_forget)


def copy_bytes(monkeypatch):
    """Such a copy shares its source's pool entries."""

    def copy(cache, sources, destinations):
        cache.slots[destinations] = cache.slots[sources]

    for module in (self_tests, check):
        monkeypatch.setattr(module, "copy_kv_pages", copy)


def skip_copies(monkeypatch):
    for module in (self_tests, check):
        monkeypatch.setattr(module, "copy_kv_pages", lambda *_: None)


@pytest.mark.parametrize(
    ("damage", "self_test_says", "check_says"),
    [
        (spoil_attention, "attention on a KV cache", "its error against float64"),
        (lose_overflow, "did not unpack", "every 16-bit pattern"),
        (skip_copies, "copied or zeroed", "copied and zeroed pages"),
        (copy_bytes, "copied or zeroed", "copied and zeroed pages"),
    ],
)
def test_damage_is_caught(damage, self_test_says, check_says, device, monkeypatch):
    damage(monkeypatch)
    with pytest.raises(RouteError, match=self_test_says):
        self_tests.cache_and_attention(torch.device(device), SHAPE)
    broken = [each.check for each in check.check(torch.device(device)) if not each.passed]
    assert broken[0].startswith(check_says)


def test_a_fused_launch_that_writes_nothing_is_caught(monkeypatch):
    monkeypatch.setattr("kernel_routes.ops.library._plans", {})
    batch = scratch_batch.ScratchBatch(SHAPE, [37], torch.device("cpu"))
    monkeypatch.setattr(self_tests, "ScratchBatch", lambda *_: batch)
    monkeypatch.setattr("kernel_routes.kernels.formats.kv_write.prepare", lambda *_: lambda *_: 0)
    with pytest.raises(RouteError, match="does not hold the rotated keys"):
        self_tests.rope_and_write(torch.device("cpu"), SHAPE, True, torch.bfloat16)


def test_the_contract_holds(device):
    assert [finding.passed for finding in check.check(torch.device(device))] == [True] * 5


def test_both_sides_of_calibration_compute_the_same():
    (benchmark,) = autotune.of("vllm", [SHAPE._replace(window=5)])
    for case in benchmark.cases(torch.device("cpu")):
        stock, ours = (call(0) for call in case.calls.values())
        torch.testing.assert_close(ours, stock, atol=2**-7, rtol=2**-7)


def test_one_shape_that_loses_takes_the_route_from_all_layers(monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_CACHE_DIR", "off")
    monkeypatch.setenv("HARNESS_LOSING_ROWS", "8")
    real = timer.time_on_host
    monkeypatch.setattr(timer, "time_on_host", lambda calls: faults._given_times(real, calls))
    autotuner = Autotuner("vllm", torch.device("cpu"), logging.getLogger("test"))
    options = {"logs_table": False, "must_win_all": selection.find("packed-kv").is_all_or_none}
    shapes = [SHAPE]
    autotuner.calibrate("packed-kv", (), lambda: autotune.of("vllm", shapes), **options)
    shapes.append(SHAPE._replace(query_heads=8))
    with pytest.raises(RouteError, match=r"on 8 heads on 2 of 64, .* at 0\.90x"):
        autotuner.calibrate("packed-kv", (), lambda: autotune.of("vllm", shapes), **options)


def test_flashinfer_is_given_the_same_pages(monkeypatch):
    """It runs only on a GPU, so a spy with the package's signatures takes its place."""
    if not signatures.packages.source_of("flashinfer.decode"):
        pytest.skip("flashinfer-python is not installed")
    given = {}

    def spy(method):
        target = f"flashinfer.decode:BatchDecodeWithPagedKVCacheWrapper.{method}"
        parameters = [each for each in signatures.parameters(target) if each.name != "self"]
        bind = inspect.Signature(parameters).bind
        return lambda _, *args, **kwargs: given.update(bind(*args, **kwargs).arguments)

    wrapper = type("Wrapper", (), {name: spy(name) for name in ("__init__", "plan", "run")})
    module = SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=wrapper)
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    step, _ = scratch_batch.for_timing(SHAPE, 2, 35, torch.device("cpu"))
    stock_attention.flashinfer(step)(0)
    assert given["indptr"].tolist() == [0, 3, 6]
    assert torch.equal(given["indices"].view(2, 3), step.block_table)
    assert given["last_page_len"].tolist() == [3, 3]
    sizes = [given[name] for name in ("num_qo_heads", "num_kv_heads", "head_dim", "page_size")]
    assert sizes == [4, 2, 64, 16]


@pytest.mark.parametrize(("engine", "page_size"), [("vllm", 64), ("sglang", 16)])
def test_compile_lists_the_kernels_that_the_self_tests_load(
    engine, page_size, tmp_path, monkeypatch
):
    settings = TINY | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    card = cards.find("a100")
    chosen = selection.select(selection.Target(engine, "sm_80"), {"KERNEL_ROUTES": "packed-kv"})
    listed = estimate.kernels(estimate.plan(config.read(str(tmp_path)), chosen, engine, card, 1))

    loaded = set()

    def load_kernel(spec, _):
        loaded.add(spec)
        return SimpleNamespace(launch=lambda *_: None)

    gpus.pretend(monkeypatch, card.gpu)
    monkeypatch.setattr("kernel_routes.cuda.device.index_of", lambda _: 0)
    monkeypatch.setattr(launch, "load_kernel", load_kernel)
    monkeypatch.setattr(self_tests, "holds", lambda *args: scratch_batch.holds(*args) or True)
    monkeypatch.setattr(self_tests.self_check, "require_close", lambda *_: None)
    monkeypatch.setattr(self_tests, "has_overflowed", lambda _: torch.zeros(1))
    monkeypatch.setattr(OverflowPool, "current_stats", lambda _: SimpleNamespace(entries_in_use=0))
    shape = AttentionShape(6, 2, 128, page_size)
    for test in self_tests.of([shape]):
        test.run(torch.device("cpu"), *test.arguments)
    table_dtype = torch.float32 if engine == "sglang" else torch.bfloat16
    self_tests.rope_and_write(torch.device("cpu"), shape, False, table_dtype)
    assert loaded == listed


def test_a_listed_type_is_declined_in_a_class_that_prepares_its_own_attention():
    """As vLLM's Qwen3_5ForSlotDecision does, to attend in both directions within a prompt."""
    text_config = SimpleNamespace(model_type="qwen3_5_text")
    settings = SimpleNamespace(model_config=SimpleNamespace(hf_text_config=text_config))
    in_vllm = {"__module__": "vllm.model_executor.models.qwen3_5"}
    ordinary = type("Ordinary", (), in_vllm)
    own = type("Own", (ordinary,), in_vllm | {"get_model_state_cls": object})
    assert vllm_layers._unsupported_model(settings, ordinary()) is None
    assert "Own prepares its own attention" in vllm_layers._unsupported_model(settings, own())
