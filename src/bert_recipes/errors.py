"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the fix; commands print it alone and exit with status 2."""


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """Returns the valid name that `name` is most likely a misspelling of, if there is one."""
    by_lowercase = {candidate.lower(): candidate for candidate in sorted(valid)}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    return by_lowercase[matches[0]] if matches else None


def suggest(name: str, valid: Iterable[str], what: str = "keys") -> str:
    """Returns a sentence that gives the valid name nearest to `name`, or else all of them."""
    names = sorted(valid)
    if match := nearest(name, names):
        return f"Did you mean '{match}'?"
    return f"Valid {what}: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Shortens a library's exception to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


# torch raises a plain RuntimeError for the two faults below, so only its message tells them from others.


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def is_damaged_archive(error: BaseException) -> bool:
    return "PytorchStreamReader" in first_line(error)
