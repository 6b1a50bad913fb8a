"""Calibration's decisions on given timings, and its cache."""

import itertools
import logging
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from kernel_routes import envs, tiles
from kernel_routes.autotune import benchmark, decision, timer
from kernel_routes.autotune.autotuner import Autotuner
from kernel_routes.autotune.benchmark import Benchmark, Case, Record, Source
from kernel_routes.autotune.decision import Round
from kernel_routes.errors import RouteError
from kernel_routes.kernels.gemm import heuristics
from kernel_routes.layers.linear.layer import find
from kernel_routes.ops import pack
from kernel_routes.routes.packed_linear import autotune
from support import gpus
from support.packed_route import attach, layer_of, new_weight
from support.tensors import gaussian


def times(speedups):
    batches = zip((8, 16, 32, 512), speedups, strict=True)
    return {tokens: {"stock": 100 * speedup, "default": 100} for tokens, speedup in batches}


@pytest.mark.parametrize(
    ("speedups", "kept", "freed", "max_tokens"),
    [
        ((1.4, 1.3, 1.1, 0.7), None, None, 32),
        ((1.4, 1.3, 1.01, 1.2), None, None, 16),
        ((1.4, 1.01, 1.3, 1.2), "1.01x", "at 16 tokens", 8),
        ((0.2, 1.3, 1.3, 1.2), "0.20x", "at 8 tokens", 0),
        ((1.4, 1.3, 1.1, 0.47), None, None, 32),
        ((1.4, 1.3, 1.1, 0.39), None, "at 512 tokens", 32),
    ],
)
def test_a_shape_is_kept_only_where_it_wins(speedups, kept, freed, max_tokens):
    verdict = decision.decide([times(speedups)])
    for is_freed, words in ((False, kept), (True, freed)):
        reason = verdict.unsupported_reason(is_freed=is_freed)
        assert words in reason if words else reason is None
    assert verdict.max_tokens == max_tokens


def test_of_unlike_gpus_the_worst_decides():
    good = times((1.4, 1.4, 1.4, 1))
    bad = times((1.4, 0.9, 1.4, 1))
    assert decision.decide([good, bad]) == decision.decide([bad, good]) == decision.decide([bad])


def test_a_tile_is_within_3_percent_of_the_best_and_noise_does_not_move_it():
    clean = {"default": 110, "16x8x2": 100, "16x8x3": 100.3, "32x8x2": 106}
    for noise in itertools.product((0.995, 1.005), repeat=len(clean)):
        timings = {name: time * by for (name, time), by in zip(clean.items(), noise, strict=True)}
        assert decision.best({"stock": 1} | timings) == "16x8x2"
        assert timings["16x8x2"] <= 1.03 * min(timings.values())
    assert decision.best(clean | {"default": 101.9}) == "default"


def test_ranks_share_the_best_founded_record():
    unsteady, first, second, cached = (
        {"key": Record("shape", Round({}, pace), Source[source])}
        for pace, source in enumerate(("UNSTEADY", "MEASURED", "MEASURED", "CACHED"))
    )
    assert benchmark.agreed([unsteady, first, {}, second]) == first
    assert benchmark.agreed([first, cached]) == cached


@pytest.fixture
def bench(monkeypatch, tmp_path, caplog):
    """A device whose timings are given. `start` calibrates one shape on it, as a server does."""
    monkeypatch.setenv(envs.CACHE_DIR.name, str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)

    def start(ours=(100,), pace=50, label="64 x 256"):
        given = itertools.cycle(ours)
        seen = SimpleNamespace(rounds=0)

        def clock(calls):
            seen.rounds += "stock" in calls
            return {"stock": 150, "default": next(given)} if "stock" in calls else {"pace": pace}

        monkeypatch.setattr(timer, "time_on_host", clock)
        caplog.clear()
        autotuner = Autotuner("vllm", torch.device("cpu"), logging.getLogger("test"))
        shape = Benchmark(label, lambda device: [Case(8, 1, {"stock": None})])
        try:
            autotuner.calibrate("packed-linear", (), lambda: [shape], logs_table=True)
            seen.is_kept = True
        except RouteError:
            seen.is_kept = False
        return seen.is_kept, seen.rounds

    return start


def test_a_later_start_times_nothing_and_makes_the_same_choice(bench, caplog, monkeypatch):
    assert bench() == (True, 2)
    assert "64 x 256  8       150.0     100.0    1.50      default  ours     new" in caplog.text
    assert bench(ours=[900], pace=200) == (True, 0)
    assert ("cached" in caplog.text, "WARNING" in caplog.text) == (True, False)
    assert bench(ours=[900], label="another shape") == (False, 2)
    monkeypatch.setattr(benchmark.packages, "version", lambda name: "another release")
    assert bench(ours=[900]) == (False, 2)


def test_timings_that_do_not_repeat_serve_one_start_only(bench, caplog):
    assert bench(ours=[900, 400]) == (False, 4)
    assert "as on a busy GPU" in caplog.text
    assert bench(ours=[900, 100, 101]) == (True, 3)
    assert bench() == (True, 0)


