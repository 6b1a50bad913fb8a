import re
from pathlib import Path

import pytest

from kernel_routes import envs
from kernel_routes.envs import MemoryBound
from kernel_routes.errors import ConfigError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, ()) for text in ("", " ", "0", "off", "False", "NO", "none")],
        *[(text, ("auto",)) for text in ("1", "true", "ON", " Yes ", "AUTO")],
        ("Packed_Linear", ("packed-linear",)),
        (" auto , -packed_linear, ", ("auto", "-packed-linear")),
    ],
)
def test_route_spellings(text, expected):
    assert envs.ROUTES.get({"KERNEL_ROUTES": text}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        ("Auto", None),
        ("0", MemoryBound(nbytes=0)),
        ("1048576", MemoryBound(nbytes=2**20)),
        ("8GiB", MemoryBound(nbytes=8 * 2**30)),
        ("1.5 gb", MemoryBound(nbytes=1_500_000_000)),
        ("500M", MemoryBound(nbytes=500_000_000)),
        ("25%", MemoryBound(share=0.25)),
    ],
)
def test_memory_spellings(text, expected):
    assert envs.MAX_EXTRA_MEMORY.get({envs.MAX_EXTRA_MEMORY.name: text}) == expected


@pytest.mark.parametrize("text", ["lots", "-1GiB", "0.5", "101%", "8 GiBs", "1,5GB", "nan"])
def test_a_bad_value_names_its_variable(text):
    with pytest.raises(ConfigError, match=r"KERNEL_ROUTES_MAX_EXTRA_MEMORY.*such as 8GiB"):
        envs.validate({"KERNEL_ROUTES_MAX_EXTRA_MEMORY": text})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("KERNEL_ROUTES_MAX_MEMORY", "KERNEL_ROUTES_MAX_EXTRA_MEMORY"),
        ("KERNEL_ROUTE", "KERNEL_ROUTES"),
        ("kernel_routes", "KERNEL_ROUTES"),
    ],
)
def test_an_unknown_variable_suggests_the_nearest(name, meant):
    with pytest.raises(ConfigError, match=rf"Did you mean {meant}\?"):
        envs.validate({name: "1"})


def test_the_documented_variables_are_the_registered_ones():
    page = (ROOT / "docs" / "variables.md").read_text()
    documented = re.findall(r"^\| `([A-Z]\w*)` \| `([^`]*)` \|", page, flags=re.M)
    assert documented == [(variable.name, variable.default) for variable in envs.REGISTRY]


@pytest.mark.parametrize(
    ("engine", "text", "allowed"),
    [
        ("vllm", "other,kernel_routes", True),
        ("vllm", "other, kernel_routes", False),
        ("vllm", "", False),
        ("sglang", "other, kernel_routes", True),
        ("sglang", "", True),
    ],
)
def test_allow_lists_are_read_as_each_engine_reads_them(engine, text, allowed):
    assert envs.allows_plugin(engine, {envs.PLUGIN_ALLOW_LISTS[engine]: text}) == allowed


def test_a_path_keeps_its_hash_and_loses_its_quotes():
    for text in ("/data/run #2", '"/data/run #2"'):
        assert envs.CACHE_DIR.get({envs.CACHE_DIR.name: text}) == Path("/data/run #2")
