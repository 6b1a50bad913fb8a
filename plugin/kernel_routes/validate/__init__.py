"""Checks and benchmarks of the routes, on the user's own machine and weights."""
