"""Calibration and the self-check, which time and test kernels on scratch layers at start-up."""
