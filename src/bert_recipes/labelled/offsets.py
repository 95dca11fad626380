"""Finds how a file's offsets count its texts. Browsers count an emoji twice, and Windows a line break."""

import bisect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

Place = Callable[[str, int], int]  # From a text and a file's offset in it to that of Python. It is -1 if there is none.

_ASTRAL = "[\U00010000-\U0010ffff]"


def _counting(twice: str) -> Place:
    pattern = re.compile(twice)

    def place(text: str, offset: int) -> int:
        halves = [found.start() + 1 + number for number, found in enumerate(pattern.finditer(text))]
        before = bisect.bisect_left(halves, offset)
        return -1 if offset in halves[before : before + 1] and text[offset - before - 1] != "\n" else offset - before

    return place


def _with_crlf_as_one(text: str, offset: int) -> int:
    breaks = (found.start() - number for number, found in enumerate(re.finditer("\r\n", text)))
    return offset + sum(1 for _ in itertools.takewhile(lambda place: place < offset, breaks))


def _in_bytes(text: str, offset: int) -> int:
    before = text.encode()[: max(offset, 0)].decode(errors="ignore")
    return len(before) if len(before.encode()) == offset else -1


# A table's cell has lost its carriage returns when it is read, and an annotation tool may have dropped JSON's.
COUNTINGS: Mapping[str, Place] = {
    "characters": lambda text, offset: offset,
    "utf-16": _counting(_ASTRAL),
    "crlf": _counting("(?<!\r)\n"),
    "utf-16-crlf": _counting(f"{_ASTRAL}|(?<!\r)\n"),
    "lf": _with_crlf_as_one,
    "utf-8": _in_bytes,
}


def distinct_countings(offsets: Sequence[tuple[str, int]]) -> dict[str, list[int]]:
    """Returns the places of these texts' offsets by each counting, less those that give what an earlier one does."""
    found: dict[str, list[int]] = {}
    for name, place in COUNTINGS.items():
        if (places := [place(text, offset) for text, offset in offsets]) not in found.values():
            found[name] = places
    return found
