"""The route table, and a folder for each route, which is imported only when it is needed."""

from kernel_routes.selection import *  # noqa: F403
