"""Lines for the user, printed once per machine however many ranks run on it."""

import os
import sys


def is_local_leader() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def say(message: str) -> None:
    if is_local_leader():
        print(message, flush=True)


def notice(message: str) -> None:
    """Something is not taken as written, or may not be what the user meant."""
    if is_local_leader():
        print(f"notice: {message}", file=sys.stderr, flush=True)


def amount(size: int) -> str:
    """Bytes, in the decimal units that disks are sold in."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} bytes"
