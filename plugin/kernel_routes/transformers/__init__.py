"""For Transformers' models, with no engine. Transformers itself is never imported."""

from kernel_routes.transformers.packing import pack_model

__all__ = ["pack_model"]