def test_what_was_timed_under_a_steady_load_is_replaced_on_a_quiet_gpu(bench):
    assert bench(ours=[900], pace=100) == (False, 2)
    assert bench(pace=50) == (True, 2)
    assert bench(ours=[900], pace=48) == (True, 0)


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry.replace(b"1", b"9")]
)
def test_a_corrupt_entry_is_timed_again_and_mended(bench, tmp_path, damage):
    bench()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [bench(), bench()] == [(True, 2), (True, 0)]


def test_a_read_only_cache_serves_what_it_has_and_warns_of_the_rest(bench, caplog, monkeypatch):
    def refuse(*_):  # No mode bits would stop root.
        raise PermissionError

    bench()
    monkeypatch.setattr("pathlib.Path.write_bytes", refuse)
    assert (bench(), "WARNING" in caplog.text) == ((True, 0), False)
    assert [bench(label="another shape") for _ in range(2)] == [(True, 2)] * 2
    assert "cannot be written" in caplog.text


def test_the_route_follows_the_verdicts(monkeypatch):
    shapes = {64: (1.4, 1.4, 0.9, 0.9), 128: (0.9, 1, 1, 1), 192: (1.4, 1.4, 1.4, 0.3)}
    verdicts = {f"{rows} x 256": decision.decide([times(of)]) for rows, of in shapes.items()}
    for keeps, served in (("0", [0]), ("1", [0, 2])):
        monkeypatch.setenv(envs.KEEP_ORIGINAL.name, keeps)
        layers = [layer_of(new_weight().repeat(copies, 1)) for copies in (1, 2, 3, 4)]
        report = attach(*layers, verdicts={"packed-linear": verdicts}).report()
        assert list(report.calls) == [f"layers.{i}.proj" for i in served]
        assert "0.90x" in report.declined["layers.1.proj"]
        assert "not timed" in report.declined["layers.3.proj"]
        assert (find(layers[0]).max_tokens, find(layers[1])) == (16, None)


@pytest.mark.parametrize("arch", [80, 86, 100, 120])
def test_the_tiles_to_try_fit_and_are_few_enough_to_compile_at_start_up(arch, monkeypatch):
    gpu = tiles.TABLE[arch].example
    shapes = [(6144, 4096), (24576, 4096), (4096, 12288)]
    specs = {spec for shape in shapes for spec in autotune.kernel_specs(gpu, shape)}
    assert 9 <= len(specs) <= 28
    assert max(spec.shared_bytes for spec in specs) <= gpu.shared_bytes
    monkeypatch.setenv(envs.TILE.name, "16x8x2")
    assert [*map(str, autotune.candidates(gpu, 16, shapes[0]))] == ["16x8x2"]


def test_a_chosen_tile_serves_its_shape_and_batches_unless_one_is_forced(monkeypatch):
    gpu = tiles.TABLE[89].example
    gpus.pretend(monkeypatch, gpu)
    monkeypatch.setattr(tiles, "CALIBRATED", {})
    module = layer_of(new_weight())
    module.quant_method = None

    def tile(tokens, weight):
        gemm = heuristics.Gemm(gaussian(tokens, 256), [pack(weight)], [None], None)
        return str(heuristics.choose(gpu, gemm))

    autotune.of(module).use_tiles(torch.device("cuda", 0), {8: "48x8x1"})
    assert tile(3, module.weight) == "48x8x1"
    assert "48x8x1" not in (tile(9, module.weight), tile(3, module.weight[:32]))
    monkeypatch.setenv(envs.TILE.name, "16x8x1")
    assert tile(3, module.weight) == "16x8x1"


@pytest.mark.parametrize(
    ("arch", "wins", "most"),
    [(89, (), 768), (89, (512,), 384), (89, (128, 512), 96), (100, (512,), 256)],
)
def test_unpacking_takes_over_where_it_was_ahead_but_not_in_the_fixed_order(
    arch, wins, most, monkeypatch
):
    gpu = tiles.TABLE[arch].example
    gpus.pretend(monkeypatch, gpu)
    monkeypatch.setattr(heuristics, "CALIBRATED_MOST_TOKENS", {})
    module = layer_of(gaussian(64, 512))
    module.quant_method, packed = None, pack(module.weight)

    def unpacks(tokens, segments=None):
        gemm = heuristics.Gemm(gaussian(tokens, 512), [packed], [None], segments)
        return heuristics.choose(gpu, gemm) is heuristics.Fallback.UNPACK

    autotune.of(module).use_tiles(torch.device("cuda", 0), dict.fromkeys(wins, "unpack"))
    assert (unpacks(most), unpacks(most + 1), unpacks(256, 8)) == (False, True, False)


@pytest.mark.full
def test_every_tile_that_is_timed_computes_the_stock_result(monkeypatch):
    gpus.emulate(monkeypatch)
    monkeypatch.setattr(autotune, "_LARGER_BATCHES", {"cpu": (128,)})
    module = layer_of(new_weight())
    cases = list(autotune.of(module).cases(torch.device("cpu")))
    assert [(case.tokens, len(case.calls) > 2) for case in cases] == [
        *((tokens, True) for tokens in (8, 16, 32)),
        (128, True),
    ]
    for case in cases:
        for call in case.calls.values():
            torch.testing.assert_close(call(0), case.calls["stock"](0), atol=0.01, rtol=0.01)
