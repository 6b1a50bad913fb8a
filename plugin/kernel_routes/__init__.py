"""Fast paths for stock vLLM and SGLang. Importing this package imports no torch."""

__version__ = "0.1.0"
