"""Sparse features, and a linear model on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

COLUMN_BITS = 40  # A column is a hash. The other bits of a cell's number hold its row.
_USUAL_WEIGHTS, _MOST_WEIGHTS = 1_500_000, 8_000_000
_FEWEST_COLUMNS = 40_000
_MOST_STEPS = 60
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def mixed(hashes: NDArray[np.uint64], more: Any) -> NDArray[np.uint64]:
    """Returns the hashes of what `hashes` stand for, followed by the numbers in `more`."""
    product = (hashes + np.asarray(more, np.uint64)) * _MIXER
    return product ^ (product >> np.uint64(29))


@dataclass(frozen=True)
class Sparse:
    """A matrix as a list of its cells."""

    count: int  # Of rows.
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    values: NDArray[np.float32]

    @classmethod
    def counted(cls, count: int, rows: NDArray[np.int64], hashes: NDArray[np.uint64]) -> "Sparse":
        """Returns how often each hash occurs in each row."""
        columns = (hashes >> np.uint64(64 - COLUMN_BITS)).astype(np.int64)
        cells, times = np.unique(rows << COLUMN_BITS | columns, return_counts=True)
        return cls(count, cells >> COLUMN_BITS, cells & ((1 << COLUMN_BITS) - 1), times.astype(np.float32))

    @classmethod
    def side_by_side(cls, blocks: Sequence["Sparse"]) -> "Sparse":
        return cls(
            blocks[0].count,
            np.concatenate([block.rows for block in blocks]),
            np.concatenate([block.columns + (number << COLUMN_BITS) for number, block in enumerate(blocks)]),
            np.concatenate([block.values for block in blocks]),
        )

    @property
    def cells(self) -> NDArray[np.int64]:
        return self.rows << COLUMN_BITS | self.columns

    def where(self, chosen: NDArray[Any]) -> "Sparse":
        return Sparse(self.count, self.rows[chosen], self.columns[chosen], self.values[chosen])

    def times(self, factors: Any) -> "Sparse":
        return replace(self, values=(self.values * factors).astype(np.float32))

    def row_sums(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return np.bincount(self.rows, values, self.count).astype(np.float64)

    def normalized(self) -> "Sparse":
        return self.times(1 / np.sqrt(self.row_sums(self.values**2))[self.rows])


def look_up(known: NDArray[np.int64], wanted: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the place of each wanted number among the sorted known ones, and whether it is there."""
    if not len(known):
        return np.zeros(len(wanted), np.int64), np.zeros(len(wanted), bool)
    # A search is several times faster for numbers that are in order.
    distinct, which = np.unique(wanted, return_inverse=True)
    places = np.searchsorted(known, distinct).clip(max=len(known) - 1)
    return places[which], (known[places] == distinct)[which]


def _multiplier(
    count: int, rows: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]
) -> Callable[[Tensor], Tensor]:
    """Returns the function that multiplies the matrix with these cells by a dense one."""
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(count))
    indices, offsets, factors = map(torch.from_numpy, (columns[order], starts, values[order]))
    return lambda dense: F.embedding_bag(indices, dense, offsets, mode="sum", per_sample_weights=factors)


class LinearModel:
    """Minimises a convex loss plus `penalty` / 2 times the squared weights, by L-BFGS from zero. It has no seed.

    Args:
        loss: Gives the sum over the rows for their outputs, which are (rows, outputs).
    """

    def __init__(self, features: Sparse, outputs: int, loss: Callable[[Tensor], Tensor], penalty: float) -> None:
        columns, uses = np.unique(features.columns, return_counts=True)
        most = min(max(_USUAL_WEIGHTS // max(outputs, 8), _FEWEST_COLUMNS), _MOST_WEIGHTS // outputs)
        self._columns = np.sort(columns[np.argsort(-uses, kind="stable")[:most]])
        rows, places, values = self._known(features)
        size = len(self._columns) + 1
        forward, backward = _multiplier(features.count, rows, places, values), _multiplier(size, places, rows, values)
        # L-BFGS needs far fewer steps if frequent and rare features have about the same curvature.
        scale = torch.from_numpy(np.bincount(places, values**2, size) * 0.1 + penalty).float().rsqrt()[:, None]
        scaled = torch.zeros(size, outputs)
        optimizer = torch.optim.LBFGS(
            [scaled], max_iter=_MOST_STEPS, tolerance_grad=1e-3, history_size=5, line_search_fn="strong_wolfe"
        )

        def loss_and_gradient() -> float:
            weights = scaled * scale
            predicted = forward(weights).requires_grad_()
            total = loss(predicted)
            (errors,) = torch.autograd.grad(total, predicted)
            weights[-1] = 0  # The bias is free.
            scaled.grad = backward(errors).add_(weights, alpha=penalty).mul_(scale)
            return total.item() + penalty / 2 * weights.square().sum().item()

        optimizer.step(loss_and_gradient)
        self._weights = scaled * scale

    def _known(self, features: Sparse) -> tuple[NDArray[Any], ...]:
        """Returns the cells in the model's columns. The last column is all ones, for the bias."""
        places, is_known = look_up(self._columns, features.columns)
        count = features.count
        return (
            np.concatenate([features.rows[is_known], np.arange(count)]),
            np.concatenate([places[is_known], np.full(count, len(self._columns))]),
            np.concatenate([features.values[is_known], np.ones(count, np.float32)]),
        )

    def __call__(self, features: Sparse) -> NDArray[np.float32]:
        return _multiplier(features.count, *self._known(features))(self._weights).numpy()
