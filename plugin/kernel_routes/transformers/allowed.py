"""The classes, wrappers, forwards, hooks and tensors that are known to leave the bits alone."""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_LORA_MODEL = "peft.tuners.lora.model.LoraModel"
# A wrapper's class -> the attribute that holds the wrapped module.
_WRAPPERS = {
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    f"{_CHECKPOINTING}.CheckpointWrapper": "_checkpoint_wrapped_module",
    f"{_CHECKPOINTING}.OffloadWrapper": "_checkpoint_wrapped_module",
    _LORA_MODEL: "model",
}
_PEFT_MODELS = ("peft.peft_model.PeftModel", "peft.peft_model.PeftModelForCausalLM")
# FSDP's shards are DTensors until their layer runs. One that stays a DTensor is refused there.
TENSORS = ("torch.nn.parameter.Parameter", "torch.Tensor", "torch.distributed.tensor.DTensor")
# Allowed hooks, by the starts of their full names.
_HOOKS = (
    "kernel_routes.transformers.patching.",
    "kernel_routes.layers.fingerprints.",
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed._composable.checkpoint_activation.",
    "torch.utils.module_tracker.",  # The FLOP counter's.
    "transformers.utils.output_capturing.",
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
)
# Accelerate's mixed precision: autocast around the whole model, and its results as FP32.
_MIXED_PRECISION = ("torch.amp.autocast_mode", "accelerate.utils.operations")
# A vLLM in this process takes over `__call__` of the decoder's class, if it serves the model on
# Transformers' code. Decoders that are built after that get this attribute, and then run no hook.
SKIPS_HOOKS_IN_VLLM = "do_not_compile"


def class_name(instance: object) -> str:
    """The full name, under the subclass that `fully_shard` gives a module."""
    kind = type(instance)
    mixin = kind.__bases__[0]
    if len(kind.__bases__) == 2 and mixin.__module__.startswith("torch.distributed.fsdp"):
        kind = kind.__bases__[1]
    return f"{kind.__module__}.{kind.__qualname__}"


def wrapped_attribute(module: nn.Module) -> str | None:
    """Where an allowed wrapper holds its module. PEFT's other methods change the model's input."""
    kind = class_name(module)
    if kind in _PEFT_MODELS and class_name(module.base_model) == _LORA_MODEL:
        return "base_model"
    return _WRAPPERS.get(kind)


def unknown_hook(hooks: Iterable[Callable[..., Any]]) -> str | None:
    """The full name of the first hook that is not allowed."""
    for hook in hooks:
        function = hook.func if isinstance(hook, functools.partial) else hook
        named: Any = function if hasattr(function, "__qualname__") else type(function)
        name = f"{named.__module__}.{named.__qualname__}"
        if not name.startswith(_HOOKS):
            return name
    return None


def _source_of(function: object) -> str:
    """The module that its code is in. A wrapper's `__module__` is that of what it wraps."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    return type(function).__module__


def runs_hooks(decoder: nn.Module) -> bool:
    call = type(decoder).__call__
    if _source_of(call) == "vllm.compilation.decorators":
        return SKIPS_HOOKS_IN_VLLM not in vars(decoder)
    return call is nn.Module.__call__


@functools.cache
def is_transformers_code(forward: object) -> bool:
    """Whether the function, and every decorator around it, is Transformers' own."""
    if not _source_of(forward).startswith("transformers."):
        return False
    inner = getattr(forward, "__wrapped__", None)
    return inner is None or is_transformers_code(inner)


def is_class_forward(module: nn.Module, forward: object) -> bool:
    """Whether an instance's forward is its class's, with at most mixed precision around it."""
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    function: Any = forward.__func__
    while _source_of(function) in _MIXED_PRECISION:
        function = getattr(function, "__wrapped__", None)
    return function is type(module).forward
