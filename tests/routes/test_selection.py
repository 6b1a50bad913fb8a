import pytest

from kernel_routes.errors import ConfigError, RouteError
from kernel_routes.selection import Route, Target, select

CALIBRATE = "KERNEL_ROUTES_CALIBRATE"
PACKED = ("packed-linear", "packed-experts", "packed-kv")
HOPPER = Target("vllm", "sm_90")
ON_HOPPER = (("vllm", "sm_90"),)
TABLE = (
    Route("fast", ("linear",), "", 80, False, ON_HOPPER),
    Route("steady", ("linear", "all-reduce"), "", 80, True),
    Route("other", ("topk",), "", 70, True, ON_HOPPER),
)


def active(text, target=HOPPER, **options):
    return [route.name for route in select(target, {"KERNEL_ROUTES": text}, **options).active]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("auto", ["fast", "other"]),
        ("auto,-other", ["fast"]),
        ("-other,auto", ["fast"]),
        ("auto,steady", ["steady", "other"]),
        ("other,fast,fast", ["fast", "other"]),
    ],
)
def test_lists(text, expected):
    assert active(text, table=TABLE) == expected


def test_a_conflict_names_both_routes_the_variable_and_the_slot():
    with pytest.raises(ConfigError, match=r"fast .*KERNEL_ROUTES.* and steady .*linear slot"):
        active("fast,steady", table=TABLE)


def test_naming_and_excluding_one_route_is_an_error():
    with pytest.raises(ConfigError, match="turns fast on, and KERNEL_ROUTES excludes it"):
        active("fast,-fast", table=TABLE)


@pytest.mark.parametrize(
    ("text", "meant"),
    [("packed-liner", "packed-linear"), ("auto,-pakced-linear", "packed-linear"), ("atuo", "auto")],
)
def test_a_misspelt_route_suggests_the_nearest(text, meant):
    with pytest.raises(ConfigError, match=rf"Did you mean {meant}\?"):
        active(text)


def test_auto_says_what_it_left_out_and_warns_when_nothing_is_left():
    selection = select(Target("vllm", "sm_86"), {"KERNEL_ROUTES": "auto", CALIBRATE: "0"})
    assert selection.active == ()
    assert "not been measured" in selection.left_out["packed-linear"]
    assert "selects no route" in selection.warnings[0]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (Target("vllm", "sm_61"), "sm_70 or later"),
        (Target("vllm", "rocm"), "NVIDIA GPU"),
        (Target("vllm", "sm_90", "VLLM_BATCH_INVARIANT"), "VLLM_BATCH_INVARIANT is set"),
    ],
)
def test_what_drops_a_route_from_auto_is_an_error_if_it_is_named(target, cause):
    assert cause in select(target, {"KERNEL_ROUTES": "auto"}).left_out["aux-gemv-exact"]
    with pytest.raises(RouteError, match=cause):
        active("aux-gemv-exact", target)


@pytest.mark.parametrize("arch", ["cpu", "sm_80", "sm_120", None])
def test_a_named_route_runs_where_auto_would_not_pick_it(arch):
    assert active("packed-linear", Target("sglang", arch)) == ["packed-linear"]


@pytest.mark.parametrize(
    ("target", "variables", "expected"),
    [
        *((Target("sglang", f"sm_{arch}"), {}, PACKED) for arch in (80, 86, 87, 89, 100, 120)),
        *((Target("vllm", arch), {}, ()) for arch in ("sm_75", "sm_90", "cpu", "rocm")),
        *((Target("vllm", arch), {CALIBRATE: "on"}, PACKED) for arch in ("sm_90", "cpu")),
        (Target("vllm", "sm_80", "the mode"), {CALIBRATE: "on"}, ()),
        (Target("vllm", "sm_80"), {"KERNEL_ROUTES": "auto,deterministic-linear"}, ()),
        (Target("vllm", "sm_80"), {"KERNEL_ROUTES": "auto,packed-linear"}, PACKED[1:]),
        (Target("vllm", "sm_80"), {"KERNEL_ROUTES": "auto,-packed-kv"}, PACKED[:2]),
    ],
)
def test_what_auto_leaves_to_calibration(target, variables, expected):
    assert select(target, {"KERNEL_ROUTES": "auto"} | variables).candidates == expected


def test_candidates_are_hooked_before_the_device_is_known_and_hopper_keeps_its_choice():
    assert set(PACKED) <= set(active("auto", Target("vllm")))
    assert active("auto") == ["aux-gemv-exact", "exact-topk", *PACKED, "norm-activation"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_auto_picks_gated_residual_only_against_an_invariant_mode(engine):
    assert "gated-residual" not in active("auto", Target(engine, "sm_90"))
    assert "gated-residual" in active("auto", Target(engine, "sm_90", "the mode"))
    assert active("auto", Target(engine, "sm_100", "the mode")) == []


def test_auto_takes_the_exact_top_k_in_both_invariant_modes():
    for engine in ("vllm", "sglang"):
        assert "exact-topk" in active("auto", Target(engine, "sm_90", "its invariant mode"))
