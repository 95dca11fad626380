"""Sums a tensor over real ranks of this machine, as a run sums its gradients.

Each rank imports this module anew, which is why it is apart from the other checks.
"""

import multiprocessing
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist

_ELEMENTS = {"nccl": 1 << 26, "gloo": 1 << 22}
_REPEATS = 4
_MOST_SECONDS = 90


def _rank(backend: str, rank: int, ranks: int, meeting_place: str) -> float:
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, meeting_place, timedelta(seconds=_MOST_SECONDS), ranks, rank)
    pattern = torch.arange(_ELEMENTS[backend], device=device).remainder(251).float()
    total = pattern * (rank + 1)
    dist.all_reduce(total)
    if not torch.equal(total.cpu(), (torch.arange(len(total)) % 251).float() * sum(range(ranks + 1))):
        raise ArithmeticError(f"rank {rank} got a wrong sum")
    began = time.perf_counter()
    for _ in range(_REPEATS):
        dist.all_reduce(total)
    total[0].item()  # This waits for the device.
    seconds = time.perf_counter() - began
    dist.destroy_process_group()
    return _REPEATS * total.nbytes / seconds


def sum_over_ranks(backend: str, ranks: int) -> float:
    """Returns the slowest rank's bytes a second. It raises if a sum is wrong, or does not come."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(ranks) as pool:
        jobs = [(backend, rank, ranks, Path(folder, "store").as_uri()) for rank in range(ranks)]
        try:
            return min(pool.starmap_async(_rank, jobs, chunksize=1).get(_MOST_SECONDS))
        except multiprocessing.TimeoutError:
            raise TimeoutError(f"no sum came in {_MOST_SECONDS} s. NCCL_DEBUG=INFO shows where it stops") from None
