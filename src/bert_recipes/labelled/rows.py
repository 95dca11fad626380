"""Defines the rows and sheets that every source of labelled data is read into, and parses their cells.

A cell is read as a text, a label, a number or a list, however the file happened to spell it.
"""

import ast
import contextlib
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Columns
from bert_recipes.readers.records import find_column, storable

NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_QUOTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_VERDICTS = {**dict.fromkeys(("1", "true", "yes"), 1.0), **dict.fromkeys(("0", "-1", "false", "no"), 0.0)}
FASTTEXT = "__label__"
_MISSING = ("", "nan", "null", "<na>")


class NoRows(UserError):
    def __init__(self, file: object) -> None:
        super().__init__(f"{file} has no rows. Give a file with a text and a label in each.")


@dataclass(slots=True)
class Row:
    where: str  # Such as "train.csv, line 7,".
    texts: list[Any]
    labels: list[Any]  # A cell for each label column, as the file has it.
    spaces: list[bool] | None = None  # Whether one follows each tagged word, where the file tells.


@dataclass
class Sheet:
    name: str
    form: str  # How it was read, for the user to check.
    columns: Columns
    rows: list[Row]
    label_names: list[str] = field(default_factory=list)  # The source's own, which its numbers stand for.
    delimiter: str = ""  # A table has one. In other formats, a number and a text differ by their type.
    lines: int | None = None  # Those of a text file.
    verdicts: list[str] = field(default_factory=list)  # Columns that are not read, and hold only yes and no.

    @property
    def decimal_comma(self) -> bool:
        return self.delimiter not in ("", ",")

    def __str__(self) -> str:
        lines = "" if self.lines is None else f"{self.lines:,} lines, "
        return f"{self.name}, {len(self.rows):,} rows ({lines}{self.form}; {self.columns})"


def pick(records: Iterable[tuple[str, Any]], columns: Columns) -> list[Row]:
    def cell(where: str, record: Any, name: str) -> Any:
        if not isinstance(record, Mapping):
            raise UserError(f'{where} is not a JSON object. Each must look like {{"{columns.texts[0]}": "..."}}.')
        if (key := name if name in record else find_column(record, name)) is None:
            raise UserError(f"{where} has no '{name}', only {', '.join(record)[:200]}. Add it, or remove the row.")
        return record[key]

    return [
        Row(where, *([cell(where, record, name) for name in names] for names in (columns.texts, columns.labels)))
        for where, record in records
    ]


def verdict_columns(records: Sequence[tuple[str, Any]], columns: Columns) -> list[str]:
    """Returns the columns beside these that say yes in some rows and no in all others."""
    rows = [record for _, record in records if isinstance(record, Mapping)]
    spare = [name for row in rows[:1] for name in row if name not in ("", *columns.texts, *columns.labels)]

    def says(name: str) -> set[float | None]:
        return {verdict_of(row.get(name)) for row in rows}

    return [name for name in spare if verdict_of(rows[0][name]) is not None and says(name) == {0, 1}]


def verdict_of(cell: Any) -> float | None:
    number = number_of(word := str(cell).strip().lower(), decimal_comma=True)
    return _VERDICTS.get(word if number is None else f"{number:g}")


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


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "array" and node.args:
        return _literal(node.args[0])
    if isinstance(node, ast.List | ast.Tuple):
        return [*map(_literal, node.elts)]
    if isinstance(node, ast.Dict):
        return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True) if key}
    return ast.literal_eval(node)


def structure_of(cell: Any) -> Any:
    """Returns the list or the object that a cell spells as JSON or as pandas does. Any other cell stays as it is."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    if _QUOTED_ITEM.search(cell) and not _QUOTED_ITEM.sub("", cell).strip("[] \n"):  # NumPy writes no commas.
        return list_of(cell) or cell
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _literal(ast.parse(cell.strip().replace("}\n {", "}, {"), mode="eval").body)
    return cell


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
