"""What holds for any request on any target, over seeded random ones."""

import itertools
import random

import pytest

from kernel_routes import envs
from kernel_routes.errors import ConfigError, RouteError
from kernel_routes.selection import ENGINES, ROUTES, Target, select

NAMES = [route.name for route in ROUTES]
ARCHES = ["cpu", "sm_70", "sm_75", "sm_86", "sm_90", "sm_90", "sm_90", "sm_120"]
SEEDS = pytest.mark.parametrize("seed", range(3))


def requests(seed):
    draw = random.Random(seed)
    for _ in range(400):
        items = draw.sample(NAMES, draw.randint(0, 3)) + ["auto"] * draw.randint(0, 1)
        items += [f"-{name}" for name in draw.sample(NAMES, draw.randint(0, 1))]
        switches = {each.name: "1" for each in envs.ROUTE_SWITCHES if draw.random() < 0.1}
        mode = draw.choice([None, None, "the mode"])
        yield draw, items, switches, Target(draw.choice(ENGINES), draw.choice(ARCHES), mode)


def outcome(items, switches, target):
    """None for a refusal. Any other exception fails the test."""
    try:
        return select(target, {"KERNEL_ROUTES": ",".join(items), **switches})
    except (ConfigError, RouteError):
        return None


def accepted(seed):
    found = [(items, t, outcome(items, switches, t)) for _, items, switches, t in requests(seed)]
    found = [case for case in found if case[2]]
    assert len(found) > 100
    return found


@SEEDS
def test_what_is_selected_can_run_together(seed):
    for _, target, selection in accepted(seed):
        names = {route.name for route in selection.active}
        for a, b in itertools.combinations(selection.active, 2):
            assert set(a.slots).isdisjoint(b.slots)
        for route in selection.active:
            assert route.builds_on in {None, *names}
            assert target.arch == "cpu" or int(target.arch[3:]) >= route.min_arch
            if target.invariant_mode or "deterministic-linear" in names:
                assert route.batch_invariant


@SEEDS
def test_nothing_is_silently_on_or_off(seed):
    for items, target, selection in accepted(seed):
        for route in ROUTES:
            is_on = route in selection.active
            if route.name in items:
                assert is_on
            elif is_on and route.name not in {*selection.named, *selection.preferred}:
                assert "auto" in items
                assert (target.arch == "sm_90") != (route.name in selection.candidates)
                assert route.name != "aux-gemv-fp13"
            elif not is_on and "auto" in items and route.may_be_in_auto:
                assert selection.left_out[route.name]
            assert not (is_on and f"-{route.name}" in items)
        assert selection.active or not items or selection.warnings


@SEEDS
def test_order_repeats_and_spelling_change_nothing(seed):
    for draw, items, switches, target in requests(seed):
        respelt = [
            draw.choice([item.upper(), f" {item} ", item[0] + item[1:].replace("-", "_")])
            for item in draw.sample(items * 2, 2 * len(items))
        ]
        worded = {name: draw.choice(["true", "ON", " yes"]) for name in switches}
        first = outcome(items, switches, target)
        second = outcome(respelt, worded, target)
        assert (first and first.active) == (second and second.active)


@SEEDS
def test_adding_auto_never_refuses_a_request_or_drops_a_route(seed):
    for _, items, switches, target in requests(seed):
        if before := outcome(items, switches, target):
            assert set(before.active) <= set(outcome([*items, "auto"], switches, target).active)
