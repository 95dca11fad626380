"""The ranks of a run, and what passes between them. With one rank, each exchange returns at once."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed as dist

Value = TypeVar("Value")

_subgroups: list[Any] = []


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int:
    """Returns this rank's number on its own machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def leave_failures_to_the_watch() -> None:
    """Keeps NCCL's watchdog from ending the process when a rank is lost, which it would before the last step is saved.

    The run's own watch ends it instead, and asks `nccl_failure` what the watchdog has seen.
    """
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


def nccl_failure() -> str | None:
    """Returns NCCL's name for what went wrong in an exchange, such as TIMEOUT, or None. It never waits for the GPU."""
    if not dist.is_initialized() or dist.get_backend() != "nccl":
        return None
    groups: list[Any] = [dist.group.WORLD, *_subgroups]
    errors = (group._get_backend(torch.device("cuda")).get_error().name for group in groups)
    return next((error for error in errors if error != "SUCCESS"), None)


def _has_others() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def barrier() -> None:
    if _has_others():
        dist.barrier()


def all_gather(value: Value) -> list[Value]:
    """Returns each rank's value, in the order of the ranks."""
    values = [value] * (world_size() if _has_others() else 1)
    if _has_others():
        dist.all_gather_object(values, value)
    return values


def broadcast(value: Value) -> Value:
    """Returns rank 0's value."""
    values = [value]
    if _has_others():
        dist.broadcast_object_list(values)
    return values[0]


def maximum(number: int) -> int:
    """Returns the largest of the ranks' numbers. It is cheap enough to call at every step."""
    if not _has_others():
        return number
    largest = torch.tensor([number], device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return int(largest)


@dataclass(frozen=True)
class Peers:
    """The ranks of one machine, between which an exchange is cheap."""

    group: Any
    rank: int
    size: int

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, self.group)
        return parts


def local_peers(timeout_seconds: float) -> Peers | None:
    """Returns None unless every machine has the same number of ranks, and several. All ranks must call this."""
    size = local_world_size()
    if set(all_gather(size)) != {size} or size == 1 or not _has_others():
        return None
    if size == world_size():
        return Peers(dist.group.WORLD, rank(), size)
    group, _ = dist.new_subgroups(size, timeout=timedelta(seconds=timeout_seconds))
    _subgroups.append(group)
    return Peers(group, rank() % size, size)
