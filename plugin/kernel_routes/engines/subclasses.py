"""Tells what a model's subclass changes in one of the engine's layers."""

from collections.abc import Collection

# These run before the first step, and decide only what the parameters hold.
_LOADING = frozenset({"__init__", "load_weights", "weight_loader", "get_expert_mapping"})


def overrides(kind: type, base: type) -> dict[str, type]:
    """The methods and properties of `base` that `kind` replaces, each with the class that does."""
    found: dict[str, type] = {}
    for owner in kind.__mro__[: kind.__mro__.index(base)]:
        for name, value in vars(owner).items():
            is_code = callable(value) or isinstance(value, property | classmethod)
            if is_code and hasattr(base, name):
                found.setdefault(name, owner)
    return found


def unsupported_reason(kind: type, base: type, harmless: Collection[str] = ()) -> str | None:
    """None if the subclass runs as `base` does."""
    changed = sorted(overrides(kind, base).keys() - _LOADING - set(harmless))
    return f"{kind.__name__} overrides {', '.join(changed)}" if changed else None
