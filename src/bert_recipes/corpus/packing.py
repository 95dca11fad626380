"""Packs several sequences into each sample, by best fit.

Adding a length repeats the packing to find the sequences' first order. It is therefore part of the stored format.
"""

import bisect
from collections.abc import Callable
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")

_OPEN_PACKS = 256


class BestFit(Generic[T]):
    """Puts each item into the fullest pack that has room for it, and calls `close` with each finished pack."""

    def __init__(self, length: int, close: Callable[[list[T]], None]) -> None:
        self._length = length
        self._close = close
        self._open: list[tuple[int, list[T]]] = []  # Pairs of free room and items, with the fullest pack first.

    def add(self, item: T, size: int) -> None:
        best = bisect.bisect_left(self._open, size, key=itemgetter(0))
        room, items = self._open.pop(best) if best < len(self._open) else (self._length, [])
        bisect.insort(self._open, (room - size, [*items, item]), key=itemgetter(0))
        if len(self._open) > _OPEN_PACKS:
            self._close(self._open.pop(0)[1])

    def finish(self) -> None:
        while self._open:
            self._close(self._open.pop(0)[1])
