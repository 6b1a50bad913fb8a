"""Routed norms and activations."""
