"""What is installed, this package included, found without importing it."""

import functools
import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path

_ROOT = Path(__file__).resolve().parent
# A wheel holds csrc/ inside the package; a checkout has it at the root.
KERNEL_DIR = _ROOT / "csrc" if (_ROOT / "csrc").is_dir() else _ROOT.parents[1] / "csrc"


def version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def source_of(module: str) -> Path | None:
    """Unlike importlib's find_spec, this imports none of the module's parents."""
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    if spec and spec.origin and not rest:
        return Path(spec.origin)
    for root in (spec and spec.submodule_search_locations) or ():
        for path in (Path(root, *rest, "__init__.py"), Path(root, *rest).with_suffix(".py")):
            if path.is_file():
                return path
    return None


@functools.cache
def own_digest() -> str:
    """Of this package's source and its kernels."""
    digest = hashlib.sha256()
    for path in (*sorted(_ROOT.rglob("*.py")), *sorted(KERNEL_DIR.rglob("*.cu*"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()
