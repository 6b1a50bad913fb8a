"""Which attention blocks are left as they are. tests/engines/test_fused_rope.py runs the others."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch import nn

from kernel_routes.layers.fusion import rope


def module_of(name, file="layers", **attributes):
    module = type(name, (nn.Module,), {"__module__": file})()
    for key, value in attributes.items():
        setattr(module, key, value)
    return module


def norm(name="RMSNorm", size=64, dtype=torch.bfloat16, eps=1e-6):
    weight = nn.Parameter(torch.ones(size, dtype=dtype))
    return module_of(name, weight=weight, variance_epsilon=eps, variance_size_override=None)


def rotary(name="RotaryEmbedding", size=64):
    table = nn.Buffer(torch.ones(8, size))
    return module_of(name, cos_sin_cache=table, is_neox_style=True)


def with_a_hook(module):
    module.register_forward_hook(lambda *_: None)
    return module


def fused_forward(block):
    return "fused"


def fuse(file="engine.qwen3", **changes):
    parts = {name: nn.Identity() for name in ("qkv_proj", "attn", "o_proj")}
    parts |= {"q_norm": norm(), "k_norm": norm(), "rotary_emb": rotary()}
    block = module_of("Qwen3Attention", file, **parts | changes)
    paged = SimpleNamespace(shape=SimpleNamespace(head_size=64), rope=None)
    engine = rope.Engine(("engine.",), lambda block: (rope.engine_angles(block), fused_forward))
    return block, paged, rope.fuse(block, {"layer": (block.attn, paged)}, engine)


def test_a_fused_block_follows_a_table_that_the_engine_replaces():
    block, paged, fusions = fuse()
    assert (block(), fusions.declined) == ("fused", {})
    block.rotary_emb.cos_sin_cache = longer = torch.ones(16, 64)
    assert paged.rope.rotary().table is longer


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"file": "engine.qwen3_vl"}, "not among the blocks"),
        ({"file": "remote_code.modeling_qwen3"}, "not among the blocks"),
        ({"v_norm": norm()}, "its block has v_norm"),
        ({"rotary_emb": rotary("MRotaryEmbedding")}, "its RoPE is a MRotaryEmbedding"),
        ({"rotary_emb": rotary(size=40)}, "a multiple of 16"),
        ({"q_norm": with_a_hook(norm())}, "a forward hook"),
        ({"q_norm": norm("GemmaRMSNorm")}, "not ordinary RMSNorms"),
        ({"k_norm": norm(eps=1e-5)}, "norms differ"),
        ({"k_norm": norm(size=128)}, "must be [64]"),
        ({"k_norm": norm(dtype=torch.float32)}, "must be bfloat16"),
    ],
)
def test_any_other_block_is_untouched_and_has_its_reason(changes, reason):
    block, paged, fusions = fuse(**changes)
    assert reason in fusions.declined["layer"]
    assert (paged.rope, fusions.fused) == (None, {})
    assert "forward" not in vars(block)
