"""Finds how much more memory this process may use."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each cgroup version: its subfolder, its limit file, its usage file, and the prefix of its keys in memory.stat.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("", "memory.max", "memory.current", "")


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Yields the bytes left under each limit on this process's cgroup and its parents. File cache counts as free."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        tree, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        # In a container the path may be the host's, and the container's own group is then the top of the tree.
        for group in (root / "sys/fs/cgroup" / tree / level for level in (own, *own.parents)):
            if (group / limit_file).exists() and (limit := (group / limit_file).read_text().strip()) != "max":
                lines = (group / "memory.stat").read_text().splitlines() if (group / "memory.stat").exists() else []
                cache = (f"{prefix}inactive_file", f"{prefix}active_file")
                droppable = sum(int(amount) for name, amount in map(str.split, lines) if name in cache)
                yield int(limit) - int((group / usage_file).read_text()) + droppable


def available_memory(ranks: int = 1, root: Path = Path("/")) -> int:
    """Returns the bytes that this process may still allocate, if `ranks` processes share the machine evenly."""
    headrooms = [amount // ranks for amount in (psutil.virtual_memory().available, *_cgroup_headroom(root))]
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            headrooms.append(limit - taken)
    return max(min(headrooms), 0)


def resident_memory() -> int:
    return psutil.Process().memory_info().rss
