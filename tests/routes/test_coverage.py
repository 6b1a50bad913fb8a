"""The share of bytes served, on modules that are named as the engines name theirs."""

import contextlib
import logging

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.engines import coverage, inventory
from kernel_routes.engines.loaded_model import LoadedModel


def test_a_quantized_models_bytes_are_named_and_an_encoder_is_not_read():
    model = torch.nn.ModuleDict(
        {name: torch.nn.Linear(8, 8, bias=False) for name in ("proj", "lm_head", "visual")}
        | {"embed_tokens": torch.nn.Embedding(8, 8)}
    ).bfloat16()
    model.proj.weight = torch.nn.Parameter(torch.empty(48, 8, dtype=torch.float8_e4m3fn), False)
    loaded = LoadedModel(model, False, False, 0, 0, contextlib.nullcontext, logging.getLogger())
    found = coverage.measure(inventory.take(loaded), {"lm_head"}, -30)
    assert found == coverage.Coverage(768, 738, 0.25, {"1 x proj (float8_e4m3fn)": 0.75})
