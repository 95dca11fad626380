"""Lines for the user, printed once per machine however many ranks run on it, and the progress bar below them."""

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TextIO

_CLEAR_LINE = "\r\x1b[K"
_NARROWEST_BAR, _WIDEST_BAR = 8, 30


class Message(NamedTuple):
    text: str
    is_notice: bool


_collected: ContextVar[list[Message] | None] = ContextVar("collected", default=None)
_held: ContextVar[list[str] | None] = ContextVar("held_notices", default=None)
_bar = ""  # What the terminal's last line shows.
_bar_lock = threading.RLock()
_output_error: OSError | None = None  # Why stdout could not be written.


def is_local_leader() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _write(text: str, stream: TextIO) -> None:
    """Writes, or else drops this and all later text. Ctrl-C also ends a `tee`, and the run must still get to save."""
    global _output_error
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        if stream is not sys.stderr:
            _output_error = error
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def take_output_error() -> OSError | None:
    """Returns why text for stdout has been dropped since the last call, if any has."""
    global _output_error
    error, _output_error = _output_error, None
    return error


def print_line(text: str, stream: TextIO) -> None:
    """Prints a line, above the progress bar if there is one."""
    if not _bar:
        return _write(f"{text}\n", stream)
    with _bar_lock:
        _write(_CLEAR_LINE, sys.stdout)
        _write(f"{text}\n", stream)
        _write(_bar, sys.stdout)


def say(text: str) -> None:
    if (collected := _collected.get()) is not None:
        collected.append(Message(text, is_notice=False))
    elif is_local_leader():
        print_line(text, sys.stdout)


def notice(text: str) -> None:
    """Tells the user that something is not taken as written, or may not be what they meant."""
    if (held := _held.get()) is not None:
        held.append(text)
    elif (collected := _collected.get()) is not None:
        collected.append(Message(text, is_notice=True))
    else:
        alert(text)


def alert(text: str) -> None:
    """Prints a notice at once, even where messages are collected. It is for the reason of a long wait."""
    if is_local_leader():
        print_line(f"notice: {text}", sys.stderr)


def show(messages: Iterable[Message]) -> None:
    for message in messages:
        (notice if message.is_notice else say)(message.text)


@contextlib.contextmanager
def collected_messages() -> Iterator[list[Message]]:
    """Puts the lines and notices of the block into the list that it yields, and prints none."""
    messages: list[Message] = []
    tokens = _collected.set(messages), _held.set(None)
    try:
        yield messages
    finally:
        _collected.reset(tokens[0])
        _held.reset(tokens[1])


@contextlib.contextmanager
def held_notices() -> Iterator[list[str]]:
    """Puts the notices of the block into the list that it yields. Other lines are printed."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def has_terminal() -> bool:
    return is_local_leader() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def draw_bar(share: float, before: str, after: str) -> None:
    """Redraws the terminal's last line, with a bar between two texts. The line never wraps."""
    global _bar
    columns = shutil.get_terminal_size().columns - 1
    width = min(columns - len(before) - len(after) - 4, _WIDEST_BAR)
    bar = f"[{'#' * int(share * width):<{width}}] " if width >= _NARROWEST_BAR else ""
    with _bar_lock:
        _bar = f"{before} {bar}{after}"[:columns]
        _write(_CLEAR_LINE + _bar, sys.stdout)


def end_bar() -> None:
    """Leaves the bar as an ordinary line."""
    global _bar
    with _bar_lock:
        if _bar:
            _write("\n", sys.stdout)
        _bar = ""


def amount(size: int) -> str:
    """Returns a number of bytes in the decimal units that disks are sold in."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} bytes"
