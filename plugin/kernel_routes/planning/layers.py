"""One rank's layers, fused and sharded as an engine does it, for the families that are known."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernel_routes.errors import CheckpointError, ConfigError
from kernel_routes.planning.config import Config
from kernel_routes.tiles import ceil_div

_DENSE = ("llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text", "phi3", "granite", "olmo2")
_TIED_BY_DEFAULT = ("gemma2", "gemma3_text", "smollm3")
_SPARSE = ("mixtral", "granitemoe", "gpt_oss", "qwen3_moe", "glm4_moe")
_LATENT = ("deepseek_v2", "deepseek_v3")
_HYBRID = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
FAMILIES = (*_DENSE, *_TIED_BY_DEFAULT, *_SPARSE, *_LATENT, *_HYBRID)
_GEMMA = ("gemma2", "gemma3_text")
_WITH_HEAD_NORMS = ("qwen3", "qwen3_vl_text", "qwen3_moe", "gemma3_text", *_HYBRID)
_VOCABULARY_STEP = 64
_MOST_BLOCKS = 1024
_V3_LATENT = (2112, 7168)  # vLLM has a kernel of its own for this shape.


class Kind(enum.Enum):
    LINEAR = enum.auto()
    ROUTER = enum.auto()
    HEAD = enum.auto()
    TABLE = enum.auto()  # An embedding that is not the head.
    EXPERTS = enum.auto()
    NORM = enum.auto()
    ACTIVATION = enum.auto()  # Of an MLP. It has no weight.
    OTHER = enum.auto()  # The model multiplies it in a way that no route sees.


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    shapes: tuple[tuple[int, ...], ...]  # Experts have two: gate and up, then down.
    shards: int = 1  # The ranks that share its K.
    top_k: int = 0
    activation: str = ""  # Of experts or an MLP, by Transformers' name.
    is_tied: bool = False
    bits: int = 16

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.bits // 8

    @property
    def read_share(self) -> float:
        """Of its bytes, for one token at batch 1."""
        if self.kind is Kind.EXPERTS:
            return self.top_k / self.shapes[0][0]
        return float(self.kind is not Kind.TABLE)


class Builder:
    def __init__(self, config: Config, ranks: int, engine: str) -> None:
        if config.model_type not in FAMILIES:
            raise CheckpointError(
                f"The layers of a {config.model_type!r} model are not known, so only a server's "
                f"report can tell. These are: {', '.join(sorted(FAMILIES))}."
            )
        self._config, self._ranks, self._is_sglang = config, ranks, engine == "sglang"
        self._hidden = config.count("hidden_size")
        self.kv_bytes = 0  # For one token, in 16 bits. `layers` adds it up.

    def _share(self, *names: str) -> int:
        if (count := self._config.count(*names)) % self._ranks:
            raise ConfigError(f"--tp {self._ranks} does not divide the {names[0]} of {count}.")
        return count // self._ranks

    def _in(self, name: str, rows: int, columns: int | None = None) -> Layer:
        return Layer(name, Kind.LINEAR, ((rows, columns or self._hidden),))

    def _out(self, name: str, columns: int) -> Layer:
        return Layer(name, Kind.LINEAR, ((self._hidden, columns),), self._ranks)

    def _norm(self, name: str, width: int | None = None) -> Layer:
        return Layer(name, Kind.NORM, ((width or self._hidden,),))

    def _stream_norms(self) -> Iterator[Layer]:
        places = ["input", "post_attention"]
        if self._config.model_type in _GEMMA:
            places += "pre_feedforward", "post_feedforward"
        elif self._config.model_type == "olmo2":
            places[0] = "post_feedforward"
        return (self._norm(f"{place}_layernorm") for place in places)

    def _attention(self) -> Iterator[Layer]:
        config, heads = self._config, self._share("num_attention_heads")
        all_heads = heads * self._ranks
        width = config.count("head_dim", default=self._hidden // all_heads)
        all_shared = config.count("num_key_value_heads", default=all_heads)
        shared = max(1, all_shared // self._ranks)
        queries = heads * (2 if config.model_type in _HYBRID else 1)  # Each has a gate there.
        self.kv_bytes += 4 * shared * width
        yield self._in("self_attn.qkv_proj", (queries + 2 * shared) * width)
        yield self._out("self_attn.o_proj", heads * width)
        if config.model_type in _WITH_HEAD_NORMS or config.values.get("use_qk_norm"):
            yield from (self._norm(f"self_attn.{x}_norm", width) for x in "qk")
        elif config.model_type == "olmo2":  # Over all heads at once.
            yield self._norm("self_attn.q_norm", all_heads * width)
            yield self._norm("self_attn.k_norm", all_shared * width)

    def _latent_attention(self) -> Iterator[Layer]:
        count, heads = self._config.count, self._share("num_attention_heads")
        plain, rotary, value = (count(f"{x}_head_dim") for x in ("qk_nope", "qk_rope", "v"))
        latent, query = count("kv_lora_rank"), self._config.optional("q_lora_rank")
        self.kv_bytes += 2 * (latent + rotary)
        if query:
            name = "fused_qkv_a_proj_with_mqa" if self._is_sglang else "fused_qkv_a_proj"
            fused = self._in(f"self_attn.{name}", query + latent + rotary)
            yield replace(fused, kind=Kind.OTHER) if _V3_LATENT in fused.shapes else fused
            yield self._norm("self_attn.q_a_layernorm", query)
            yield self._in("self_attn.q_b_proj", heads * (plain + rotary), query)
        else:
            yield self._in("self_attn.q_proj", heads * (plain + rotary))
            yield self._in("self_attn.kv_a_proj_with_mqa", latent + rotary)
        yield self._norm("self_attn.kv_a_layernorm", latent)
        yield self._in("self_attn.kv_b_proj", heads * (plain + value), latent)
        yield self._out("self_attn.o_proj", heads * value)

    def _linear_attention(self) -> Iterator[Layer]:
        heads = self._share("linear_num_value_heads")
        keys = self._share("linear_num_key_heads") * self._config.count("linear_key_head_dim")
        values = heads * self._config.count("linear_value_head_dim")
        yield self._in("linear_attn.in_proj_qkvz", 2 * (keys + values))
        yield self._in("linear_attn.in_proj_ba", 2 * heads)
        yield self._out("linear_attn.out_proj", values)

    def _mixer(self, index: int) -> Iterator[Layer]:
        config = self._config
        if config.model_type in _LATENT:
            return self._latent_attention()
        if kinds := config.listed("layer_types")[index:]:
            is_linear = kinds[0] == "linear_attention"
        else:
            interval = config.count("full_attention_interval", default=4)
            is_linear = config.model_type in _HYBRID and (index + 1) % interval != 0
        return self._linear_attention() if is_linear else self._attention()

    def _mlp(self, prefix: str, inner: int) -> Iterator[Layer]:
        yield self._in(f"{prefix}.gate_up_proj", 2 * inner)
        is_gemma = self._config.model_type in _GEMMA
        named = "gelu_pytorch_tanh" if is_gemma else self._config.values.get("hidden_act", "silu")
        if self._is_sglang or self._config.model_type != "phi3":  # vLLM runs Transformers' own.
            yield Layer(f"{prefix}.act_fn", Kind.ACTIVATION, (), activation=str(named))
        yield self._out(f"{prefix}.down_proj", inner)

    def _router(self, experts: int) -> Layer:
        router = Layer("mlp.gate", Kind.ROUTER, ((experts, self._hidden),))
        if self._config.model_type == "glm4_moe":
            return replace(router, kind=Kind.OTHER, bits=32)
        is_bare = self._is_sglang and self._config.model_type in _LATENT
        return replace(router, kind=Kind.OTHER) if is_bare else router

    def _feed_forward(self, index: int) -> Iterator[Layer]:
        config, hidden = self._config, self._hidden
        names = "n_routed_experts", "num_experts", "num_local_experts"
        is_sparse = config.model_type in (*_SPARSE, *_LATENT)
        experts = config.count(*names) if is_sparse else config.optional(*names)
        if (
            not experts
            or index < config.optional("first_k_dense_replace")
            or index in config.listed("mlp_only_layers")
            or (index + 1) % config.count("decoder_sparse_step", default=1)
        ):
            yield from self._mlp("mlp", self._share("intermediate_size"))
            return
        inner = self._share("moe_intermediate_size", "intermediate_size")
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        top_k = min(experts, config.count("num_experts_per_tok"))
        yield self._router(experts)
        activation = str(config.values.get("hidden_act", "silu"))
        if config.model_type == "gpt_oss":  # Its config says silu too.
            activation = "swigluoai"
        yield Layer("mlp.experts", Kind.EXPERTS, shapes, self._ranks, top_k, activation)
        if shared := config.optional("n_shared_experts"):
            yield from self._mlp("mlp.shared_experts", shared * inner)
        elif config.optional("shared_expert_intermediate_size"):
            yield from self._mlp(
                "mlp.shared_expert", self._share("shared_expert_intermediate_size")
            )

    def layers(self) -> Iterator[Layer]:
        """Biases and the smallest vectors are left out."""
        config, quantization = self._config, self._config.quantization
        padded = _VOCABULARY_STEP * ceil_div(config.count("vocab_size"), _VOCABULARY_STEP)
        table = ((ceil_div(padded, self._ranks), self._hidden),)
        is_tied = config.values.get("tie_word_embeddings", config.model_type in _TIED_BY_DEFAULT)
        if (blocks := config.count("num_hidden_layers")) > _MOST_BLOCKS:
            raise CheckpointError(f"{config.source} has over {_MOST_BLOCKS} layers.")
        if not is_tied:
            yield Layer("model.embed_tokens", Kind.TABLE, table)
        for index in range(blocks):
            for layer in (*self._stream_norms(), *self._mixer(index), *self._feed_forward(index)):
                name, bits = f"model.layers.{index}.{layer.name}", layer.bits
                is_exempt = layer.name == "mlp.gate" or layer.kind is Kind.NORM
                if quantization and not is_exempt and quantization.covers(name):
                    bits = quantization.bits
                yield replace(layer, name=name, bits=bits)
        yield self._norm("model.norm")
        head = Layer("lm_head", Kind.HEAD, table, is_tied=bool(is_tied))
        if (
            self._is_sglang and config.model_type == "gemma3_text" and is_tied
        ):  # A whole nn.Embedding.
            head = replace(head, shapes=((config.count("vocab_size"), self._hidden),))
        yield head
