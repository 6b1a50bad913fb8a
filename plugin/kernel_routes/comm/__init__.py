"""Transports under the collectives. They move bytes, and do no arithmetic."""
