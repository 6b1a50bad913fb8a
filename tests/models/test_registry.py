"""The families' specs, and how they are found."""

import subprocess
import sys
from collections import Counter

import pytest

from kernel_routes import models
from kernel_routes.models.common import matching, structure
from kernel_routes.selection import ENGINES

MATCHED = [kind for family in models.families() if family.on_policy for kind in family.model_types]

_NEW_FAMILY = """
from kernel_routes.models.common.spec import Decoder, Family, WeightReads

reads = WeightReads(always=("new_proj",))
FAMILY = Family(
    "New", ("new",), fusable_mlps=("NewMLP",), weight_reads=reads, on_policy=Decoder("New")
)
"""
_FIND_IT = """
import sys
from kernel_routes import models
from kernel_routes.models.common import matching, structure

models.__path__.append(sys.argv[1])
assert models.find("new").on_policy.class_prefix == "New"
assert {"NewMLP", "LlamaMLP"} <= models.fusable_mlps()
assert {"new_proj", "kv_b_proj"} <= set(models.weight_reads().always)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def test_a_new_file_is_found_with_no_list_and_no_torch(tmp_path):
    (tmp_path / "new.py").write_text(_NEW_FAMILY)
    subprocess.run([sys.executable, "-c", _FIND_IT, tmp_path], check=True)


def test_no_model_type_has_two_specs():
    counts = Counter(kind for family in models.families() for kind in family.model_types)
    assert [kind for kind, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("family", models.families(), ids=lambda family: family.name)
def test_a_spec_names_only_known_engines(family):
    named = {*family.bare_router, *family.bare_activation}
    named |= {*family.qk_norms_in_rope, *family.unsharded_tied_head}
    if family.on_policy:
        assert family.model_types
        named |= {*family.on_policy.ignored_bias_settings, *family.on_policy.experts_in_every_layer}
        named.update(family.on_policy.drops_window)
    assert named <= set(ENGINES)


@pytest.mark.parametrize("model_type", MATCHED)
def test_a_matched_familys_spec_gives_the_model_that_transformers_builds(model_type):
    pytest.importorskip("transformers")
    from support.trainers import tiny_model

    model = tiny_model(model_type)
    expected = dict(structure.of(model.config).named_modules())
    built = dict(model.named_modules())
    assert expected.keys() == built.keys()
    for path, module in built.items():
        assert f"{type(module).__module__}.{type(module).__name__}" in expected[path].classes
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert structure.state_dict_shapes(model.config) == shapes


@pytest.mark.parametrize("rope_type", matching.ROPE_TYPES)
def test_every_matched_rope_type_has_angles(rope_type):
    pytest.importorskip("torch")
    from kernel_routes.layers.attention.rotary import Rotary

    settings = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 2.0}
    settings |= {"low_freq_factor": 1, "high_freq_factor": 4}
    settings |= {"original_max_position_embeddings": 64}
    assert len(Rotary.of(settings, 16).frequencies) == 8
