"""One spec for each model family, which the server, the trainer and `explain` all read.

Every module in this folder defines a `FAMILY`. Code that they share is in `common/`.
"""

import functools
import importlib
import pkgutil

from kernel_routes.models.common.spec import Family, WeightReads

_ORDINARY = Family("A family with no spec")


@functools.cache
def families() -> tuple[Family, ...]:
    """In the order of their files' names."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    return tuple(importlib.import_module(f"{__name__}.{name}").FAMILY for name in sorted(names))


@functools.cache
def find(model_type: str) -> Family:
    """Most families need no spec, and get the defaults."""
    for family in families():
        if model_type in family.model_types:
            return family
    return _ORDINARY


@functools.cache
def fusable_mlps() -> frozenset[str]:
    """Of all families, since an engine builds one family from another's classes."""
    return frozenset(name for family in families() for name in family.fusable_mlps)


@functools.cache
def fusable_attention() -> frozenset[str]:
    return frozenset(name for family in families() for name in family.fusable_attention)


@functools.cache
def weight_reads() -> WeightReads:
    """Of all families, for the same reason."""
    return WeightReads.merged([family.weight_reads for family in families()])
