"""Gives SGLang larger pages than its default of one token, with which decode gains next to nothing.

The page size is fixed before any worker starts, so this goes by the settings and the config.
"""

from collections.abc import Callable
from typing import Any

from kernel_routes import selection
from kernel_routes.engines import after_import, registration
from kernel_routes.layers.attention import sglang_layers
from kernel_routes.routes.packed_kv.model import NAME

PAGE_SIZE = 16
_HOOKS_MODULE = "sglang.srt.arg_groups.resolution_hooks"
_LAST_STEP_BEFORE_THE_DEFAULT = "handle_platform_kv_cache_dtype_compatibility"
NOTE = (
    f"pages hold {PAGE_SIZE} tokens, not SGLang's 1, which decode needs for its speed. "
    "Beam search needs --page-size 1"
)


def overruled_reason(server_args: Any) -> str | None:
    """Why `auto` leaves a server alone that the route would serve if it were named."""
    if selection.is_left_to_auto(NAME) and sglang_layers.names_a_backend(server_args):
        return f"the server names an attention backend; name {NAME} to use it instead"
    return None


def _is_selected(settings: Any) -> bool:
    from sglang.srt.utils.device import get_device_sm, is_cuda

    if settings.device != "cpu" and not is_cuda():
        return False
    arch = "cpu" if settings.device == "cpu" else f"sm_{get_device_sm()}"
    mode = "--enable-deterministic-inference" if settings.enable_deterministic_inference else None
    selected = selection.select(registration.target("sglang", arch, mode))
    return any(route.name == NAME for route in selected.active)


def _allows_larger_pages(settings: Any) -> bool:
    if (settings.chunked_prefill_size or 0) > 0 and settings.chunked_prefill_size % PAGE_SIZE:
        return False
    if not settings.uses_mamba_radix_cache:
        return True
    has_buffer = settings.mamba_radix_cache_strategy != "no_buffer"
    return bool(has_buffer and settings.mamba_track_interval % PAGE_SIZE == 0)


def _choose_page_size(server_args: Any, previous: Callable[[Any], None]) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    previous(server_args)
    settings = resolved_view(server_args)
    if settings.page_size is not None or not _is_selected(settings):
        return
    is_declined = (
        settings.pp_size > 1
        or overruled_reason(server_args)
        or sglang_layers.unsupported_setting(server_args)
        or sglang_layers.unsupported_config(model_config_of(server_args))
    )
    if not is_declined and _allows_larger_pages(settings):
        declare_resolution(server_args, NAME, page_size=PAGE_SIZE)
        registration.logger("sglang").info("For %s, %s.", NAME, NOTE)


def _register() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook(_LAST_STEP_BEFORE_THE_DEFAULT)(_choose_page_size)


def configure() -> None:
    if sglang_layers.unsupported_release() is None:
        after_import.call(_HOOKS_MODULE, _register)


def notes(runner: Any) -> tuple[str, ...]:
    """For the report."""
    if any(source == NAME for source, _ in runner.server_args._resolved_overrides):
        return (NOTE,)
    if runner.page_size % PAGE_SIZE:
        return (
            f"with --page-size {runner.page_size} decode gains little; it is fast at {PAGE_SIZE}",
        )
    return ()
