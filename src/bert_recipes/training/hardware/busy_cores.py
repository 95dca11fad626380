"""Keeps a process's share of the cores when other processes want them too.

PyTorch's OpenMP threads spin between operations, which is fastest on an idle machine. On a busy one they spin away
their time slices, waiting for a thread that has no core. GNU OpenMP reads its spin count only at the start, but it
hardly spins while it has more threads than cores. So an idle team of threads is held for as long as the cores are busy.
The number of working threads stays the same, and so do the results.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_INTERVAL_SECONDS = 0.25
# These are for the time that the threads have waited for a core, summed, as a share of the time that has passed.
_BUSY_ABOVE = 0.2
_IDLE_BELOW = 0.05


def _waits() -> dict[str, int]:
    """Returns the nanoseconds for which each thread has been ready to run, and has had no core."""
    waits = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            waits[thread.name] = int((thread / "schedstat").read_text().split()[1])
    return waits


def _waiting_shares() -> Iterator[float]:
    while True:
        began, before = time.monotonic_ns(), _waits()
        time.sleep(_INTERVAL_SECONDS)
        waited = sum(total - before.get(thread, total) for thread, total in _waits().items())
        yield waited / (time.monotonic_ns() - began)


def _hold_idle_team(start_team: Callable[..., None], shares: Iterator[float]) -> None:
    """Starts more OpenMP threads than there are cores, and waits for free cores. They end with this thread."""
    start_team(ctypes.CDLL(None).free, None, (os.cpu_count() or 1) + 1, 0)  # Each frees nothing, and goes to sleep.
    next(share for share in shares if share < _IDLE_BELOW)


def _watch(start_team: Callable[..., None]) -> None:
    shares = _waiting_shares()
    while True:
        if next(shares) > _BUSY_ABOVE:
            holder = threading.Thread(target=_hold_idle_team, args=(start_team, shares), name="idle team", daemon=True)
            holder.start()
            holder.join()


@functools.cache
def share_busy_cores() -> None:
    """Starts the watch, once for a process. It needs Linux, and a torch that uses GNU OpenMP."""
    start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start_team and torch.get_num_threads() > 1 and Path("/proc/self/schedstat").exists():
        threading.Thread(target=_watch, args=(start_team,), name="busy cores", daemon=True).start()
