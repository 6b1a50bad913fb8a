import itertools

import pytest

from kernel_routes.errors import ConfigError, RouteError
from kernel_routes.selection import Target, select

GEMV, FUSED, FP13 = (
    f"VLLM_SM70_DSV4_{name}" for name in ("FP16_GEMV", "FUSED_FP16_AUX_GEMV", "FP13_GEMV")
)
SWITCHES = {"split": [GEMV], "exact": [GEMV, FUSED], "fp13": [FP13]}
KINDS = [*SWITCHES, "packed"]
V100 = Target("vllm", "sm_70")
FORK = Target("vllm", "sm_90", own_switches=(GEMV,))


def choose(routes="", switches=(), target=V100):
    return select(target, {"KERNEL_ROUTES": routes, **dict.fromkeys(switches, "1")})


def active(*args, **kwargs):
    return [route.name for route in choose(*args, **kwargs).active]


@pytest.mark.parametrize(("kind", "switches"), [*SWITCHES.items(), ("fp13", [GEMV, FP13])])
def test_the_forks_spellings(kind, switches):
    name = f"aux-gemv-{kind}"
    assert active("", switches) == active(name) == active(name, switches) == [name]


@pytest.mark.parametrize(("a", "b"), list(itertools.permutations(KINDS, 2)))
def test_every_pair_is_refused_by_either_spelling(a, b):
    with pytest.raises(ConfigError, match=rf"aux-gemv-{a} .* and aux-gemv-{b} .*aux-gemv slot"):
        choose(f"aux-gemv-{a},aux-gemv-{b}")
    if b in SWITCHES:
        with pytest.raises(ConfigError, match=rf"KERNEL_ROUTES.*{b} \(set by {SWITCHES[b][-1]}"):
            choose(f"aux-gemv-{a}", SWITCHES[b])


@pytest.mark.parametrize("switches", [[GEMV, FUSED, FP13], [FUSED, FP13]])
def test_fp13_conflicts_with_the_fused_switch(switches):
    with pytest.raises(ConfigError, match=rf"{FUSED}.*{FP13}.*exclude each other"):
        choose("", switches)


def test_the_fused_switch_alone_says_what_to_add():
    with pytest.raises(ConfigError, match=f"Add {GEMV}=1"):
        choose("", [FUSED])


def test_a_switch_that_is_off_or_misspelt():
    assert select(V100, {GEMV: "false", FP13: "0"}).active == ()
    with pytest.raises(ConfigError, match=f"{FP13}='ture'"):
        select(V100, {FP13: "ture"})


def test_an_unsupported_reason_names_the_switch():
    with pytest.raises(RouteError, match=f"set by {FP13}.*sm_70 or later"):
        choose("", [FP13], Target("vllm", "sm_61"))


def test_the_fork_keeps_its_own_switches():
    selection = choose("auto", [FUSED, FP13], FORK)
    names = [route.name for route in selection.active]
    assert names == [
        "exact-topk",
        "packed-linear",
        "packed-experts",
        "packed-kv",
        "norm-activation",
    ]
    assert f"defines {FUSED}, {FP13} itself" in selection.warnings[0]
    assert active("aux-gemv-exact", target=FORK) == ["aux-gemv-exact"]
    with pytest.raises(ConfigError, match="the engine's own"):
        choose("aux-gemv-exact", [FP13], FORK)
