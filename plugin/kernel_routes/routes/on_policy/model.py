"""The on-policy route over a whole model. Whatever it cannot match stops the server."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kernel_routes import envs, selection
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.comm.transport import Transport
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import DTYPES
from kernel_routes.layers import fingerprints, naming
from kernel_routes.layers.attention import layer, rotary, shape
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.fusion import rope as fused_rope
from kernel_routes.layers.gdn import layer as delta_nets
from kernel_routes.models.common import matching, structure
from kernel_routes.ops.log_softmax import log_softmax
from kernel_routes.ops.rope import rope
from kernel_routes.routes.on_policy import engine_model, pushed, self_tests
from kernel_routes.weights import freed_tensor

NAME = "on-policy"
LOG_SOFTMAX = "log-softmax"
_running: "weakref.WeakSet[OnPolicy]" = weakref.WeakSet()


def check_settings(
    engine: str, config: Any, dtype: torch.dtype, refused: Mapping[str, object]
) -> None:
    """`refused` names each feature that a trainer has no part for, and says whether it is on."""
    config = matching.text_config(config)
    reason = matching.unsupported_reason(config) or matching.unsupported_tie_reason(config, engine)
    if not reason and dtype not in DTYPES:
        reason = f"it runs in {str(dtype).removeprefix('torch.')}: add --dtype bfloat16"
    if not reason:
        head_size = structure.head_size(config)
        reason = shape.unsupported_reason(dtype, head_size, head_size, is_packed=False)
    if reason:
        raise RouteError(f"A trainer cannot match this model: {reason}.")
    if features := [name for name, is_on in refused.items() if is_on]:
        raise RouteError(f"A trainer cannot match a server with {' or '.join(features)}.")


def check_fingerprints(missing_flag: str | None) -> None:
    if missing_flag and envs.FINGERPRINTS.get():
        raise RouteError(f"{envs.FINGERPRINTS.name} sees no op inside a graph: add {missing_flag}.")


def attention_blocks(loaded: LoadedModel) -> Iterator[tuple[str, Any]]:
    for name, module in naming.named_modules(naming.language_model(loaded.model)):
        if name.endswith(".self_attn"):
            if not all(hasattr(module, part) for part in ("qkv_proj", "attn", "o_proj")):
                raise RouteError(f"{name} is a {type(module).__name__}, whose parts are unknown.")
            yield name, module


def layer_index(block_name: str) -> int:
    return int(block_name.split(".")[-2])


def _require_every_layer(name: str, report: RouteReport, loaded: LoadedModel) -> None:
    owned = {path for path, module in loaded.model.named_modules() if module in loaded.owners}
    for declined, reason in report.declined.items():
        if declined not in owned:
            raise RouteError(f"{name} leaves {declined} to the engine: {reason}.")
    if report.notes and selection.find(name).fixes_order:
        raise RouteError(f"{name}: {report.notes[0]}.")


def _compile_kernels(head_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Runs each op once, ahead of graph capture."""
    row = torch.zeros((1, head_size), dtype=dtype, device=device)
    rope(row, row, row.new_zeros(1, dtype=torch.int64), row)
    log_softmax(row)
    log_softmax(row.float())


class OnPolicy:
    def __init__(
        self,
        loaded: LoadedModel,
        config: Any,
        length: int,
        ranks: Transport,
        describe: Callable[[Any], tuple[Callable[..., Any], int, int]],
        readers: engine_model.Readers,
    ) -> None:
        """`describe` gives an attention block's new forward, and this rank's heads and KV heads."""
        needs = selection.find(NAME).needs
        self._needed_reports = {
            name: loaded.reports[name] for name in needs if name in loaded.reports
        }
        # Norms last, since a gated norm is left over where its whole block is declined.
        for name in sorted(self._needed_reports, key=lambda name: name == "norm-activation"):
            _require_every_layer(name, self._needed_reports[name](), loaded)
        blocks = dict(attention_blocks(loaded))
        is_wrapper = matching.is_wrapper(config)
        config = matching.text_config(config)
        language_model = naming.language_model(loaded.model)
        if reason := engine_model.unsupported_reason(
            config, language_model, readers, length, ranks.size
        ):
            raise RouteError(f"A trainer cannot match this model: {reason}.")
        pushed.filter_loads(loaded.model, config, is_wrapper=is_wrapper)
        plain = (p for p in loaded.model.parameters() if not freed_tensor.values_of(p))
        self._versioned = [parameter for parameter in plain if not parameter.is_inference()]
        dtype = next(loaded.model.parameters()).dtype
        for _, delta_net in delta_nets.modules(loaded.model):
            delta_net.A_log.data = delta_net.A_log.data.to(dtype)  # As a 16-bit trainer holds it.
        device = loaded.device
        head_size = structure.head_size(config)
        folder = envs.FINGERPRINTS.get()
        self._blocks: dict[str, list[layer.ServedAttention | fused_rope.FusedRope]] = {}
        for name, module in blocks.items():
            angles = rotary.angles_of(matching.rope_settings(config, layer_index(name)), head_size)
            table = rotary.table(angles, length, dtype, device)
            # The fused launch has the same bits, but leaves no result to take a fingerprint of.
            fused = None if folder else fused_rope.find(module)
            forward, heads, kv_heads = describe(module)
            settings = heads, kv_heads, head_size, table
            if fused:
                fused.use_table(table)
                fused.unfused_forward = MethodType(forward, module)
                self._blocks[name] = [fused, layer.ServedAttention(module, *settings)]
            else:
                self._blocks[name] = [layer.serve(module, forward, *settings)]
        self.calls = {LOG_SOFTMAX: 0}
        self._attention: PagedAttention = loaded.attention
        self._has_checked_calls = False
        _compile_kernels(head_size, dtype, device)
        self._self_test = SelfTest(self_tests.kernels, (head_size, dtype))
        self._writer: fingerprints.Writer | None = None
        if folder:
            self._writer = fingerprints.Writer(language_model, folder, ranks.rank, ranks.size)
        _running.add(self)

    def log_softmax(self, logits: Tensor, ids: Tensor | None = None) -> Tensor:
        self.calls[LOG_SOFTMAX] += 1
        # On a GPU, vLLM also samples in its memory profile, in which attention does nothing.
        if not self._has_checked_calls and not self._attention.has_only_been_profiled():
            self._require_every_call()
            self._has_checked_calls = True
        if self._writer:
            self._writer.take_logits(logits)
        return log_softmax(logits, ids)

    def _require_every_call(self) -> None:
        """A whole step precedes the first log-probability, so each layer must have been reached."""
        for name, report in (self._needed_reports | {NAME: self.report}).items():
            if idle := report().idle_layers:
                raise RouteError(
                    f"{NAME} cannot match a trainer: the engine ran {', '.join(idle[:3])} by a "
                    f"path of its own, past {name}."
                )

    def weights_version(self) -> int:
        """Rises with each write that torch counts to a weight that has storage."""
        with torch._C.DisableTorchFunctionSubclass():  # It is read in every step.
            return sum(parameter._version for parameter in self._versioned)

    def self_tests(self) -> list[SelfTest]:
        return [self._self_test]

    def report(self) -> RouteReport:
        calls = {name: sum(path.calls for path in paths) for name, paths in self._blocks.items()}
        if self.calls[LOG_SOFTMAX]:  # It is not idle just because no request has asked for scores.
            calls |= self.calls
        return RouteReport(calls, {}, 0)


def running() -> OnPolicy | None:
    """This process's route, if it has one, for hooks that are handed no layer."""
    return next(iter(_running), None)
