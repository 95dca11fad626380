"""Lines for the user, printed once per machine however many ranks run on it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

_held: ContextVar[list[str] | None] = ContextVar("held_notices", default=None)


def is_local_leader() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def print_line(text: str, stream: TextIO) -> None:
    """Ctrl-C also ends the `tee` that a run writes to, and the run must still get to save."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(message: str) -> None:
    if is_local_leader():
        print_line(message, sys.stdout)


def notice(message: str) -> None:
    """Tells the user that something is not taken as written, or may not be what they meant."""
    if (held := _held.get()) is not None:
        held.append(message)
    elif is_local_leader():
        print_line(f"notice: {message}", sys.stderr)


@contextlib.contextmanager
def held_notices() -> Iterator[list[str]]:
    """Within this, notices go into the list that it yields, and are not printed."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def amount(size: int) -> str:
    """Returns a number of bytes in the decimal units that disks are sold in."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} bytes"
