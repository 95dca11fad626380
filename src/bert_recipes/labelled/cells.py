"""Parses a cell as a text, a label, a number or a list, however the file happened to spell it."""

import ast
import contextlib
import functools
import math
import re
import unicodedata
from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.readers.records import storable

NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_QUOTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_MISSING = ("", "nan", "null", "<na>")


def text_of(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{where} has a {type(value).__name__} where its text should be. Check text_column and task.")
    return "" if value is None else storable(str(value)).strip()


def number_of(label: str, decimal_comma: bool = False) -> float | None:
    if not NUMBER.fullmatch(label) or ("," in label and not decimal_comma):
        return None
    return number if math.isfinite(number := float(label.replace(",", "."))) else None


def label_of(value: Any, where: str, decimal_comma: bool = False) -> str:
    """Returns the cell's label, or "" if it has none. `1`, `1.0` and ` 1` are one label, as are `true` and `TRUE`."""
    if isinstance(value, list | dict):
        raise UserError(f"{where} has a {type(value).__name__} where one label should be. Check problem_type and task.")
    return _label("" if value is None else str(value), decimal_comma)


@functools.lru_cache(1 << 12)  # A tagged file repeats a few labels for each of its words.
def _label(cell: str, decimal_comma: bool) -> str:
    label = unicodedata.normalize("NFC", storable(cell)).strip()
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)" + (r"([.,]0*)?" if decimal_comma else r"(\.0*)?"), label):
        return str(int(re.split("[.,]", label)[0]))
    return label.lower() if label.lower() in ("true", "false") else "" if label.lower() in _MISSING else label


def list_of(value: Any, of_labels: bool = False) -> list[Any] | None:
    """Returns the list that a cell holds or spells as JSON, Python or NumPy does, or None. Labels need no quotes."""
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] not in ("[]", "()", "{}"):
        return None
    inside = text[1:-1]
    if not _QUOTED_ITEM.sub("", inside).strip(", \n"):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in _QUOTED_ITEM.findall(inside)]
    if all(map(NUMBER.fullmatch, numbers := inside.replace(",", " ").split())):
        return numbers
    return inside.split(",") if of_labels and text[0] == "[" else None
