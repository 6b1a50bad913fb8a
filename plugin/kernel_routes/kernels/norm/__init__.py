"""Launchers for csrc/norm: norms, activations and the log-softmax."""
