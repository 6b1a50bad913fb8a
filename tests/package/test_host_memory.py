"""What the machine and its cgroups leave free."""

import pytest

from kernel_routes.host_memory import usable_memory

GIB = 1 << 30
MACHINE = {"proc/meminfo": f"MemTotal: {100 << 20} kB\nMemAvailable: {60 << 20} kB\n"}
UNLIMITED = {"proc/self/cgroup": "0::/\n"}
LIMITED_PARENT = {
    "proc/self/cgroup": "0::/pod/server\n",
    "sys/fs/cgroup/pod/server/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{16 * GIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{15 * GIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
}
# A container sees its own group at the mount's root.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{8 * GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [(UNLIMITED, 100, 55), (LIMITED_PARENT, 16, 3), (VERSION_1, 8, 0)],
)
def test_the_tightest_limit_holds_less_a_margin(tmp_path, files, total, available):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == (total * GIB, available * GIB)


def test_this_machine_can_be_read():
    memory = usable_memory()
    assert 0 <= memory.available < memory.total
