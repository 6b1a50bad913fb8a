"""One step's sequences, as either engine describes them to its attention backend."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Sequence i has tokens `query_starts[i]` to `query_starts[i + 1]`, the last of its length."""

    query_starts: Tensor  # int32, as are the next two.
    lengths: Tensor
    block_table: Tensor
    max_query_length: int
    # A decode batch needs neither. Lengths may be upper bounds.
    host_query_starts: Sequence[int] = ()
    host_lengths: Sequence[int] = ()

    def query_length(self, sequence: int) -> int:
        return self.host_query_starts[sequence + 1] - self.host_query_starts[sequence]
