"""The vLLM entry point."""

import hashlib
from functools import cache
from pathlib import Path

import kernel_routes
from kernel_routes import envs
from kernel_routes.engines import registration


@cache
def _source_digest() -> str:
    digest = hashlib.sha256(kernel_routes.__version__.encode())
    for path in sorted(Path(kernel_routes.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _join_compile_key() -> None:
    """Otherwise vLLM reuses a graph compiled under other routes. It also forwards these to Ray."""
    from vllm.envs import environment_variables

    for variable in envs.REGISTRY:
        if variable.in_compile_key:
            environment_variables.setdefault(variable.name, variable.text)
    environment_variables[f"_{envs.PREFIX}_SOURCE"] = _source_digest


def register() -> None:
    envs.validate()
    is_asked_for = envs.ROUTES.get() or any(switch.is_set() for switch in envs.ROUTE_SWITCHES)
    if (is_asked_for or envs.RECORD.is_set()) and registration.register(
        "vllm", envs.vllm_invariant_mode()
    ):
        _join_compile_key()
