"""How much host memory this process can take before the kernel's OOM killer would end it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LEAST_MARGIN_BYTES = 1 << 30
_MARGIN_SHARE = 0.05


class Memory(NamedTuple):
    total: int
    available: int  # It counts the page cache that the kernel would drop.


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache_prefix: str


_VERSION_1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = _CgroupFiles("", "memory.max", "memory.current", "")


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _machine(root: Path) -> Memory:
    kibibytes = _read_table(root / "proc/meminfo")
    return Memory(kibibytes["MemTotal"] << 10, kibibytes["MemAvailable"] << 10)


def _cgroup(folder: Path, files: _CgroupFiles) -> Memory | None:
    if not (folder / files.limit).exists():
        return None
    limit = (folder / files.limit).read_text().strip()
    if limit == "max":
        return None
    used = int((folder / files.usage).read_text())
    if (folder / "memory.stat").exists():  # gVisor has none.
        stat = _read_table(folder / "memory.stat")
        for name in ("active_file", "inactive_file"):
            used -= stat.get(files.page_cache_prefix + name, 0)
    return Memory(int(limit), int(limit) - used)


def _cgroups(root: Path) -> Iterator[Memory]:
    """This process's group and those above it, where they have a limit."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        path = Path(group.lstrip("/"))
        for each in (path, *path.parents):
            if memory := _cgroup(root / "sys/fs/cgroup" / files.mount / each, files):
                yield memory


def usable_memory(root: Path = Path("/")) -> Memory:
    """The least over the machine and the cgroups, with a margin taken off what is available."""
    limits = [_machine(root), *_cgroups(root)]
    total = min(each.total for each in limits)
    available = min(each.available for each in limits)
    margin = max(_LEAST_MARGIN_BYTES, int(_MARGIN_SHARE * total))
    return Memory(total, max(available - margin, 0))
