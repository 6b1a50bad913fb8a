"""What a server sampled, as a trainer's batch."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Rollouts:
    input_ids: Tensor  # [batch, length], padded on the right.
    attention_mask: Tensor
    is_sampled: Tensor  # [batch, length - 1], as token_logprobs counts.
    logprobs: Tensor  # The server's, for those tokens.

    @classmethod
    def sample(
        cls,
        server: Any,
        prompts: list[list[int]],
        tokens: int,
        temperature: float,
        device: str,
        **sampling: Any,
    ) -> Self:
        answers = server.call("sample", prompts, tokens, temperature, **sampling)
        rows = [
            p + [token for token, _ in steps] for p, steps in zip(prompts, answers, strict=True)
        ]
        input_ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        columns = torch.arange(input_ids.shape[1])
        starts, ends = (torch.tensor([[len(row)] for row in x]) for x in (prompts, rows))
        is_sampled = ((columns >= starts) & (columns < ends))[:, 1:]
        logprobs = torch.tensor([value for steps in answers for _, value in steps])
        return cls(*(x.to(device) for x in (input_ids, columns < ends, is_sampled, logprobs)))

    def differing(self, trainers: Tensor) -> int:
        """How many of the sampled tokens have other bits in the trainer's FP32 scores."""
        ours = trainers.detach()[self.is_sampled]
        return int((ours.view(torch.int32) != self.logprobs.view(torch.int32)).sum())
