"""Which samples make up each global batch.

The order is a pure function of the seed and the position. Ranks and workers have no part in it, any position can
be reached at once, and memory does not grow with the corpus. (Streaming's own order keeps several arrays with an
entry per sample, 13 GB each for C4 at 128 tokens, and pads an epoch with repeats that depend on the rank count.)
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

SHARDS_PER_BLOCK = 16


def scramble(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Returns 64 random-looking bits for each combination of the keys, which broadcast. It is SplitMix64."""
    x = np.zeros(1, np.uint64)
    for key in keys:
        x = x + (np.atleast_1d(key).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        x = x ^ (x >> np.uint64(31))
    return x


@dataclass(frozen=True, order=True)
class Cursor:
    """The next sample to read."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Batching:
    """How an epoch of `samples` divides into global batches."""

    samples: int
    batch_size: int
    drop_last: bool

    def steps(self, offset: int = 0) -> int:
        """Returns the number of batches from `offset` to the epoch's end."""
        left = max(self.samples - offset, 0)
        return left // self.batch_size if self.drop_last else -(-left // self.batch_size)

    def _samples_in(self, offset: int, steps: int) -> int:
        return min(steps * self.batch_size, max(self.samples - offset, 0))

    def samples_between(self, start: Cursor, stop: Cursor) -> int:
        """Returns the number of samples that the batches from `start` up to `stop` have."""
        if start.epoch == stop.epoch:
            return stop.offset - start.offset
        whole_epochs = (stop.epoch - start.epoch - 1) * self._samples_in(0, self.steps())
        return self._samples_in(start.offset, self.steps(start.offset)) + whole_epochs + stop.offset

    def advance(self, cursor: Cursor, steps: int) -> tuple[Cursor, int]:
        """Returns the cursor after `steps` batches, and their number of samples. It never rests at an epoch's end."""
        left_in_epoch = self.steps(cursor.offset)
        if steps < left_in_epoch:
            return Cursor(cursor.epoch, cursor.offset + steps * self.batch_size), steps * self.batch_size
        epochs, rest = divmod(steps - left_in_epoch, self.steps())
        samples = self._samples_in(cursor.offset, left_in_epoch)
        samples += epochs * self._samples_in(0, self.steps()) + rest * self.batch_size
        return Cursor(cursor.epoch + 1 + epochs, rest * self.batch_size), samples


class StreamOrder:
    """The order of one stream's samples, as an endless series of laps over the stream.

    Each lap deals the shards into blocks at random, and shuffles the samples within each block. Streams with different
    `key`s are shuffled differently, and with no `seed` nothing is shuffled.
    """

    def __init__(
        self, key: Sequence[int], shard_sizes: Sequence[int], seed: int | None, block_size: int | None = None
    ) -> None:
        self._key = key
        self._seed = seed
        self._sizes = np.array(shard_sizes, np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.size = int(self._sizes.sum())
        per_block = max(block_size // max(shard_sizes), 1) if block_size else SHARDS_PER_BLOCK
        self.shards_per_block = 1 if seed is None else min(per_block, len(shard_sizes))
        self._blocks = functools.lru_cache(2)(self._deal)
        self._block_order = functools.lru_cache(1)(self._shuffle)

    def _permutation(self, count: int, *key: int) -> NDArray[np.int64]:
        if self._seed is None:
            return np.arange(count)
        # NumPy promises that the output of RandomState never changes between releases.
        return np.random.RandomState([self._seed, *self._key, *key]).permutation(count)

    def _deal(self, lap: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
        """Returns the shards of each block in this lap, and the offsets at which the blocks start."""
        shards = self._permutation(len(self._sizes), lap)
        blocks = np.array_split(shards, -(-len(shards) // self.shards_per_block))
        return blocks, np.cumsum([0, *(self._sizes[block].sum() for block in blocks)])

    def _shuffle(self, lap: int, block: int) -> NDArray[np.int64]:
        """Returns a block's places in reading order. A place is an index into its shards laid end to end."""
        return self._permutation(self._sizes[self._blocks(lap)[0][block]].sum(), lap, block + 1)

    def _ids(self, shards: NDArray[np.int64], places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Turns places in a block of `shards` into sample ids. Doing so for a whole block would triple its memory."""
        firsts = np.cumsum(self._sizes[shards]) - self._sizes[shards]
        which = np.searchsorted(firsts, places, side="right") - 1
        return self._starts[shards[which]] + places - firsts[which]

    def _find(self, position: int) -> tuple[int, int, int]:
        """Returns the lap and the block that `position` falls in, and its offset in that block."""
        lap, offset = divmod(position, self.size)
        starts = self._blocks(lap)[1]
        block = int(np.searchsorted(starts, offset, side="right")) - 1
        return lap, block, offset - int(starts[block])

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the sample ids at the positions from `start` up to `stop`."""
        parts = [np.empty(0, np.int64)]
        while start < stop:
            lap, block, offset = self._find(start)
            places = self._block_order(lap, block)[offset : offset + stop - start]
            parts.append(self._ids(self._blocks(lap)[0][block], places))
            start += len(parts[-1])
        return np.concatenate(parts)

    def shards_at(self, position: int) -> NDArray[np.int64]:
        """Returns the shards of the block that `position` falls in."""
        lap, block, _ = self._find(position)
        return self._blocks(lap)[0][block]


def interleaved(shares: Sequence[int], count: int) -> list[int]:
    """Returns how many of the first `count` samples each stream gives. None of them falls as `count` grows."""
    taken, total = [], sum(shares)
    for share in shares:
        taken.append(count * share // total if total else 0)
        count -= taken[-1]
        total -= share
    return taken


class Mix:
    """Interleaves streams evenly, taking `shares[i]` samples from stream i in each epoch."""

    def __init__(self, streams: Sequence[StreamOrder], shares: Sequence[int], same_each_epoch: bool = False) -> None:
        self.streams = streams
        self.shares = shares
        self.same_each_epoch = same_each_epoch
        self.size = sum(shares)
        self._sequence: Sequence[int] = range(len(streams))  # The order in which a batch has the streams.

    def positions(self, epoch: int, offset: int) -> list[int]:
        """Returns how far each stream has been read when the mix is at `offset`."""
        laps = 0 if self.same_each_epoch else epoch
        return [part + laps * share for part, share in zip(interleaved(self.shares, offset), self.shares, strict=True)]

    def shares_at(self, epoch: int, offset: int) -> Sequence[int]:
        return self.shares

    def take(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the sample ids from `start` up to `stop`. Each stream's ids begin where the previous one's end."""
        first_ids = [0, *itertools.accumulate(stream.size for stream in self.streams)]
        starts, stops = self.positions(epoch, start), self.positions(epoch, stop)
        return np.concatenate([first_ids[n] + self.streams[n].take(starts[n], stops[n]) for n in self._sequence])


class Turn(NamedTuple):
    """From `cursor` on, the streams have these shares. They have had them for `samples`, since these `positions`."""

    cursor: Cursor
    samples: int
    positions: Sequence[int]
    shares: Sequence[int]


class ChangingMix(Mix):
    """A mix whose shares change at some batches. After a change, no sample is dropped at an epoch's end.

    `first_shares` and `turns` number the streams as the run does. `places` has the index of each among `streams`,
    or None if it is gone. `shares` and `size` stay those of `unchanged`.
    """

    def __init__(
        self,
        streams: Sequence[StreamOrder],
        unchanged: Mix,
        places: Sequence[int | None],
        first_shares: Sequence[int],
        turns: Sequence[Turn],
        batching: Batching,
    ) -> None:
        super().__init__(streams, unchanged.shares, unchanged.same_each_epoch)
        self._first = Mix([], first_shares, unchanged.same_each_epoch)
        self._places = places
        self._sequence = [place for place in places if place is not None]
        self._turns = turns
        self._batching = batching

    def _turn_at(self, cursor: Cursor) -> Turn | None:
        count = bisect.bisect_right(self._turns, cursor, key=lambda turn: turn.cursor)
        return self._turns[count - 1] if count else None

    def _by_place(self, values: Sequence[int]) -> list[int]:
        by_place = dict(zip(self._places, values, strict=False))
        return [by_place.get(place, 0) for place in range(len(self.streams))]

    def positions(self, epoch: int, offset: int) -> list[int]:
        if (turn := self._turn_at(Cursor(epoch, offset))) is None:
            return self._by_place(self._first.positions(epoch, offset))
        count = turn.samples + self._batching.samples_between(turn.cursor, Cursor(epoch, offset))
        return self._by_place([a + b for a, b in zip(turn.positions, interleaved(turn.shares, count), strict=True)])

    def shares_at(self, epoch: int, offset: int) -> Sequence[int]:
        return self._by_place((self._turn_at(Cursor(epoch, offset)) or self._first).shares)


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


def even_sample(mix: Mix, size: int, least: int = 0) -> Mix:
    """Returns a fixed sample of `size` for evaluation, in which each stream keeps its share.

    The first samples of a split would all come from its first documents. A stream whose share is below `least`
    samples gets that many, or all that it has, at the others' cost.
    """
    shares, floors = interleaved(mix.shares, size), [min(share, least) for share in mix.shares]
    if any(share < floor for share, floor in zip(shares, floors, strict=True)):
        beyond = [share - floor for share, floor in zip(mix.shares, floors, strict=True)]
        shares = [a + b for a, b in zip(floors, interleaved(beyond, max(size - sum(floors), 0)), strict=True)]
    streams = [_EvenSample(stream.size, share) for stream, share in zip(mix.streams, shares, strict=True)]
    return Mix(streams, shares, same_each_epoch=True)
