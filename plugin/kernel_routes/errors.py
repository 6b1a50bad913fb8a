"""The errors that users are meant to read."""


class KernelRoutesError(RuntimeError):
    """A failure whose message names the cause and the fix."""


class ConfigError(KernelRoutesError):
    """A variable is misspelt or has a bad value, or the chosen routes conflict."""


class RouteError(KernelRoutesError):
    """A route cannot run on this engine, device or model."""


class CheckpointError(KernelRoutesError):
    """A checkpoint is missing, damaged or of a kind that no route reads."""
