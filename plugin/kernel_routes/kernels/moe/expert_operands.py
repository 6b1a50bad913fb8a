"""The experts' operands, and the structs of csrc/moe/routing.cuh and csrc/moe/expert_gemm.cuh."""

import ctypes
import math
from ctypes import c_float, c_int
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.operands import Matrix, StoredMatrix, Weight

ACTIVATIONS = ("silu", "silu_then_clamp", "gelu", "gelu_tanh")  # In the kernels' order, from 1.
ROUTING_FIELDS = ("ids", "expert_map", "run_count", "runs", "row_of_slot", "token_of_row")


class Activation(NamedTuple):
    name: str = "silu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    @classmethod
    def of(cls, name: str, alpha: float, beta: float, limit: float | None) -> "Activation":
        return cls(name, float(alpha), float(beta), math.inf if limit is None else float(limit))


class Experts(NamedTuple):
    """The op's arguments."""

    x: Tensor
    w13: Weight
    w2: Weight
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    activation: Activation = Activation()
    scale: float = 1.0
    segments: int = 0  # Of the tree over these experts' ids. With none, slots are summed in order.
    fp32: bool = False  # The tree's result is not rounded.


class Routing(ctypes.Structure):
    _fields_ = (
        *operands.pointers(*ROUTING_FIELDS),
        *((name, c_int) for name in ("slots", "top_k", "experts", "mapped_ids", "ids_are_wide")),
    )


class ExpertGemm(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        ("x", Matrix),
        ("plain", Matrix),
        ("stored", StoredMatrix),
        *operands.pointers("bias", "out"),
        *((name, c_int) for name in ("outputs", "bias_is_fp32")),
        *((name, c_float) for name in ("alpha", "beta", "limit")),
    )


class Projection(NamedTuple):
    """One of the two GEMMs. Only the first has an activation."""

    x: Tensor
    weight: Weight
    bias: Tensor | None
    activation: Activation | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[1] // (2 if self.activation else 1)

    @property
    def kind(self) -> type[StoredWeight] | None:
        return None if isinstance(self.weight, Tensor) else type(self.weight)

    def macros(self) -> dict[str, int]:
        number = ACTIVATIONS.index(self.activation.name) + 1 if self.activation else 0
        return {"FP16": self.x.dtype == torch.float16, "ACTIVATION": number}

    def blocks_of_a_run(self, half_rows: int) -> int:
        return math.ceil(self.weight.shape[1] / (2 * half_rows))

    def arguments(self, routing: Routing) -> ExpertGemm:
        experts, rows, columns = self.weight.shape
        gemm = ExpertGemm(routing, operands.matrix(self.x), outputs=self.outputs)
        if isinstance(self.weight, Tensor):
            gemm.plain = Matrix(None, columns, experts * rows, columns)
        else:
            gemm.stored = operands.stored_matrix(self.weight)
        gemm.bias_is_fp32 = self.bias is not None and self.bias.dtype == torch.float32
        activation = self.activation or Activation()
        gemm.alpha = activation.alpha
        gemm.beta = activation.beta
        gemm.limit = activation.limit
        return gemm


def local_ids(call: Experts) -> Tensor:
    """Each slot's place in the weights, or -1."""
    ids = call.topk_ids.long()
    if call.expert_map is not None:
        is_mapped = (ids >= 0) & (ids < len(call.expert_map))
        ids = torch.where(is_mapped, call.expert_map[ids * is_mapped], -1)
    return torch.where((ids >= 0) & (ids < call.w13.shape[0]), ids, -1)


def routing_of(call: Experts) -> Routing:
    ids = call.topk_ids
    return Routing(
        slots=ids.numel(),
        top_k=ids.shape[1],
        experts=call.w13.shape[0],
        mapped_ids=0 if call.expert_map is None else len(call.expert_map),
        ids_are_wide=ids.dtype == torch.int64,
    )


def routing_fields(prefix: str = "") -> list[str]:
    return [f"{prefix}routing.{name}" for name in ROUTING_FIELDS]


def gemm_fields(prefix: str = "") -> list[str]:
    """A launch takes the routing's addresses, those of x, the bias and out, and the weight's."""
    names = "x.data", "bias", "out", "plain.data", "stored.header", "stored.bytes"
    return [*routing_fields(prefix), *(prefix + name for name in names)]


def weight_addresses(weight: Weight) -> tuple[int, int, int]:
    if isinstance(weight, Tensor):
        return weight.data_ptr(), 0, 0
    return 0, weight.data.data_ptr(), weight.nbytes
