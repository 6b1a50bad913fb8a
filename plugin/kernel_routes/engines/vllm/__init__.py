"""The vLLM entry point."""

from kernel_routes import envs, packages
from kernel_routes.engines import registration


def _start_up_choices() -> str:
    from kernel_routes.engines.session import all_sessions

    return repr(sorted(session.choices() for session in all_sessions()))


def _extend_compile_key() -> None:
    """Otherwise vLLM reuses a graph compiled under other routes. It also forwards these to Ray."""
    from vllm.envs import environment_variables

    for variable in envs.REGISTRY:
        if variable.in_compile_key:
            environment_variables.setdefault(variable.name, variable.text)
    environment_variables[f"_{envs.PREFIX}_SOURCE"] = packages.own_digest
    environment_variables[f"_{envs.PREFIX}_CHOICES"] = _start_up_choices


def _forward_to_ray() -> None:
    """vLLM forwards the names in its table, and keys its graphs by what the getters return."""
    from vllm.envs import environment_variables

    for variable in envs.REGISTRY:
        if not variable.in_compile_key:
            environment_variables.setdefault(variable.name, lambda: None)


def register() -> None:
    envs.validate()
    is_asked_for = envs.ROUTES.get() or any(switch.is_set() for switch in envs.ROUTE_SWITCHES)
    if is_asked_for or envs.RECORD.is_set():
        _forward_to_ray()
        if registration.register("vllm", envs.vllm_invariant_mode()):
            _extend_compile_key()
