"""Gives a Transformers model the on-policy server's computation."""

import inspect
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo

from kernel_routes import text
from kernel_routes.errors import RouteError
from kernel_routes.models.common import matching
from kernel_routes.selection import ENGINES
from kernel_routes.transformers import allowed, checks, forwards, towers

Model = TypeVar("Model", bound=nn.Module)
_ENGINE = "_kernel_routes_engine"
_FP32_HEAD = "_kernel_routes_fp32_head"


def engine_of(model: nn.Module) -> str:
    return str(vars(model)[_ENGINE])


def has_fp32_head(model: nn.Module) -> bool:
    """As `patch` was told, or else as its engine reads the config."""
    if (chosen := vars(model).get(_FP32_HEAD)) is not None:
        return bool(chosen)
    if engine_of(model) == "vllm":
        return getattr(model.config, "head_dtype", None) in ("float32", "float", torch.float32)
    switches = "enable_lm_head_fp32", "enable_lm_head_output_fp32"
    config = matching.text_config(model.config)
    return any(getattr(config, switch, False) for switch in switches)


def _install_forwards(model: nn.Module) -> None:
    for module, forward in checks.missing_forwards(model).items():
        module.forward = vars(module)[checks.FORWARD] = forward


@_disable_dynamo  # Or the compiler would take the error for a reason to trace less.
def _refuse_compilation() -> None:
    raise checks.refusal("", "it is compiled, and torch.compile rounds in other places")


def _require_eager() -> None:
    if torch.compiler.is_compiling():
        _refuse_compilation()


def _before_decoder(
    model: nn.Module, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Checks the whole model here, since trainers also call `model.forward` or the decoder."""
    _require_eager()
    _install_forwards(model)
    head = checks.unwrapped("lm_head", model.get_submodule("lm_head"))
    vars(head)[forwards.FP32_LOGITS] = has_fp32_head(model)
    return forwards.before_decoder(decoder, args, kwargs)


def _before_tower(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    call = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    towers.refuse_images(call.arguments)


def _decoder_of(model: nn.Module) -> nn.Module:
    path = towers.decoder_path(model)
    return checks.unwrapped(path, model.get_submodule(path))


def _has_decoder_hook(model: nn.Module) -> bool:
    return any(
        isinstance(hook, partial) and hook.func is _before_decoder and hook.args[0] is model
        for hook in _decoder_of(model)._forward_pre_hooks.values()
    )


def _require_decoder_hook(model: nn.Module, _: object = None) -> None:
    _require_eager()
    if not _has_decoder_hook(model):
        raise checks.refusal("model", "it or its hook was replaced after patch. Call patch again")
    if not allowed.runs_hooks(_decoder_of(model)):
        raise checks.refusal("model", "its class's __call__ was replaced")


def require_patched(model: nn.Module) -> nn.Module:
    """The patched model itself, which may be inside DistributedDataParallel or PEFT."""
    if not isinstance(model, nn.Module) or not any(_ENGINE in vars(m) for m in model.modules()):
        raise RouteError("This model would not match a server. Call patch(model) first.")
    inner = checks.unwrapped("", model)
    if _ENGINE not in vars(inner):
        raise checks.refusal("", f"a {type(inner).__name__} is wrapped around the patched model")
    _require_decoder_hook(inner)
    return inner


def patch(model: Model, engine: str = "vllm", *, fp32_head: bool | None = None) -> Model:
    """Has a causal language model compute what that engine does under KERNEL_ROUTES=on-policy.

    In place. Parameters and their names stay as they are, and Transformers' hub kernels are turned
    off. What cannot be matched raises RouteError, before any forward is patched. Every later pass
    checks the model again. A vision-language model then takes only text.

    `fp32_head` says whether the server keeps its logits in FP32. By default, the config does.
    """
    if engine not in ENGINES:
        raise ValueError(f"Unknown engine {engine!r}. {text.suggestion(str(engine), ENGINES)}")
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model must be a Transformers model, not a {type(model).__name__}.")
    _patch(checks.unwrapped("", model), engine, fp32_head)
    return model


def _patch(model: nn.Module, engine: str, fp32_head: bool | None) -> None:
    earlier = vars(model).get(_ENGINE, engine)
    if earlier != engine:
        raise RouteError(f"This model is already patched for {earlier}.")
    checks.check_config(model.config)
    if not hasattr(model, "lm_head"):
        raise RouteError(f"A {type(model).__name__} has no lm_head. Use AutoModelForCausalLM.")
    if getattr(model, "use_kernels", False):  # train() and eval() would put those kernels back.
        model.use_kernels = False  # type: ignore[assignment]
    _install_forwards(model)
    vars(_decoder_of(model)).pop(allowed.SKIPS_HOOKS_IN_VLLM, None)
    if not _has_decoder_hook(model):
        hook = partial(_before_decoder, model)
        _decoder_of(model).register_forward_pre_hook(hook, with_kwargs=True)
    if matching.is_wrapper(model.config):
        around_tower = checks.unwrapped("model", model.get_submodule("model"))
        if _before_tower not in around_tower._forward_pre_hooks.values():
            around_tower.register_forward_pre_hook(_before_tower, with_kwargs=True)
    if _require_decoder_hook not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_require_decoder_hook)
    vars(model)[_ENGINE] = engine
    if fp32_head is not None:
        vars(model)[_FP32_HEAD] = fp32_head
