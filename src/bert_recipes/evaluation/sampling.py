"""Fixed samples of the data, which are the same on every machine and use no global random state."""

import hashlib
import heapq
import random
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def spread_numbers(count: int, limit: int | None) -> list[int]:
    """Returns one number from each of `limit` equal parts of `range(count)`, or all of them if they are no more.

    The place within a part varies, since a fixed stride would see one class only in a file whose labels alternate.
    """
    if limit is None or count <= limit:
        return list(range(count))
    rng = random.Random(0)
    bounds = [(part * count // limit, (part + 1) * count // limit) for part in range(limit)]
    return [start + int(rng.random() * (stop - start)) for start, stop in bounds]


def sample_in_one_pass(items: Iterable[T], limit: int | None) -> list[T]:
    """Returns a uniform sample in the items' order, and never holds more than `limit` of them."""
    if limit is None:
        return list(items)
    rng = random.Random(0)
    kept = heapq.nsmallest(limit, enumerate(items), key=lambda _: rng.random())
    return [item for _, item in sorted(kept, key=lambda entry: entry[0])]


def draw(*keys: object) -> float:
    """Returns a number from 0 to 1 that looks random, and depends on the keys' text alone."""
    digest = hashlib.blake2b(repr(keys).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "big") / 2**64
