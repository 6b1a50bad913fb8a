"""A served gated delta net, the same way in both engines."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes import models
from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.gdn import runtime
from kernel_routes.layers.gdn import projections
from kernel_routes.models.common.spec import DeltaNet
from kernel_routes.ops.gated_delta_net import DeltaNetStates, advance_delta_net, gated_delta_net
from kernel_routes.ops.gated_norm import gated_rms_norm

SPECULATION = "speculative decoding keeps its states in another way"
NOT_FP32 = "its recurrent state is not float32"
_ATTRIBUTE = "_kernel_routes_delta_net"


def modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those of other families too, so that a report can name them."""
    for name, module in model.named_modules():
        if "GatedDeltaNet" in type(module).__name__:
            yield name, module


def layout_of(config: Any) -> DeltaNet | None:
    decoder = models.find(config.model_type).on_policy
    return None if decoder is None else decoder.delta_net


def unsupported_reason(module: Any, config: Any) -> str | None:
    """`config` is the language model's."""
    if layout_of(config) is None:
        return f"the gated delta nets of {config.model_type} are not known"
    weight = module.conv1d.weight
    if weight.dtype not in DTYPES:
        return f"its weights are {str(weight.dtype).removeprefix('torch.')}"
    if weight.shape != (len(weight), 1, module.conv_kernel_size):
        return "its convolution's weight is packed for this processor"
    if {module.activation, module.norm.activation} - {"silu", "swish"}:
        return "it has another activation than SiLU"
    if getattr(config, "linear_allow_neg_eigval", False):
        return "its beta is doubled"
    if module.head_k_dim != module.head_v_dim:
        return "its keys and values differ in size"
    if (device := devices.index_of(weight)) is None:
        return None
    arch = devices.gpu(device).arch
    return runtime.unsupported_reason(arch, module.head_k_dim, module.conv_kernel_size)


def _gated_norm(norm: Any, x: Tensor, z: Tensor) -> Tensor:
    return gated_rms_norm(x, z, norm.weight, norm.eps)


class ServedDeltaNet:
    """Holds no copy of a weight, so updates and sleep need no care."""

    def __init__(self, module: Any, config: Any) -> None:
        self.module = module
        self.calls = 0
        self.dtype = module.conv1d.weight.dtype
        self.head_size = module.head_k_dim
        self._is_interleaved = layout_of(config) is DeltaNet.INTERLEAVED
        module.norm.forward = MethodType(_gated_norm, module.norm)
        self.mark(module)
        if (device := devices.index_of(module.conv1d.weight)) is not None:
            for spec in runtime.all_specs(self.dtype):
                launch.load_kernel(spec, device)

    def mark(self, module: nn.Module) -> None:
        """Lets `find` get from that module to this layer."""
        vars(module)[_ATTRIBUTE] = self

    def split(self, qkvz: Tensor, ba: Tensor) -> projections.Projections:
        if self._is_interleaved:
            return projections.split_interleaved(qkvz, ba, self.head_size)
        return projections.split(qkvz, ba, self.head_size)

    def _weights(self) -> tuple[Tensor, Tensor, Tensor]:
        module = self.module
        return module.conv1d.weight[:, 0], module.A_log, module.dt_bias

    @torch.no_grad()
    def advance(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        cu_seqlens: Tensor,
        states: DeltaNetStates,
        out: Tensor | None = None,
    ) -> Tensor:
        self.calls += 1
        return advance_delta_net(qkv, a, b, *self._weights(), cu_seqlens, states, out=out)

    @torch.no_grad()
    def warm_up(self, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Gives zeros, and takes a real call's memory while the engine measures that."""
        self.calls += 1  # On a GPU, vLLM takes its first log-probabilities in such a step.
        no_sequences = qkv.new_zeros(1, dtype=torch.int32)
        return gated_delta_net(qkv, a, b, *self._weights(), no_sequences, head_size=self.head_size)


def find(module: Any) -> ServedDeltaNet | None:
    served: ServedDeltaNet | None = getattr(module, _ATTRIBUTE, None)
    return served


def project_in(module: Any, x: Tensor) -> projections.Projections:
    qkvz, _ = module.in_proj_qkvz(x)
    ba, _ = module.in_proj_ba(x)
    served: ServedDeltaNet = getattr(module, _ATTRIBUTE)
    return served.split(qkvz, ba)


def project_out(module: Any, core: Tensor, z: Tensor) -> Tensor:
    out: Tensor = module.out_proj(module.norm(core, z).flatten(1))[0]
    return out
