"""Checks a trainer's model against its config's structure, before every pass."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from kernel_routes.errors import RouteError
from kernel_routes.models.common import matching, structure
from kernel_routes.models.common.structure import Role
from kernel_routes.transformers import allowed, forwards, hybrid, lora, towers

FORWARD = "_kernel_routes_forward"  # The attribute that remembers the forward that we installed.
Forwards = dict[nn.Module, Callable[..., Any]]
# Modules in any other role keep Transformers' forward.
_PATCHED: dict[Role, Callable[..., Any]] = {
    Role.EMBEDDING: forwards.embedding,
    Role.LINEAR: forwards.linear,
    Role.HEAD: forwards.head,
    Role.NORM: forwards.norm,
    Role.ATTENTION: forwards.self_attention,
    Role.MLP: forwards.mlp,
    Role.ROUTER: forwards.router,
    Role.EXPERTS: forwards.experts,
    Role.DELTA_NET: hybrid.delta_net,
    Role.GATED_NORM: hybrid.gated_norm,
    Role.GATED_MOE: hybrid.gated_moe,
    Role.SIGMOID_ROUTER: hybrid.sigmoid_router,
}
_ADAPTABLE = (Role.LINEAR, Role.ROUTER, Role.SIGMOID_ROUTER, Role.EXPERTS)  # By LoRA.


def refusal(name: str, reason: str) -> RouteError:
    return RouteError(f"{name or 'This model'} cannot match a server: {reason}.")


def _path(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _described(class_name: str) -> str:
    return f"{class_name.rpartition('.')[2]} from {class_name.partition('.')[0]}"


def _check_call(name: str, module: nn.Module) -> None:
    """Checks what torch runs around a forward."""
    if module._forward_pre_hooks or module._forward_hooks:
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        if hook := allowed.unknown_hook(hooks):
            raise refusal(name, f"it has a forward hook, {hook}")
    if module._compiled_call_impl is not None:
        raise refusal(name, "it is compiled, and torch.compile rounds in other places")


def unwrapped(name: str, module: nn.Module) -> nn.Module:
    """The module inside any allowed wrappers."""
    while inner := allowed.wrapped_attribute(module):
        _check_call(name, module)
        own = vars(module).get("forward")
        if own is not None and not allowed.is_class_forward(module, own):
            raise refusal(name, "its wrapper's forward was replaced")
        module = module.get_submodule(inner)
    return module


def _check_class(name: str, module: nn.Module, spec: structure.Module) -> None:
    if (found := allowed.class_name(module)) not in spec.classes:
        raise refusal(name, f"it is a {_described(found)}, not a {_described(spec.classes[0])}")


def _check_parameters(name: str, module: nn.Module, spec: structure.Module) -> None:
    for key, parameter in module._parameters.items():
        if parameter is not None and key not in spec.parameters:
            raise refusal(name, f"it has a {key}, which a server does not build from this config")
    for key, shape in spec.parameters.items():
        if (parameter := module._parameters.get(key)) is None:
            raise refusal(name, f"it lacks the parameter {key}, which its config gives it")
        if (kind := allowed.class_name(parameter)) not in allowed.TENSORS:
            raise refusal(name, f"its {key} is a {_described(kind)}, not a plain tensor")
        if parameter.shape != shape:
            found = list(parameter.shape)
            raise refusal(name, f"its {key} is {found}, and the config gives {list(shape)}")
    for key in spec.fp32_buffers:
        if getattr(module._buffers.get(key), "dtype", None) != torch.float32:
            raise refusal(name, f"its {key} is not a buffer in float32, as a server's is")


def _check_attributes(name: str, module: nn.Module, spec: structure.Module) -> None:
    for key, expected in spec.attributes.items():
        found = getattr(module, key, None)
        if found is not expected and found != expected:
            values = f"{reprlib.repr(found)}, and a server's is {reprlib.repr(expected)}"
            raise refusal(name, f"its {key} is {values}")


def _check_stock_forward(name: str, module: nn.Module) -> None:
    if not allowed.is_transformers_code(type(module).forward):
        raise refusal(name, "its class's forward was replaced")
    own = vars(module).get("forward")
    if own is not None and not allowed.is_class_forward(module, own):
        raise refusal(name, "its forward was replaced")


class _Walk:
    def __init__(self) -> None:
        self.missing: Forwards = {}

    def _check_patched_forward(
        self, name: str, module: nn.Module, forward: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        given = vars(module).get(FORWARD)
        if vars(module).get("forward") is not given:
            raise refusal(name, f"its forward was replaced{' after patch' if given else ''}")
        # A module may be new, moved or a shallow copy, or the config may have changed.
        wanted = forward, (module,), options
        if given is None or (given.func, given.args, given.keywords) != wanted:
            self.missing[module] = partial(forward, module, **options)

    def _inside_adapters(self, name: str, module: nn.Module, role: Role) -> nn.Module:
        while lora.is_layer(module) and role in _ADAPTABLE:
            _check_call(name, module)
            if reason := lora.unsupported_reason(module):
                raise refusal(name, reason)
            self._check_patched_forward(name, module, lora.FORWARDS[allowed.class_name(module)], {})
            module = module.get_submodule("base_layer")
        return module

    def visit(self, name: str, module: nn.Module, spec: structure.Module) -> None:
        if spec.role is Role.TOWER:
            return
        module = self._inside_adapters(name, unwrapped(name, module), spec.role)
        _check_class(name, module, spec)
        _check_call(name, module)
        _check_parameters(name, module, spec)
        _check_attributes(name, module, spec)
        if forward := _PATCHED.get(spec.role):
            self._check_patched_forward(name, module, forward, spec.options)
        elif spec.role is not Role.UNUSED:
            _check_stock_forward(name, module)
        children = module._modules
        # The top module may hold more, such as a value head: its forward never calls them.
        if name:
            for key in children:
                if key not in spec.children:
                    raise refusal(_path(name, key), "a server does not build it from this config")
        for key, child_spec in spec.children.items():
            if (child := children.get(key)) is None:
                raise refusal(_path(name, key), "it is missing, and the config calls for it")
            self.visit(_path(name, key), child, child_spec)


def _check_tie(model: Any) -> None:
    """A server ties by the config, and then ignores the head's weight."""
    configs = model.config, matching.text_config(model.config)
    embedding = model.get_submodule(f"{towers.decoder_path(model)}.embed_tokens")
    if any(config.tie_word_embeddings for config in configs) and (
        model.lm_head.weight is not embedding.weight
    ):
        raise refusal(
            "lm_head",
            "its config ties it to the embedding, but it has a weight of its own. Call "
            "tie_weights(), or unset tie_word_embeddings on both sides",
        )


def check_config(config: Any) -> None:
    if reason := matching.unsupported_reason(matching.text_config(config)):
        raise refusal("", reason)
    if getattr(config, "quantization_config", None):  # A wrapper holds its language model's.
        raise refusal("", "it is quantized")


def missing_forwards(model: nn.Module) -> Forwards:
    """The forwards to install so that the model matches a server. Raises if none would do."""
    config: Any = model.config
    check_config(config)
    hooks = (
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
    )
    if hook := allowed.unknown_hook(hooks):
        raise refusal("", f"every module has a forward hook, {hook}")
    walk = _Walk()
    spec = structure.of_wrapper(config) if matching.is_wrapper(config) else structure.of(config)
    walk.visit("", model, spec)
    _check_tie(model)
    return walk.missing
