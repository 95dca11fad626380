"""Reads documents from CSV, TSV, Parquet and Arrow files."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.decoding import LONGEST_RECORD, record_lines, too_long
from bert_recipes.readers.records import find_column, no_column

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
NO_DELIMITER = "\x1f"
LINES_ABOVE_HEADER = 20
_ROWS_PER_BATCH = 256
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@dataclass(frozen=True)
class Table:
    path: Path
    encoding: str
    header: list[str]
    header_line: int  # Counted from 1. It is 0 for a table with no header.
    delimiter: str
    quoted: bool = True

    def __str__(self) -> str:
        header = f"its header on line {self.header_line}" if self.header_line else "no header"
        form = f"a table with {DELIMITERS.get(self.delimiter, 'one column')} and {header}"
        return form if self.quoted else f"{form}, whose quote marks are text"

    def lines(self) -> Iterator[str]:
        return itertools.islice(record_lines(self.path, self.encoding), self.header_line, None)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row with the number of the line that it starts on."""
        row_characters = 0

        def counted_lines() -> Iterator[str]:
            nonlocal row_characters
            for text in self.lines():
                row_characters += len(text)
                yield text.replace("\0", "")  # Python 3.10's reader stops at a NUL.

        csv.field_size_limit(LONGEST_RECORD)
        reader = csv.reader(
            counted_lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self.delimiter != "\t",
        )
        line = self.header_line + 1
        try:
            for row in reader:
                yield line, row
                line = self.header_line + reader.line_num + 1
                row_characters = 0
        except csv.Error as error:
            if row_characters > LONGEST_RECORD:
                raise too_long(f"{self.path}, line {line},") from None
            raise UserError(
                f"{self.path}, line {line}, has a quote mark that is not closed or not doubled ({error}). "
                'Put that cell in quotes, and write its own quote marks as "".'
            ) from None


def _has_bare_quotes(table: Table) -> bool:
    """Returns whether a TSV file's quote marks are plain text. Spreadsheets quote cells, and most scripts do not."""
    width = len(table.header)
    stray = False
    lines = 0
    whole = 0
    for line in filter(str.strip, table.lines()):
        cells = line.rstrip("\n").split("\t")
        is_whole = len(cells) == width or (len(cells) > width and not any(cells[width:]))
        stray = stray or (is_whole and any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells))
        lines += 1
        whole += is_whole
    if not stray or (width > 1 and whole == lines):
        return stray
    try:  # A quoted cell may hold line breaks, but not what are plainly further rows.
        swallowing = sum("\n" in cell and "\t" in cell for _, row in table.rows() for cell in row)
        return swallowing > 0 and whole > lines / 2
    except UserError:
        return True


def split_line(line: str, delimiter: str) -> list[str]:
    return next(
        csv.reader([line.replace("\0", "")[:100_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []
    )


def _cells(line: str, column: str) -> tuple[str, list[str]]:
    """Returns the delimiter that gives a cell named `column`, or else the most cells, and the line's cells."""
    splits = [(mark, split_line(line, mark)) for mark in DELIMITERS]
    return max(splits, key=lambda split: (find_column(split[1], column) is not None, len(split[1])))


def open_table(path: Path, encoding: str, column: str) -> Table | None:
    """Returns the table, whose header is the first line that names `column`, or None if the file is empty."""
    top = [_cells(line, column) for line in itertools.islice(record_lines(path, encoding), LINES_ABOVE_HEADER)]
    naming = [number for number, (_, cells) in enumerate(top) if find_column(cells, column) is not None]
    if not naming:
        filled = sorted((cells for _, cells in top if any(cells)), key=lambda cells: sum(map(bool, cells)) < 2)
        if filled:
            raise no_column(f"The header of {path}", filled[0], column)
        return None

    def heads_several_columns(number: int) -> bool:
        names = [*filter(None, top[number][1])]
        below = top[number + 1 : number + 2]
        fits = number == naming[0] or (bool(below) and len(below[0][1]) >= len(names))
        return len(names) > 1 and fits and (number == naming[0] or not any(map(str.isdigit, names)))

    number = next(filter(heads_several_columns, naming), naming[0])  # A title may be the column's name too.
    delimiter, header = top[number]
    return with_quoting(Table(path, encoding, header, number + 1, delimiter if len(header) > 1 else NO_DELIMITER))


def with_quoting(table: Table) -> Table:
    may_be_bare = table.delimiter == "\t" or ".tsv" in table.path.name.lower()
    return replace(table, quoted=not (may_be_bare and _has_bare_quotes(table)))


def read_table(path: Path, encoding: str, column: str) -> Iterator[str]:
    if (table := open_table(path, encoding, column)) is None:
        return
    header = table.header
    name = find_column(header, column)
    if header.count(str(name)) > 1:
        raise UserError(f"{path}, line {table.header_line}, has two columns named '{name}'. Rename one.")
    index = header.index(str(name))
    width = len(header)
    for line, row in table.rows():
        if not any(map(str.strip, row)) or row == header:  # Joined files repeat their header.
            yield ""
        elif len(row) == width > 1 and sorted(row) == sorted(header):
            raise UserError(f"{path}, line {line}, is a header with another order of columns. Split the file there.")
        elif len(row) <= index or any(map(str.strip, row[width:])):
            raise UserError(
                f"{path}, line {line}, has {len(row)} cell(s), and the header has {width}. "
                "Put cells that hold the delimiter or a line break in quotes, or remove the line."
            )
        else:
            yield row[index].strip()


def share_of_first_rows(path: Path, rows: int, is_parquet: bool) -> float:
    """Returns the part of a Parquet or Arrow file that its first rows take, going by the sizes of its row groups."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.memory_map(str(path)) as file:
            if is_parquet:
                metadata = parquet.read_metadata(file)
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                sizes = [(group.num_rows, group.total_byte_size) for group in groups]
            else:
                sizes = [(batch.num_rows, batch.nbytes) for batch in ipc.open_stream(file)]
    except (pyarrow.ArrowException, OSError) as error:
        raise _unreadable(path, error) from None
    row_ends, byte_ends = np.cumsum([(0, 0), *sizes], axis=0).T
    return float(np.interp(rows, row_ends, byte_ends) / byte_ends[-1])


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read: {first_line(error)}. Replace the file, or leave it out.")


def read_columnar(path: Path, column: str, is_parquet: bool) -> Iterator[str]:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            reader = parquet.ParquetFile(file, buffer_size=1 << 20) if is_parquet else ipc.open_stream(file)
            names = (reader.schema_arrow if is_parquet else reader.schema).names
            if (name := find_column(names, column)) is None:
                raise no_column(str(path), names, column)
            for batch in reader.iter_batches(_ROWS_PER_BATCH, columns=[name]) if is_parquet else reader:
                for value in batch.column(name).to_pylist():
                    if not isinstance(value, str | None):
                        raise UserError(f"{path} has {type(value).__name__} in '{name}', not text. See --text_column.")
                    yield value or ""
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise _unreadable(path, error) from None
