"""The files that the stages hand on. Each is written whole or not at all, and the same input gives the same bytes."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from bert_recipes.durable import replacing, temporary_for

Record = dict[str, Any]
ENDING = ".jsonl.gz"
_OTHER_LINE_BREAKS = ("\x85", "\u2028", "\u2029")  # Some readers of JSON Lines end a line at these.


def _line(record: Record) -> bytes:
    line = json.dumps(record, ensure_ascii=False)
    for mark in _OTHER_LINE_BREAKS:
        line = line.replace(mark, f"\\u{ord(mark):04x}")
    return f"{line}\n".encode(errors="replace")


@contextlib.contextmanager
def writing(path: Path, level: int = 1) -> Iterator[Callable[[Record], object]]:
    """Gives a function that adds a record. `level` is gzip's."""
    with replacing(path, temporary_for(path)) as file, xopen(file, "wb", level, threads=0, format="gz") as packed:
        yield lambda record: packed.write(_line(record))


def records_in(path: Path) -> Iterator[Record]:
    with xopen(path, "rb", threads=0) as lines:
        yield from map(json.loads, lines)


def save_array(path: Path, values: NDArray[Any]) -> None:
    with replacing(path, temporary_for(path)) as file:
        np.save(file, values)
