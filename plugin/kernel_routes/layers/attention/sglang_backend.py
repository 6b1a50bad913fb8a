"""SGLang's attention backend interface, on paged.py. Importing this imports SGLang."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.mem_cache.allocation_sizing import get_req_to_token_row_width
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph
from sglang.srt.runtime_context import get_parallel, get_schedule, max_speculative_num_draft_tokens
from torch import Tensor

from kernel_routes.engines import hooks
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.layers.attention import sglang_flash, sglang_hooks, sglang_layers, sglang_ngram
from kernel_routes.layers.attention.batch import Batch
from kernel_routes.layers.attention.paged import PagedAttention, PagedLayer, Planner, Step
from kernel_routes.layers.attention.prefill import in_decode_order
from kernel_routes.layers.attention.sglang_pool import cache_of
from kernel_routes.layers.attention.sglang_tables import BlockTables, TableBuilder
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.ops import library

PADDING_SLOT = 0
_MAX_DEFAULT_REQUESTS = 4096  # The most that SGLang runs at once, unless it is told a number.
_ATTRIBUTE = "_kernel_routes_attention_layer"


@dataclass(eq=False)
class LayerGroup:
    """Layers of one shape in one pool, and their plan for the current step."""

    planner: Planner
    is_in_window_pool: bool
    step: Step | None = None
    window_slots: Tensor | None = None


class ServedLayer:
    """What the backend runs for one of SGLang's layers, once the pool exists."""

    def __init__(self, paged: PagedLayer, group: LayerGroup) -> None:
        cache = paged.find_cache()
        assert cache is not None
        self.paged = paged
        self.cache = cache
        self.group = group
        self.key = new_key(self, cache.tensors[0].device)

    def own_slots(self, slots: Tensor) -> Tensor:
        """Where this layer's pool keeps the tokens of the batch's `out_cache_loc`."""
        window_slots = self.group.window_slots
        return slots if window_slots is None else window_slots[: slots.shape[0]]

    def write(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        positions: Tensor | None,
    ) -> None:
        """With positions, q and the keys are first normalized and rotated, in place."""
        slots = self.own_slots(slots)
        if positions is None:
            self.paged.write(self.cache, keys, values, slots, PADDING_SLOT)
        else:
            self.paged.rotate_and_write(self.cache, q, keys, values, slots, positions, PADDING_SLOT)

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, out: Tensor
    ) -> Tensor:
        paged = self.paged
        step = self.group.step
        assert step is not None
        if sinks is not paged.softmax.sinks:
            paged.softmax = paged.softmax._replace(sinks=sinks)
        paged.attend(self.cache, step, q, keys, values, out)
        return out


def served_layer(module: Any) -> ServedLayer:
    served: ServedLayer = getattr(module, _ATTRIBUTE)
    return served


def attend_with_rope(
    module: Any, q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, forward_batch: Any
) -> Any:
    """Calls SGLang's layer, which hands a keyword that it does not know to the backend."""
    slots = forward_batch.out_cache_loc
    if not _captures_the_write(module, slots):
        return module(q, keys, values, forward_batch, rope_positions=positions)
    heads = -1, module.head_dim
    by_head = q.unflatten(1, heads), keys.unflatten(1, heads), values.unflatten(1, heads)
    served_layer(module).write(*by_head, slots, positions)
    return module(q, keys, values, forward_batch, is_written=True)


def _captures_the_write(module: Any, slots: Tensor) -> bool:
    """Whether it goes before a graph's break for attention, where it costs the host nothing."""
    if torch.compiler.is_compiling() or not breakable_cuda_graph.is_in_breakable_cuda_graph():
        return False
    if served_layer(module).group.is_in_window_pool:  # Its slots are a new tensor at each step.
        return False
    return len(slots) <= sglang_hooks.MOST_CAPTURED_PREFILL_TOKENS


def _output(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    sinks: Tensor | None,
    positions: Tensor | None,
    key: Tensor,
) -> Tensor:
    return q.new_empty(q.shape)


def _run(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    sinks: Tensor | None,
    positions: Tensor | None,
    key: Tensor,
) -> Tensor:
    """It may overwrite q and the keys without saying so: a fused block reads neither again."""
    served: ServedLayer = layer_of(key)
    served.write(q, keys, values, slots, positions)
    return served.attend(q, keys, values, sinks, q.new_empty(q.shape))


_OP = library.register("routed_sglang_attention", _run, _output)


def _serve_layers(runner: Any, attention: PagedAttention) -> list[LayerGroup]:
    """Adaptive speculation builds several backends, which then share these."""
    router = runner.token_to_kv_pool.layer_router
    groups: dict[Planner, LayerGroup] = {}
    for name, module in sglang_layers.find(runner.model).items():
        paged = attention.layers[name]
        is_in_window_pool = router.plays(module.layer_id, IdSpaceKind.SLIDING_WINDOW)
        if not hasattr(module, _ATTRIBUTE):
            group = groups.get(paged.planner, LayerGroup(paged.planner, is_in_window_pool))
            setattr(module, _ATTRIBUTE, ServedLayer(paged, group))
        group = groups[paged.planner] = served_layer(module).group
        if group.is_in_window_pool != is_in_window_pool:
            raise RouteError(f"SGLang keeps {name} in another pool than the layers of its shape.")
    return list(groups.values())


