"""Where an engine makes the call that a definition describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Site:
    """What is expected of the engine's function. `audit` holds this against its signature."""

    target: str  # "package.module:Class.method" or "package.module:function"
    names: Mapping[str, str] = field(default_factory=dict)  # Its parameter for an input of ours.
    # Required parameters that never vary, or that follow from the inputs' shapes.
    implied: tuple[str, ...] = ()
    # What no signature shows: how the layouts differ, and how the behaviour does.
    reshape: str | None = None
    adapter: str | None = None
