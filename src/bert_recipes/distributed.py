"""The ranks of a run, and what passes between them. With one rank, each exchange returns at once."""

import os
from typing import TypeVar

import torch
from torch import distributed as dist

Value = TypeVar("Value")


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int:
    """Returns this rank's number on its own machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def connect(composer_device: str, timeout_seconds: float) -> None:
    """Makes the process group, in the way that Composer's Trainer expects to find it."""
    if world_size() > 1:
        from composer.utils.dist import initialize_dist

        initialize_dist(composer_device, timeout=timeout_seconds)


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
