"""The SGLang entry point."""

from kernel_routes.engines import registration


def register() -> None:
    try:
        registration.register("sglang")
    except Exception as error:
        # SGLang logs any other exception, and then serves with the routes off.
        raise SystemExit(f"kernel-routes: {error}") from error
