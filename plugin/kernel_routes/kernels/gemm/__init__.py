"""Launchers for csrc/gemm, and the heuristics that choose between them."""
