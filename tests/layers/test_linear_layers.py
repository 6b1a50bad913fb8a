from types import SimpleNamespace

import pytest

nn = pytest.importorskip("torch.nn")

from kernel_routes.layers.linear.finding import LayerClasses, find_layers


class Plain:
    def apply(self): ...


class Quantized:
    def apply(self): ...


class Head(nn.Embedding): ...


CLASSES = LayerClasses(nn.Linear, nn.Embedding, Head, (Plain,))


def module(kind=nn.Linear, **attributes):
    made = kind() if kind is nn.Module else kind(8, 8)
    for name, value in {"quant_method": Plain(), **attributes}.items():
        setattr(made, name, value)
    return made


def layers(ties=False, fp32_logits=False, draft=False, **children):
    model = module(nn.Module, **children)
    loaded = SimpleNamespace(
        model=model, ties_embeddings=ties, owners={}, is_last_stage=True, has_draft_model=draft
    )
    return list(find_layers(loaded, CLASSES, fp32_logits=fp32_logits))


def unsupported_reasons(**options):
    return {layer.name: layer.unsupported_reason for layer in layers(**options)}


@pytest.mark.parametrize(
    ("children", "reason"),
    [
        ({"proj": module(quant_method=Quantized())}, "a method of its own, Quantized"),
        ({"kv_b_proj": module()}, "without calling the layer"),
        ({"proj": module(_use_min_latency_gemm=True)}, "without calling the layer"),
        ({"linear_gate": module(), "use_hpc_gated_mla": True}, "without calling the layer"),
        ({"proj": module(type("Step5FusedQKVIndexerLinear", (nn.Linear,), {}))}, "without calling"),
        ({"gate_up_proj": module(), "dual_gemm": SimpleNamespace(mode=0)}, "without calling"),
    ],
)
def test_a_layer_that_decode_would_not_reach_is_declined(children, reason):
    (unsupported_reason,) = unsupported_reasons(**children).values()
    assert reason in unsupported_reason


def test_a_convolution_is_no_linear_layer():
    assert unsupported_reasons(conv1d=module(), q_conv1d=module(), proj=module()) == {"proj": None}


def test_encoders_and_fp32_heads_are_marked():
    visual = module(nn.Module, proj=module())
    found = layers(fp32_logits=True, visual=visual, proj=module(), lm_head=module(Head))
    marks = [(layer.is_in_encoder, layer.gives_fp32) for layer in found]
    assert marks == [(True, False), (False, False), (False, True)]


def test_an_embedding_is_served_only_where_it_is_the_head():
    table = {"embed_tokens": module(nn.Embedding)}
    assert unsupported_reasons(**table) == {}
    assert unsupported_reasons(ties=True, **table) == {"embed_tokens": None}
    assert unsupported_reasons(ties=True, lm_head=module(Head), **table) == {"lm_head": None}


def test_a_weight_that_other_code_reads_is_marked():
    class Router(nn.Linear):
        def forward(self, x): ...

    def readers(**options):
        return [layer.other_reader or "" for layer in layers(**options)]

    table, head, proj = module(nn.Embedding), module(Head), module()
    wrapper = module(nn.Module, base_layer=proj, weight=proj.weight)
    assert readers(embed_tokens=table, lm_head=head, lora=wrapper) == ["", ""]
    assert "draft" in readers(lm_head=head, draft=True)[0]
    assert "Router has a forward" in readers(gate=module(Router))[0]
    assert "reads it too" in readers(v_experts=module(nn.Module, first=proj))[0]
    assert "tied" in readers(proj=proj, other=module(weight=proj.weight))[0]


def test_an_embedding_that_shares_the_heads_weight_is_looked_up_if_it_is_ordinary():
    class Scaled(nn.Embedding):
        def forward(self, ids): ...

    table, head = module(nn.Embedding), module(Head)
    head.weight = table.weight
    (found,) = layers(embed_tokens=table, lm_head=head)
    assert (found.other_reader, found.tables) == (None, (table, head))
    (found,) = layers(embed_tokens=module(Scaled, weight=head.weight), lm_head=head)
    assert "Scaled has a forward" in found.other_reader
    Scaled.__name__ = "GemmaTextScaledWordEmbedding"
    (found,) = layers(embed_tokens=module(Scaled, weight=head.weight), lm_head=head)
    assert found.other_reader is None
