"""Writes the user's text into a model card so that no markup in it takes effect."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate


def literal(text: object) -> str:
    """Returns the text as inline code."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns a table whose rows each begin with a name."""
    named = [[literal(name).replace("|", r"\|"), *values] for name, *values in rows]
    return tabulate(named, header, "github", floatfmt=".4f", missingval="-")