class PagedBackend(AttentionBackend):  # type: ignore[misc]
    """Decode and verification are planned inside their graphs. Prefill's graphs break around it."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, attention: PagedAttention) -> None:
        super().__init__()
        # SGLang reads these.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self.kv_cache_dtype = runner.kv_cache_dtype

        self._groups = _serve_layers(runner, attention)
        self._tables = TableBuilder(runner)
        self._verify_mask = None
        self._draft_tokens = max_speculative_num_draft_tokens()
        self._device = runner.device
        sequences = torch.arange(
            attention.max_sequences + 1, dtype=torch.int32, device=self._device
        )
        # By query length, for batches in which all have the same.
        self._uniform_starts = [
            length * sequences for length in range((self._draft_tokens or 1) + 1)
        ]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        # A chain needs no mask. With this small one, a draft does not build one over the context.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=False,
            skip_prefill=False,
            max_bs=max_bs,
            max_kv_len=self.req_to_token_pool.row_width,
            num_draft_tokens=self._draft_tokens,
            device=self._device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """No plan depends on the draft's tokens."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode = forward_batch.forward_mode
        if mode.is_decode() and forward_batch.seq_lens_cpu is not None:
            self._plan_uniform(forward_batch, int(forward_batch.seq_lens_cpu.max()))
        elif mode.is_decode() or mode.is_target_verify():
            self._plan_uniform(forward_batch, max_length=None)
        elif mode.is_extend_or_draft_extend_or_mixed():
            self._plan_prefill(forward_batch)
        elif not mode.is_idle():
            raise RouteError(f"The plugin's attention has no plan for a batch of mode {mode.name}.")

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._plan_uniform(forward_batch, max_length=None)

    def _plan_uniform(self, forward_batch: Any, max_length: int | None) -> None:
        requests = forward_batch.req_pool_indices
        lengths = forward_batch.seq_lens.int()
        query_length = 1
        if forward_batch.forward_mode.is_target_verify():  # Its lengths leave out the draft.
            query_length = forward_batch.spec_info.draft_token_num
            lengths = lengths + query_length
        if max_length is None:
            tables = self._tables.for_lengths(requests, lengths)
        else:
            tables = self._tables.up_to(requests, max_length)
        query_starts = self._uniform_starts[query_length][: forward_batch.batch_size + 1]
        self._plan(forward_batch, Batch(query_starts, lengths, tables.full, query_length), tables)

    def _plan_prefill(self, forward_batch: Any) -> None:
        query_lengths = forward_batch.extend_seq_lens_cpu
        prefix_lengths = forward_batch.extend_prefix_lens_cpu
        host_lengths = [sum(both) for both in zip(prefix_lengths, query_lengths, strict=True)]
        query_ends = forward_batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
        tables = self._tables.up_to(forward_batch.req_pool_indices, max(host_lengths))
        batch = Batch(
            query_starts=torch.nn.functional.pad(query_ends, (1, 0)),
            lengths=forward_batch.seq_lens.int(),
            block_table=tables.full,
            max_query_length=max(query_lengths),
            host_query_starts=list(itertools.accumulate(query_lengths, initial=0)),
            host_lengths=host_lengths,
        )
        self._plan(forward_batch, batch, tables)

    def _plan(self, forward_batch: Any, batch: Batch, tables: BlockTables) -> None:
        window_slots = self._tables.window_slots(forward_batch.out_cache_loc)
        for group in self._groups:
            if group.is_in_window_pool:
                assert tables.window is not None
                group.window_slots = window_slots
                group.step = group.planner.plan(replace(batch, block_table=tables.window))
            else:
                group.step = group.planner.plan(batch)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        rope_positions: Tensor | None = None,  # From a block that leaves its RoPE to the write.
        is_written: bool = False,  # From one that has done both.
    ) -> Tensor:
        if k is None or v is None or not save_kv_cache:
            raise RouteError(f"Layer {layer.layer_id} does not let attention write its KV cache.")
        served = served_layer(layer)
        q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim)
        slots = forward_batch.out_cache_loc
        if torch.compiler.is_compiling():
            out: Tensor = _OP(q, k, v, slots, sinks, rope_positions, served.key)
        else:
            given = forward_batch._attn_output  # What the next part of a prefill graph reads.
            out = q.new_empty(q.shape) if given is None else given.view(q.shape)
            if not is_written:
                served.write(q, k, v, slots, rope_positions)
            served.attend(q, k, v, sinks, out)
        return out.flatten(1)

    forward_decode = forward_extend


def take_over(loaded: LoadedModel, *, is_packed: bool) -> PagedAttention:
    """Call it before the pool is sized. The hooks then give the runner its pool and backend."""
    runner, device = loaded.runner, loaded.device
    for hook in sglang_hooks.HOOKS:  # They are optional only in a release that is declined.
        hooks.resolve(hook)
    if runner.spec_algorithm.is_ngram():
        hooks.install(sglang_ngram.HOOK)
    requests = get_schedule().max_running_requests or _MAX_DEFAULT_REQUESTS
    max_sequences = requests + get_parallel().tp_size  # A batch may be padded to a multiple of it.
    max_length = get_req_to_token_row_width(runner.model_config.context_len)
    dtype = runner.model_config.dtype
    attention = PagedAttention(device, max_sequences, max_length, is_packed=is_packed, dtype=dtype)
    dense_kernel = in_decode_order if loaded.is_invariant else sglang_flash.dense_kernel(device)
    for name, module in sglang_layers.find(runner.model).items():
        module.allow_fused_kv_store = False  # RoPE would write BF16 into the pool's buffers.
        shape = sglang_layers.shape_of(runner, module)
        find_cache = partial(cache_of, runner, module.layer_id)
        attention.add_layer(name, shape, sglang_layers.softmax_of(module), dense_kernel, find_cache)
    sglang_hooks.register(runner.model, attention)
    loaded.attention = attention
    return attention
