"""Log-probabilities whose bits depend on nothing but the row's values."""

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.kernels import logits as rows
from kernel_routes.kernels.norm import logsumexp
from kernel_routes.ops import library


def _output(logits: Tensor) -> Tensor:
    rows.check(logits)
    return logits.new_empty((logits.shape[0], 2), dtype=torch.float32)


def _prepare(_: Tensor, logits: Tensor) -> library.Fill:
    return logsumexp.prepare(devices.index_of(logits), logits)


# For each row, its largest logit and the log of the sum of exp(logit - largest).
normalizers = library.prepared_op("logsumexp", _output, _prepare)


def normalized(logits: Tensor, by: Tensor) -> Tensor:
    """Any of the rows' logits, as FP32 log-probabilities."""
    return (logits - by[:, :1]).sub_(by[:, 1:])


def log_softmax(logits: Tensor, ids: Tensor | None = None) -> Tensor:
    """In FP32 and with no gradient, for all columns or for each row's `ids`."""
    chosen = logits if ids is None else logits.gather(1, ids.long())
    return normalized(chosen, normalizers(logits))
