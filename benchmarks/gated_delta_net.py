"""The gated delta net from its projections to its output, beside vLLM's kernels for the same work.

    python benchmarks/gated_delta_net.py [--heads 16 32]

Run it in vLLM's environment. Times are under CUDA graphs, with the states rotated past L2. vLLM's
prefill is its fused convolution and then its chunked Triton kernels, or FlashInfer's if installed.
"""

import argparse
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from kernel_routes import ops
from kernel_routes.autotune import timer

HEAD_SIZE = 128
LOADS = [(1, 1), (16, 1), (64, 1), (256, 1), (1, 512), (1, 8192), (16, 512)]  # Sequences, tokens.
MAX_COPIES = 16


class Layer:
    """Inputs and states in vLLM's layouts. Slot 0 is its padding."""

    def __init__(self, key_heads: int, value_heads: int, sequences: int, length: int) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

        tokens = sequences * length
        channels = (2 * key_heads + value_heads) * HEAD_SIZE
        self.key_heads = key_heads
        self.is_decode = length == 1
        self.qkv = normal(tokens, channels + value_heads * HEAD_SIZE)[:, :channels]
        self.b, self.a = normal(tokens, 2 * value_heads).chunk(2, dim=1)
        self.conv_weight = normal(channels, 4) / 2
        self.a_log = normal(value_heads).float() - 3
        self.dt_bias = normal(value_heads)
        self.cu_seqlens = torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * length
        state_shape = value_heads, HEAD_SIZE, HEAD_SIZE
        batch_bytes = 4 * sequences * value_heads * HEAD_SIZE**2
        self.copies = min(MAX_COPIES, timer.copies_past_l2(batch_bytes)) if self.is_decode else 1
        slots = 1 + self.copies * sequences
        self.recurrent = torch.zeros(slots, *state_shape, device="cuda")
        self.conv = normal(slots, 3, channels).mT
        self.slots = torch.arange(1, slots, dtype=torch.int32, device="cuda").view(self.copies, -1)
        self.has_initial_state = torch.ones(sequences, dtype=torch.bool, device="cuda")
        self.out = normal(tokens, value_heads, HEAD_SIZE)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.qkv, self.a, self.b, self.conv_weight, self.a_log, self.dt_bias, self.cu_seqlens

    def ours(self, copy: int) -> Tensor:
        states = ops.DeltaNetStates(self.recurrent, self.conv, self.slots[copy])
        return ops.advance_delta_net(*self.inputs(), states, out=self.out)

    def vllm_decode(self, copy: int) -> Tensor:
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock

        slots = self.slots[copy]
        mixed = stock.causal_conv1d_update(
            self.qkv, self.conv, self.conv_weight, None, "silu", conv_state_indices=slots
        )
        stock.fused_recurrent_gated_delta_rule_packed_decode(
            mixed,
            self.a,
            self.b,
            self.a_log,
            self.dt_bias,
            HEAD_SIZE**-0.5,
            self.recurrent,
            self.out[:, None],
            slots,
            use_qk_l2norm_in_kernel=True,
        )
        return self.out

    def vllm_prefill(self, *, flashinfer: bool) -> Tensor:
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock

        prepared = stock.gdn_prefill_conv(
            self.qkv,
            self.conv_weight,
            self.conv,
            query_start_loc=self.cu_seqlens,
            cache_indices=self.slots[0],
            has_initial_state=self.has_initial_state,
            a=self.a,
            b=self.b,
            A_log=self.a_log,
            dt_bias=self.dt_bias,
            num_k_heads=self.key_heads,
            head_dim=HEAD_SIZE,
            output_g_exp=flashinfer,
        )
        rule = stock.fi_chunk_gated_delta_rule if flashinfer else stock.fla_chunk_gated_delta_rule
        out, _ = rule(
            *(x[None] for x in prepared),
            initial_state=self.recurrent[1:],
            output_final_state=True,
            cu_seqlens=self.cu_seqlens,
            use_qk_l2norm_in_kernel=False,
        )
        result: Tensor = out[0]
        return result

    def calls(self) -> dict[str, Callable[[int], Tensor]]:
        calls: dict[str, Callable[[int], Tensor]] = {"ours": self.ours}
        if self.is_decode:
            return calls | {"vLLM": self.vllm_decode}
        calls["vLLM, Triton"] = lambda _: self.vllm_prefill(flashinfer=False)
        if importlib.util.find_spec("flashinfer"):
            calls["vLLM, FlashInfer"] = lambda _: self.vllm_prefill(flashinfer=True)
        return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, nargs=2, default=(16, 32), metavar=("KEY", "VALUE"))
    key_heads, value_heads = parser.parse_args().heads
    print(f"{torch.cuda.get_device_name()}, microseconds a layer")
    for sequences, length in LOADS:
        layer = Layer(key_heads, value_heads, sequences, length)
        _, times = timer.time_all(layer.calls(), layer.copies, least_calls=4)
        figures = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"{sequences} x {length} tokens: {figures}", flush=True)


if __name__ == "__main__":
    main()
