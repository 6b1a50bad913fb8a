"""Kimi-K3 in SGLang. See model.py."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from engine_harness.layers.kimi.model import RANKS, KimiLayers
from engine_harness.layers.v4.sglang import set_up


class _ReachedTheExpertsError(Exception):
    pass


class Driver(KimiLayers):
    engine = "sglang"

    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        self.rank = arguments.pop("rank")
        store = arguments.pop("store")
        from sglang.srt.distributed import parallel_state

        arguments |= {"tp_size": RANKS, "dcp_size": RANKS}
        # Its check for DCP, which the CPU would fail, is the first to ask.
        answers = itertools.chain([True], itertools.repeat(False))
        with mock.patch.object(parallel_state, "is_cuda", side_effect=answers):
            set_up(model, arguments, self.rank, store)

    def build(self, config: dict[str, Any]) -> nn.Module:
        from sglang.srt.configs.kimi_linear import KimiLinearConfig
        from sglang.srt.model_loader.utils import set_default_torch_dtype
        from sglang.srt.models.kimi_k3 import KimiK3LinearForCausalLM

        with set_default_torch_dtype(torch.bfloat16), mock.patch.object(torch.cuda, "Stream"):
            return KimiK3LinearForCausalLM(KimiLinearConfig(**config))

    def gather_queries(self, heads: int, tokens: int) -> tuple[list[float], int]:
        """By SGLang's own function for DCP. Each head's value, and how many gathers were ours."""
        from sglang.srt.layers.dcp import all_gather_q_for_mla_decode

        def calls() -> int:
            return sum(self.report()["gather"]["calls"].values())

        before = calls()
        queries = torch.full((tokens, heads, 16), self.rank).bfloat16()
        gathered, _ = all_gather_q_for_mla_decode(queries, queries)
        return gathered[-1, :, -1].tolist(), calls() - before

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # The multimodal wrapper renames them so.
        renamed = ((f"model.{n.replace('block_sparse_moe', 'mlp')}", w) for n, w in weights)
        self.model.load_weights(renamed)

    def project(self, x: Tensor) -> dict[str, Tensor]:
        layer = self.model.model.layers[0]
        outputs = {"latent": layer.self_attn.prepare_qkv_latent(x, None)}

        def experts(down: Tensor, router: Tensor, *_: Any, **__: Any) -> None:
            outputs.update(down=down, router=router)
            raise _ReachedTheExpertsError

        layer.mlp.topk.forward = lambda x, router, **_: router
        layer.mlp.experts.forward = experts
        layer.mlp.shared_experts.forward = lambda x, *_, **__: x
        with contextlib.suppress(_ReachedTheExpertsError):
            layer.mlp(x)
        return outputs
