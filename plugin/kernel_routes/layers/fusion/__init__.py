"""Runs neighbouring routed layers as one op or one kernel."""
