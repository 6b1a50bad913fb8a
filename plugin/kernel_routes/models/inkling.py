"""Inkling and Inkling 2."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family("Inkling", weight_reads=WeightReads(sometimes=("kvqr", "qkvr", "wo_ud")))
