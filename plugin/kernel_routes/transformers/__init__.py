"""For Transformers' models, with no engine. Transformers itself is never imported."""

from kernel_routes.transformers.logprobs import token_logprobs
from kernel_routes.transformers.packing import pack_model
from kernel_routes.transformers.patching import patch

__all__ = ["pack_model", "patch", "token_logprobs"]
