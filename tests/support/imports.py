"""Reads from the package's source which of its modules each module imports."""

import ast
import importlib.util
import re
from pathlib import Path

import kernel_routes

ROOT = Path(kernel_routes.__file__).parent
PACKAGE = "kernel_routes"
_IMPORT_FUNCTIONS = {"import_module", "__import__", "resolve_name", "run_module"}


def _name_of(path):
    parts = path.relative_to(ROOT.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {_name_of(path): path for path in sorted(ROOT.rglob("*.py"))}


def _called_name(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    return None


def _first_argument(call):
    return call.args[0] if call.args else call.keywords[0].value


def _names_in(node, package):
    """The dotted names that one node may import. They may end in an attribute."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        # An argument of import_module, or a hook's target.
        match = re.fullmatch(rf"({PACKAGE}(?:\.\w+)+)(:[\w.]+)?", node.value)
        return [match[1]] if match else []
    if _called_name(node) == "load" and node.args and isinstance(node.args[0], ast.Constant):
        # Route.load("check") imports that module of any route.
        pattern = rf"{PACKAGE}\.routes\.\w+\.{re.escape(str(node.args[0].value))}"
        return [name for name in MODULES if re.fullmatch(pattern, name)]
    return []


def imported_by(source, package):
    """The package's modules that this source imports, at any depth of functions and branches."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        for name in _names_in(node, package):
            while name and name not in MODULES:
                name = name.rpartition(".")[0]
            found.add(name)
    return found - {""}


def computes_an_import(source):
    """Whether it imports a module that may be ours, by a name that `imported_by` cannot read."""
    for node in ast.walk(ast.parse(source)):
        if _called_name(node) not in _IMPORT_FUNCTIONS:
            continue
        name = _first_argument(node)
        start = name.values[0] if isinstance(name, ast.JoinedStr) else name
        if not isinstance(start, ast.Constant) or start.value.startswith("."):
            return True
        if start is not name and start.value.startswith(PACKAGE):
            return True
    return False


def _package_of(module):
    return module if MODULES[module].name == "__init__.py" else module.rpartition(".")[0]


IMPORTS = {name: imported_by(path.read_text(), _package_of(name)) for name, path in MODULES.items()}


def reachable(roots):
    """Every module that importing `roots` may load, each with the chain of imports to it."""
    chains = {root: (root,) for root in roots}
    waiting = list(roots)
    while waiting:
        module = waiting.pop(0)
        parent = module.rpartition(".")[0] or PACKAGE
        for imported in sorted(IMPORTS[module] | {parent}):
            if imported not in chains:
                chains[imported] = (*chains[module], imported)
                waiting.append(imported)
    return chains
