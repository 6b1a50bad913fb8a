import contextlib
import io
import json
import os
from unittest import mock

import pytest

from kernel_routes.cli import main

_SYNONYMS = {"block_sparse_moe": "mlp", "router": "gate"}
_SYNONYMS |= dict.fromkeys(("attn", "self_attn", "routed_experts", "base_layer"), "")


def explained(model, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["explain", str(model), "--json", *map(str, flags)]) == 0
    return json.loads(printed.getvalue())["model"]


def _names(layers):
    """Without what differs between the engines."""
    parts = (name.removesuffix(".act").split(".") for name in layers)
    names = (".".join(filter(None, map(_SYNONYMS.get, name, name))) for name in parts)
    return sorted("lm_head" if name == "model.embed_tokens" else name for name in names)


def assert_foreseen(report, model, ranks=1):
    """`explain` gives this report's layers, and its bytes within 2%."""
    flags = "--tp", ranks, "--engine", report["engine"]
    with mock.patch.dict(os.environ, KERNEL_ROUTES=",".join(report["routes"])):
        foreseen = explained(model, *flags, *(["--gpu=cpu"] if report["arch"] == "cpu" else []))
    for name in report["routes"].keys() - {"gather"}:  # It serves groups, and no layer.
        ours, real = (
            _names(foreseen["routes"][name]["served"]),
            _names(report["routes"][name]["calls"]),
        )
        assert ours == real, set(ours) ^ set(real)
    for key in ("weight_bytes", "routed_bytes", "served_share"):
        ours, real = foreseen[key], report["model"][key]
        assert ours == pytest.approx(real, rel=0.02), (key, ours, real)
