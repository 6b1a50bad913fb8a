"""Launchers for csrc/attention."""
