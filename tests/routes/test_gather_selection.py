import pytest

from kernel_routes import envs
from kernel_routes.errors import ConfigError
from kernel_routes.selection import Target, select

SWITCH = "VLLM_USE_B12X_DCP_A2A"
CAP = "VLLM_DCP_A2A_MAX_TOKENS"
STOCK = Target("vllm", "sm_120")
FORK = Target("vllm", "sm_120", own_switches=(SWITCH,))


def active(target=STOCK, **environment):
    return [route.name for route in select(target, environment).active]


def test_the_forks_switch_turns_gather_on_unless_the_engine_defines_it():
    assert active(**{SWITCH: "true"}) == ["gather"]
    assert active(**{SWITCH: "0"}) == active(FORK, **{SWITCH: "1"}) == []
    with pytest.raises(ConfigError, match="the engine's own all-gather path"):
        active(FORK, KERNEL_ROUTES="gather", **{SWITCH: "1"})


def test_shard_projections_needs_gather_by_either_spelling():
    both = ["gather", "shard-projections"]
    assert active(KERNEL_ROUTES="shard-projections,gather") == both
    assert active(KERNEL_ROUTES="shard-projections", **{SWITCH: "1"}) == both
    with pytest.raises(ConfigError, match="needs gather"):
        active(KERNEL_ROUTES="auto,shard-projections")


@pytest.mark.parametrize(
    ("ours", "cap", "limit"), [("", "", 8), ("32", "0", 32), ("", "4", 4), ("", "64", 8)]
)
def test_the_lesser_limit_holds(ours, cap, limit):
    assert envs.gather_max_tokens({envs.GATHER_MAX_TOKENS.name: ours, CAP: cap}) == limit


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (CAP, "-1"),
        ("KERNEL_ROUTES_GATHER_MAX_TOKENS", "0"),
        ("KERNEL_ROUTES_GATHER_TIMEOUT", "0"),
        ("KERNEL_ROUTES_GATHER_TIMEOUT", "inf"),
    ],
)
def test_a_bad_number_is_named(name, text):
    with pytest.raises(ConfigError, match=name):
        active(KERNEL_ROUTES="gather", **{name: text})
