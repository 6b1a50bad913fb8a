"""The gated SiLU FFN, with the same output and gradients under any parallel layout."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from kernel_routes.comm.transport import Transport
from kernel_routes.kernels.gemm import summation
from kernel_routes.kernels.operands import as_rows
from kernel_routes.ops import collectives, gated_silu, gradients, library, linear
from kernel_routes.tiles import SEGMENTS


@dataclass(frozen=True)
class _Layout:
    tp: Transport | None
    sp: Transport | None  # The TP ranks again, if they share out the tokens.
    cp: Transport | None
    batch: int  # How many sequences a rank has a part of.

    def tokens_of_tp_group(self, x: Tensor) -> Tensor:
        return x if self.sp is None else self.sp.gather(x).flatten(0, 1)

    def every_token(self, x: Tensor) -> Tensor:
        """From the TP group's tokens, all of them in the order that one rank would hold them."""
        x = x if self.cp is None else self.cp.gather(x).flatten(0, 1)
        ranks = (self.sp.size if self.sp else 1) * (self.cp.size if self.cp else 1)
        if ranks == 1 or len(x) == 0:
            return x
        return x.view(ranks, self.batch, -1, x.shape[1]).transpose(0, 1).flatten(0, 2)

    def sharded_gemm(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """A GEMM over the intermediate dimension, for this rank's tokens."""
        if self.tp is None:
            return linear.gemms(x, [weight], fp32=[dtype == torch.float32])[0]
        (partial,) = linear.gemms(x, [weight], None, [True], SEGMENTS // self.tp.size)
        finish = collectives.reduce_scatter if self.sp else collectives.all_reduce
        return finish(partial, self.tp, dtype)


class _Ffn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, layout: _Layout
    ) -> Tensor:
        rows = as_rows(x)
        gate_out, up_out = linear.gemms(layout.tokens_of_tp_group(rows), [gate, up])
        ctx.layout = layout
        ctx.save_for_backward(x, gate, up, down, gate_out, up_out)
        out = layout.sharded_gemm(gated_silu.gated_silu(gate_out, up_out), down, x.dtype)
        # Detached, so that the result is no view and can be changed in place.
        return out.view(*x.shape[:-1], len(down)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down, gate_out, up_out = ctx.saved_tensors
        layout: _Layout = ctx.layout
        wants_x, wants_gate, wants_up, wants_down, _ = ctx.needs_input_grad
        gradient = layout.tokens_of_tp_group(as_rows(gradient))
        (of_hidden,) = linear.gemms(gradient, [down.T])
        hidden, of_gate_out, of_up_out = gated_silu.gated_silu_backward(gate_out, up_out, of_hidden)

        of_x = of_gate = of_up = of_down = None
        if wants_x:
            total = layout.sharded_gemm(of_gate_out, gate.T, torch.float32)
            total += layout.sharded_gemm(of_up_out, up.T, torch.float32)
            of_x = total.to(x.dtype).view(x.shape)
        if wants_gate or wants_up:
            inputs = layout.every_token(layout.tokens_of_tp_group(as_rows(x)))
        if wants_gate:
            of_gate = gradients.weight_gradient(layout.every_token(of_gate_out), inputs, gate)
        if wants_up:
            of_up = gradients.weight_gradient(layout.every_token(of_up_out), inputs, up)
        if wants_down:
            gradient = layout.every_token(gradient)
            hidden = layout.every_token(hidden)
            of_down = gradients.weight_gradient(gradient, hidden, down)
        return of_x, of_gate, of_up, of_down, None


def _check_shapes(*tensors: Tensor) -> None:
    shapes = [list(tensor.shape) for tensor in tensors]
    x, gate, up, down = shapes
    if not (gate == up and gate[1:] == x[-1:] and down[1:] == gate[:1]):
        raise ValueError(
            "Expected x [..., H], gate and up [I, H] and down [H, I]; "
            f"got {', '.join(map(str, shapes))}."
        )


def _plan_inference(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> library.Run:
    _check_shapes(x, gate, up, down)
    hidden = x.new_empty((*x.shape[:-1], len(gate)))
    project_up = linear.plan(x, [gate, up], None, [False] * 2, SEGMENTS, False)
    activate = gated_silu.plan(hidden, hidden, None)
    project_down = linear.plan(hidden, [down], None, [False], SEGMENTS, False)

    def run(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Any:
        gate_out, up_out = project_up(x, (gate, up), None)
        (hidden,) = activate(gate_out, up_out, None)
        return project_down(hidden, (down,), None)[0]

    return run


_inference = library.PlannedOp(_plan_inference)


def _transport(group: ProcessGroup | None) -> Transport | None:
    transport = None if group is None else Transport(group)
    return transport if transport and transport.size > 1 else None


def deterministic_ffn(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    tp_group: ProcessGroup | None = None,
    sequence_parallel: bool = False,
    cp_group: ProcessGroup | None = None,
    sequence_dim: int = -2,
) -> Tensor:
    """(silu(x @ gate.T) * (x @ up.T)) @ down.T

    Over `tp_group`, rank i holds part i of the intermediate dimension. Ranks of `cp_group` hold
    equal, consecutive parts of x's `sequence_dim`, and `sequence_parallel` cuts each part again
    over `tp_group`. Weight gradients cover every token already: do not sum them over `cp_group`.
    """
    is_alone = tp_group is None and cp_group is None and not sequence_parallel
    if is_alone and gradients.is_inference(x, gate, up, down):
        result: Tensor | None = _inference.try_eager(x, gate, up, down)
        if result is not None:
            return result
    _check_shapes(x, gate, up, down)
    if sequence_parallel and tp_group is None:
        raise ValueError("sequence_parallel shares the tokens out over tp_group, which is missing.")
    tp, cp = _transport(tp_group), _transport(cp_group)
    summation.segments_of_shard(len(gate), tp.size if tp else 1)
    sp = tp if sequence_parallel else None
    if (sp or cp) and not (-x.ndim <= sequence_dim < x.ndim - 1 and sequence_dim != -1):
        raise ValueError(
            f"x of shape {list(x.shape)} has no tokens along dimension {sequence_dim}."
        )
    layout = _Layout(tp, sp, cp, batch=math.prod(x.shape[:sequence_dim]) if sp or cp else 1)
    operands = [gradients.autocast(operand) for operand in (x, gate, up, down)]
    out: Tensor = _Ffn.apply(*operands, layout)
    return out


def _require_plain(name: str, layer: nn.Linear) -> None:
    """The module reads a projection's weight, and never calls it."""
    if type(layer).forward is not nn.Linear.forward or layer.bias is not None:
        raise TypeError(
            f"DeterministicFFN reads only the weight of its {type(layer).__name__}, "
            "and would skip an adapter or a bias. Merge the adapter into the weight."
        )
    if type(layer.weight).__name__ == "DTensor":
        raise TypeError(
            f"{name}'s weight is a DTensor. Give DeterministicFFN a tp_group instead of a TP plan, "
            "and apply fully_shard to the whole module or a parent, not to its projections."
        )
    has_forward_hooks = layer._forward_pre_hooks or layer._forward_hooks
    if has_forward_hooks or layer._backward_pre_hooks or layer._backward_hooks:
        raise TypeError(
            f"DeterministicFFN would skip the hooks on {name}, such as torch.nn.utils.prune's. "
            "Hook the whole module, or change the weight with torch.nn.utils.parametrize."
        )


class DeterministicFFN(nn.Module):
    """`deterministic_ffn` with the parameters of a Transformers Qwen or Llama MLP.

    Under TP it holds this rank's shards, and loads either those or whole weights.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        tp_group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
        cp_group: ProcessGroup | None = None,
        sequence_dim: int = -2,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.sequence_parallel = sequence_parallel
        self.cp_group = cp_group
        self.sequence_dim = sequence_dim
        tp = _transport(tp_group)
        self._shards = tp.size if tp else 1
        self._shard = tp.rank if tp else 0
        inner, rest = divmod(intermediate_size, self._shards)
        if rest:
            raise ValueError(f"{self._shards} ranks cannot share a width of {intermediate_size}.")
        summation.segments_of_shard(inner, self._shards)
        self.gate_proj = nn.Linear(hidden_size, inner, bias=False, device=device, dtype=dtype)
        self.up_proj = nn.Linear(hidden_size, inner, bias=False, device=device, dtype=dtype)
        self.down_proj = nn.Linear(inner, hidden_size, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        for name in ("gate_proj", "up_proj", "down_proj"):
            _require_plain(name, getattr(self, name))
        return deterministic_ffn(
            x,
            self.gate_proj.weight,
            self.up_proj.weight,
            self.down_proj.weight,
            tp_group=self.tp_group,
            sequence_parallel=self.sequence_parallel,
            cp_group=self.cp_group,
            sequence_dim=self.sequence_dim,
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        inner = self.down_proj.in_features
        for name, dim in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
            key = f"{prefix}{name}.weight"
            weight = state.get(key)
            if weight is not None and weight.shape[dim : dim + 1] == (inner * self._shards,):
                state[key] = weight.narrow(dim, self._shard * inner, inner).contiguous()
        super()._load_from_state_dict(state, prefix, *args)
