"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the fix; commands print it alone and exit with status 2."""


def suggest(name: str, valid: Iterable[str], what: str = "keys") -> str:
    """A sentence that gives the valid name nearest to `name`, or else all of them."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7):
        return f"Did you mean '{nearest[0]}'?"
    return f"Valid {what}: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """A library's exception, shortened to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
