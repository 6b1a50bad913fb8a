"""Reads a signature from source, since a kernel's module may import only on a GPU."""

import ast
from inspect import Parameter

from kernel_routes import packages
from kernel_routes.errors import RouteError

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _find(scope: ast.AST, name: str) -> ast.AST | None:
    """The last definition of the name in this scope, under an `if` or a `try` too."""
    found: ast.AST | None = None
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _Function | ast.ClassDef):
            found = node if node.name == name else found
        elif isinstance(node, ast.stmt | ast.ExceptHandler):
            found = _find(node, name) or found
    return found


def parameters(target: str) -> list[Parameter]:
    """Those of "module:function" or "module:Class.method", less `self`. A default is `...`."""
    module, _, path = target.partition(":")
    source = packages.source_of(module)
    if source is None:
        raise RouteError(f"there is no module {module}")
    node: ast.AST | None = ast.parse(source.read_bytes())
    for name in path.split("."):
        node = node and _find(node, name)
    if not isinstance(node, _Function):
        raise RouteError(f"{module} defines no {path}")
    arguments = node.args
    empty = Parameter.empty
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    found = [
        Parameter(a.arg, Parameter.POSITIONAL_OR_KEYWORD, default=empty if i < required else ...)
        for i, a in enumerate(positional)
        if i or a.arg != "self"
    ]
    if arguments.vararg:
        found.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    found += [
        Parameter(a.arg, Parameter.KEYWORD_ONLY, default=empty if default is None else ...)
        for a, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    if arguments.kwarg:
        found.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    return found
