"""How many bytes a computation holds in tensors at its peak."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakTracker(TorchDispatchMode):
    """Counts the tensors that are made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool and is_fake(args[0]):
            return False  # Fake tensors have no values. transformers asks this way whether it may skip its mask.
        result = func(*args, **(kwargs or {}))
        if not func.is_view and not func._schema.is_mutable:
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
                if id(storage) not in self._live:
                    self._live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._live.pop, id(storage))
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def estimate_peak(compute: Callable[[], object]) -> int:
    """Runs `compute` on fake tensors, which take no memory and no arithmetic."""
    with FakeTensorMode(allow_non_fake_inputs=True), PeakTracker() as tracker:
        compute()
    return tracker.peak
