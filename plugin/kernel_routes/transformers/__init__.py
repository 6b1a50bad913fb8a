"""For Transformers' models, with no engine. Transformers itself is never imported."""

from kernel_routes.transformers.difference import Difference, first_difference
from kernel_routes.transformers.logprobs import token_logprobs
from kernel_routes.transformers.packing import pack_model
from kernel_routes.transformers.patching import patch

__all__ = ["Difference", "first_difference", "pack_model", "patch", "token_logprobs"]
