"""Holds what the user has stated about how files are read."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.errors import UserError

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|"}
TABLE_SETTINGS = ("delimiter", "header_line", "quotes", "sheet")


@dataclass(frozen=True)
class ReadOptions:
    documents: str = "auto"
    text_column: str = "text"
    encoding: str = "utf-8"
    delimiter: str | None = field(default=None, repr=False)  # A key of `DELIMITERS`.
    header_line: int | None = field(default=None, repr=False)  # Counted from 1. With 0, there is no header.
    quotes: str | None = field(default=None, repr=False)  # `csv` or `text`.
    sheet: str | None = field(default=None, repr=False)
    from_recipe: bool = field(default=False, repr=False)

    @property
    def table_settings(self) -> dict[str, object]:
        """Those of the settings for tables that are stated."""
        return {name: getattr(self, name) for name in TABLE_SETTINGS if getattr(self, name) is not None}

    def setting(self, name: str, value: object) -> str:
        """Spells a setting as this user writes it: as a recipe's key, or as a flag."""
        return f"{name}={value}" if self.from_recipe else f"--{name} {value}"

    def doubt(self, subject: str, name: str, readings: dict[Any, str]) -> UserError:
        """Returns the error that names each reading of a file, with the value of the setting that chooses it."""
        choices = ", or ".join(f"{reading} ({self.setting(name, value)})" for value, reading in readings.items())
        return UserError(f"{subject} {choices}. Set one.")

    def __str__(self) -> str:
        """Conversions store this text to recognise their inputs, so a setting that is not stated must add nothing."""
        return f"{self!r}{self.table_settings or ''}"


@contextlib.contextmanager
def without_settings(source: str, fields: str = "`text`") -> Iterator[None]:
    """Adds advice that works to an error that advises a setting, for a `source` of files that takes none."""
    try:
        yield
    except UserError as error:
        if not re.search(r".--|[a-z]=", str(error)):
            raise
        fix = f"That setting is not for {source}, so save the file as UTF-8 text, or as JSON Lines with {fields}."
        raise UserError(f"{error} {fix}") from None
