"""Drives real vLLM and SGLang for tests, the demo and benchmarks. Not part of the wheel."""
