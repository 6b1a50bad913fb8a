"""For Transformers' models, with no engine. Transformers itself is never imported."""

from kernel_routes.transformers.comparison import require_equal_bits
from kernel_routes.transformers.difference import Difference, first_difference
from kernel_routes.transformers.logprobs import TokenScores, token_logprobs, token_scores
from kernel_routes.transformers.packing import pack_model
from kernel_routes.transformers.patching import patch
from kernel_routes.transformers.weights import server_weights

__all__ = [
    "Difference",
    "TokenScores",
    "first_difference",
    "pack_model",
    "patch",
    "require_equal_bits",
    "server_weights",
    "token_logprobs",
    "token_scores",
]
