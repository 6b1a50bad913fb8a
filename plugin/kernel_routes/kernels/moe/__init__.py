"""Launchers for csrc/moe, and the heuristics that choose between them."""
