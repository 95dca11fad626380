"""A fixed, even sample of the evaluation data. The first samples of a split would all come from its first documents."""

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.masking import scramble
from bert_recipes.data.order import Mix, StreamOrder


class _EvenSample(StreamOrder):
    """Divides a stream into `count` equal parts, and takes one sample from each.

    Its place in the part is random. A fixed stride would fall in step with data whose classes take turns.
    """

    def __init__(self, size: int, count: int) -> None:
        super().__init__([], [size], seed=None)
        self._count = count

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        parts = np.arange(start, stop)
        firsts, ends = ((parts + end) * self.size // max(self._count, 1) for end in (0, 1))
        return firsts + (scramble(parts) % np.maximum(ends - firsts, 1).astype(np.uint64)).astype(np.int64)


def even_sample(mix: Mix, size: int) -> Mix:
    """Returns a mix of `size` samples, in which each stream keeps its share."""
    shares = mix.positions(0, size)
    streams = [_EvenSample(stream.size, share) for stream, share in zip(mix.streams, shares, strict=True)]
    return Mix(streams, shares, same_each_epoch=True)
