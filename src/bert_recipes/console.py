"""Lines for the user, printed once per machine however many ranks run on it."""

import os
import sys
from pathlib import Path
from typing import TextIO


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
    """Something is not taken as written, or may not be what the user meant."""
    if is_local_leader():
        print_line(f"notice: {message}", sys.stderr)


def amount(size: int) -> str:
    """Bytes, in the decimal units that disks are sold in."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} bytes"
