"""The fields of a family's spec."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

Engines = tuple[str, ...]  # Those in which a statement holds: "vllm", "sglang" or both.
Switch = bool | str  # Always, never, or as the config's setting of this name says.


class Windows(enum.Enum):
    """Which layers a config's `sliding_window` applies to."""

    REFUSED = enum.auto()
    EVERY_LAYER = enum.auto()
    BY_LAYER_TYPE = enum.auto()  # Its `layer_types` say, and each type has its own RoPE.


class ExpertBlock(enum.Enum):
    """A layer of experts, by the family that first built and configured it so."""

    QWEN3 = enum.auto()  # A softmax router.
    QWEN3_NEXT = enum.auto()  # With a shared expert behind a sigmoid gate.
    QWEN3_5 = enum.auto()  # The same in every layer, and always renormalized.
    GLM4 = enum.auto()  # A grouped, biased sigmoid router, and a shared expert with no gate.


class DeltaNet(enum.Enum):
    """The input projections of the gated delta nets that `layer_types` calls linear_attention."""

    SEPARATE = enum.auto()
    INTERLEAVED = enum.auto()  # Fused, and ordered by key head.


@dataclass(frozen=True)
class Decoder:
    """A model that `on-policy` matches, by how it differs from the plainest Llama.

    That has RMSNorm ahead of attention and of the MLP, RoPE over the whole head, causal attention
    with no window, and a gated SiLU MLP. structure.py lists its modules.
    """

    class_prefix: str  # Of Transformers' classes: "Llama" for LlamaForCausalLM and LlamaMLP.
    decoder_class: str = "Model"  # What follows the prefix in the class of the `model` module.
    rotary_class: str = "RotaryEmbedding"
    qkv_bias: Switch = False
    o_proj_bias: Switch = False
    mlp_bias: Switch = False
    has_qk_norms: Switch = False  # An RMSNorm over each head, ahead of RoPE.
    rotary_share: float | None = None  # If RoPE may turn part of a head: the part by default.
    gates_attention: bool = False  # Each head of q_proj is followed by its output's sigmoid gate.
    delta_net: DeltaNet | None = None
    experts: ExpertBlock | None = None
    has_output_norms: bool = False  # Also after attention and the MLP, named as in Gemma.
    zero_centered_norms: bool = False  # They multiply by 1 + weight, and call their epsilon `eps`.
    scales_embedding: bool = False  # By the root of the hidden size, rounded to the model's type.
    score_scale_setting: str | None = None  # Scores are divided by its root, not the head size's.
    activation_setting: str = "hidden_act"
    activation: str = "silu"  # Or "gelu_pytorch_tanh". That setting must name it.
    windows: Windows = Windows.REFUSED
    sliding_window_switch: str | None = None  # The setting that can turn a refused window off.
    drops_window: Engines = ()  # They build attention without it, so the route puts it back.

    # Settings that only an engine reads -> the value at which it agrees with Transformers.
    engine_only_settings: Mapping[str, object] = field(default_factory=dict)
    # By engine: whether its head is the embedding, whatever the config's `tie_word_embeddings`.
    fixed_ties: Mapping[str, bool] = field(default_factory=dict)
    # A server finds the next two in the model that it has built. They let `explain` foresee that.
    ignored_bias_settings: Mapping[str, str] = field(default_factory=dict)  # By engine.
    experts_in_every_layer: Engines = ()  # Even where the config asks for a dense MLP.


@dataclass(frozen=True)
class WeightReads:
    """Where an engine multiplies a linear layer's `.weight` itself, past the layer's method."""

    # Names of layers that decode never calls. No linear route serves them.
    always: tuple[str, ...] = ()
    # Names of layers that only some batches call. They keep their unpacked weight.
    sometimes: tuple[str, ...] = ()
    # A block's flag, and the name of its layer that a fused kernel reads while that is set.
    if_block_flag: tuple[tuple[str, str], ...] = ()
    # Flags that say the same of the layer that has them.
    if_layer_flag: tuple[str, ...] = ()
    # Subclasses whose `forward` does so in every batch.
    by_classes: tuple[str, ...] = ()
    # Any other subclass with its own `forward` is assumed to do so sometimes. These, by the endings
    # of their names, are known to reach the weight's values only through the base class.
    never_by_classes: tuple[str, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence["WeightReads"]) -> "WeightReads":
        values = {}
        for each in fields(cls):
            values[each.name] = tuple(item for part in parts for item in getattr(part, each.name))
        return cls(**values)


@dataclass(frozen=True)
class Family:
    name: str  # As messages show it.
    # The language model's `model_type`. The next group of fields holds in any model.
    model_types: tuple[str, ...] = ()
    wrapper_types: tuple[str, ...] = ()  # Of vision-language models whose text `on-policy` serves.

    # The engines' MLP classes that hand `gate_up_proj`'s result to the activation and nothing else.
    fusable_mlps: tuple[str, ...] = ()
    # Attention blocks, as "file.Class", that run `qkv_proj`, any RMSNorm of each head of q and k,
    # RoPE, attention and `o_proj`, and nothing else: in both engines, and in Transformers, where
    # RoPE must turn the halves of the whole head.
    fusable_attention: tuple[str, ...] = ()
    weight_reads: WeightReads = WeightReads()
    # The engines' MoE blocks whose shared expert and gates come inside the deterministic contract.
    shared_expert_blocks: tuple[str, ...] = ()
    # Both engines' dense MLP, as "file:Class". The deterministic routes may keep it unsharded.
    replicable_mlp: str | None = None

    on_policy: Decoder | None = None  # With None, the server and the trainer refuse the family.

    # For `explain` and `compile`: where the engines' layers differ from Transformers'.
    fp32_router: bool = False
    bare_router: Engines = ()  # The router's weight is in no linear layer.
    bare_activation: Engines = ()  # The MLP runs Transformers' own activation.
    own_qk_norms: bool = False  # The norms span all ranks' heads, in a class of their own.
    qk_norms_in_rope: Engines = ()  # One kernel does both. In vLLM, only on a GPU.
    unsharded_tied_head: Engines = ()  # The head is a plain nn.Embedding.
    expert_activation: str | None = None  # Where the config names another.
    weights_expert_input: bool = False  # The router's weights scale the input, not the output.
    expert_format: str | None = None  # In an FP8 checkpoint whose config has no expert_dtype.
    has_own_routes: bool = False  # Model-specific routes, which have no plan.
