"""verl imports this in each of its processes, and calls nothing in it."""

import functools

from kernel_routes import envs


def _raise(error: Exception) -> None:
    raise error


def _register() -> None:
    from kernel_routes.engines import after_import

    try:
        from kernel_routes.verl import hooks

        hooks.register()
    except Exception as error:  # verl would drop it, and train on with other bits.
        after_import.call("verl.workers", functools.partial(_raise, error))


if "on-policy" in envs.ROUTES.get():
    _register()
