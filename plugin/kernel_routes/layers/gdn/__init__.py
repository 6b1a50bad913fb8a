"""Gated delta nets in the engines."""
