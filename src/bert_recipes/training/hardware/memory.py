"""How much memory this process may use, and how much a step's tensors take."""

import ctypes
import os
import platform
import resource
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bert_recipes.model.cpu import NATIVE_BF16, USE_ONEDNN

# For each cgroup version: its subfolder, its limit file, its usage file, and the prefix of its keys in memory.stat.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
HEAP_OVER_TENSORS = 1.7  # A CPU's heap cannot reuse every freed block. `benchmark plan` checks this.
# These are glibc's codes for the parameters of `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# One step needs this many oneDNN kernels. oneDNN runs all matrix products in bf16, most of them in fp32 on AMD's
# CPUs, and otherwise only GELU.
_ONEDNN_KERNELS = 64 if NATIVE_BF16 else 24 if USE_ONEDNN else 4


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Yields the bytes left under each limit on this process's cgroup and its parents. File cache counts as free."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        tree, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        place = Path(path.lstrip("/"))
        # In a container the path may be the host's, and the container's place group is then the top of the tree.
        for group in (root / "sys/fs/cgroup" / tree / level for level in (place, *place.parents)):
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


def keep_freed_memory(large_blocks_too: bool = False) -> None:
    """Stops glibc from returning freed activations to the system, as faulting them in again is a tenth of a CPU step.

    Blocks above 128 MiB are still returned unless `large_blocks_too`, so that a run near the memory limit does not
    also fragment the heap.
    """
    # By default oneDNN caches kernels for 1,024 shapes, and each batch has a new shape. Cached kernels pin the freed
    # blocks between them, so the heap would grow by megabytes a step. Only one step's kernels are worth keeping.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, str(_ONEDNN_KERNELS))
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1 if large_blocks_too else 2**31 - 1)
        if large_blocks_too:
            mallopt(_M_MMAP_MAX, 0)
        elif not mallopt(_M_MMAP_THRESHOLD, 128 << 20):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # Older releases of glibc accept no more than this.


class PeakTracker(TorchDispatchMode):
    """Records the peak bytes of the tensors that are made while it is active, and the number of operations."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self.operations = 0
        self._live: dict[int, int] = {}  # The bytes of each live storage, by its id.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool and is_fake(args[0]):
            return False  # Fake tensors have no values. transformers asks this way whether it may skip its mask.
        result = func(*args, **(kwargs or {}))
        self.operations += not func.is_view and func.namespace == "aten"
        if not func.is_view and not func._schema.is_mutable:
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
                if id(storage) not in self._live:
                    self._live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._live.pop, id(storage))
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def on_fake_tensors(compute: Callable[[], object]) -> PeakTracker:
    """Runs `compute` on fake tensors, which take no memory and do no arithmetic, and returns what it would use."""
    with FakeTensorMode(allow_non_fake_inputs=True), PeakTracker() as tracker:
        compute()
    return tracker
