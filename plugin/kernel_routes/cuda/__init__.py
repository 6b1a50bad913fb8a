"""Compiles the kernels in csrc/ with NVRTC, caches them, and launches them."""
