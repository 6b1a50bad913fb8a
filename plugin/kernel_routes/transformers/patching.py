"""Gives a Transformers model the on-policy server's computation."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from kernel_routes import text
from kernel_routes.errors import RouteError
from kernel_routes.routes.on_policy import families, rotary
from kernel_routes.selection import ENGINES
from kernel_routes.transformers import forwards

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[..., Any]
_ENGINE, _FORWARD = "_kernel_routes_engine", "_kernel_routes_forward"
# By the ends of Transformers' class names. None keeps the class's own forward.
_FORWARDS: dict[str, Forward | None] = {
    "RMSNorm": forwards.norm,
    "MLP": forwards.mlp,
    "TopKRouter": forwards.router,
    "Experts": forwards.experts,
    "Attention": forwards.self_attention,
    **dict.fromkeys(("ForCausalLM", "Model", "DecoderLayer", "SparseMoeBlock", "RotaryEmbedding")),
}
_TORCHS: dict[type, Forward | None] = {
    nn.Linear: forwards.linear,
    nn.Embedding: forwards.embedding,
    nn.Module: None,  # A container.
}


def _forward_for(name: str, module: nn.Module, family: str) -> Forward | None:
    """By the class that defines its forward, under the subclass that FSDP gives each module."""
    kinds = (kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    kind = next(kind for kind in kinds if "forward" in vars(kind))
    if name.endswith(".act_fn"):  # No longer called.
        return None
    if "forward" in vars(module):
        raise RouteError(f"{name or 'The model'} cannot match a server: its forward was replaced.")
    if kind in _TORCHS:
        return forwards.head if name == "lm_head" else _TORCHS[kind]
    if kind.__module__.startswith(f"transformers.models.{family}."):
        for ending, forward in _FORWARDS.items():
            if kind.__name__.endswith(ending):
                return forward
    raise RouteError(f"{name or 'The model'} cannot match a server: it is a {kind.__qualname__}.")


def _engine_of(model: nn.Module) -> str | None:
    """For a patched model, or a wrapper such as DistributedDataParallel around one."""
    return next((vars(m)[_ENGINE] for m in model.modules() if _ENGINE in vars(m)), None)


def require_patched(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or _engine_of(model) is None:
        raise RouteError("This model would not match a server. Call patch(model) first.")


def _require_intact(decoder: nn.Module, _: Any) -> None:
    """Before each pass: a forward that was swapped since would give other bits, with no sign."""
    for name, module in decoder.named_modules(prefix="model"):
        ours = vars(module).get(_FORWARD)
        if ours and inspect.unwrap(module.forward) is not ours:
            raise RouteError(f"{name} cannot match a server: its forward was replaced after patch.")


def patch(model: Model, engine: str = "vllm") -> Model:
    """Has a causal language model compute what that engine does under KERNEL_ROUTES=on-policy.

    In place. Parameters and their names stay as they are, and Transformers' hub kernels are turned
    off. What cannot be matched raises RouteError, before any forward is patched.
    """
    if engine not in ENGINES:
        raise ValueError(f"Unknown engine {engine!r}. {text.suggestion(str(engine), ENGINES)}")
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model must be a Transformers model, not a {type(model).__name__}.")
    if (earlier := _engine_of(model)) is not None:
        if earlier != engine:
            raise RouteError(f"This model is already patched for {earlier}.")
        return model
    config: Any = model.config
    if reason := families.obstacle(config):
        raise RouteError(f"This model cannot match a server: {reason}.")
    if not hasattr(model, "lm_head"):
        raise RouteError(f"A {type(model).__name__} has no lm_head. Use AutoModelForCausalLM.")
    if getattr(model, "use_kernels", False):  # train() and eval() would put those kernels back.
        model.use_kernels = False  # type: ignore[assignment]
    found = {m: _forward_for(name, m, config.model_type) for name, m in model.named_modules()}
    angles = rotary.Rotary.of(config)
    for module, forward in found.items():
        if forward is not None:
            settings = (engine, angles) if forward is forwards.self_attention else ()
            module.forward = vars(module)[_FORWARD] = partial(forward, *settings, module)
    decoder = model.get_submodule("model")
    decoder.register_forward_pre_hook(_require_intact)
    decoder.register_forward_pre_hook(partial(forwards.before_decoder, engine), with_kwargs=True)
    vars(model)[_ENGINE] = engine
    return model
