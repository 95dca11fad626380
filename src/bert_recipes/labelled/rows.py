"""Defines the rows and sheets that every source of labelled data is read into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Columns
from bert_recipes.readers.records import find_column


class NoRows(UserError):
    def __init__(self, file: object) -> None:
        super().__init__(f"{file} has no rows. Give a file with a text and a label in each.")


@dataclass(slots=True)
class Row:
    where: str  # Such as "train.csv, line 7,".
    texts: list[Any]
    labels: list[Any]  # A cell for each label column, as the file has it.


@dataclass
class Sheet:
    name: str
    form: str  # How it was read, for the user to check.
    columns: Columns
    rows: list[Row]
    label_names: list[str] = field(default_factory=list)  # The source's own, which its numbers stand for.
    delimiter: str = ""  # A table has one. In other formats, a number and a text differ by their type.
    lines: int | None = None  # Those of a text file.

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
