"""A sparse matrix whose columns are hashes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

COLUMN_BITS = 40  # A column is a hash. The other bits of a cell's number hold its row.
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


def with_bias(features: Sparse, columns: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
    """Returns the rows, the places among `columns` and the values of the cells. A last column of ones is the bias's."""
    places, is_known = look_up(columns, features.columns)
    return (
        np.concatenate([features.rows[is_known], np.arange(features.count)]),
        np.concatenate([places[is_known], np.full(features.count, len(columns))]),
        np.concatenate([features.values[is_known], np.ones(features.count, np.float32)]),
    )
