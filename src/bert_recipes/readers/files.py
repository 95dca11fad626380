"""Chooses the reader for a file of documents."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bert_recipes.console import held_notices
from bert_recipes.errors import UserError
from bert_recipes.readers import plain, records
from bert_recipes.readers.decoding import PACKED_ENDINGS, line_count
from bert_recipes.readers.hdf5 import Framed, read_hdf5
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.tables import Table, is_spreadsheet, open_table

Document = str | Framed
READABLE = "text, .jsonl, .json, .csv, .tsv or .fasta (also as .gz, .bz2, .xz or .zst), .xlsx, .parquet, or .hdf5"
_LARGEST_COUNTED = 200_000_000  # Bytes. Counting lines takes another pass, even where a trial reads only the start.
_PACKABLE = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas"), "FASTA"),
}
_BINARY = {
    ".xlsx": "table",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    **dict.fromkeys((".hdf5", ".h5", ".hdf"), "HDF5"),
}


def unpacked_name(path: Path) -> Path:
    """Returns a file's name in lower case, without an ending such as .gz."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in PACKED_ENDINGS else name


def file_kind(path: Path, named: bool = False) -> str | None:
    """Returns the format that a file's name shows, or None. Any other file is text if the user has `named` it."""
    name = unpacked_name(path)
    is_text = named or re.fullmatch(r"wiki_\d+", name.name)
    return _PACKABLE.get(name.suffix) or _BINARY.get(path.suffix.lower()) or ("text" if is_text else None)


def content_kind(path: Path, options: ReadOptions) -> str:
    """Returns a file's format. It looks inside if the suffix says nothing, as with WikiExtractor's JSON files."""
    kind = str(file_kind(path, named=True))
    is_unclear = kind == "text" and unpacked_name(path).suffix not in _PACKABLE
    return "json" if is_unclear and records.first_characters(path, options) == '{"' else kind


def check_table_settings(files: Iterable[Path], options: ReadOptions) -> None:
    """Refuses a setting for tables that none of the files can use. A labelled .txt file may be a table."""
    kinds = {"sheet" if is_spreadsheet(file) else file_kind(file, named=True) for file in files}
    serves = {"sheet": {"sheet"}, "header_line": {"sheet", "table", "text"}}
    for name, value in options.table_settings.items():
        if not kinds & serves.get(name, {"table", "text"}):
            raise UserError(f"{options.setting(name, value)} has no effect on files of this format. Leave it out.")


def _open_table(path: Path, options: ReadOptions) -> Table:
    return open_table(path, options, lambda cells: records.find_column(cells, options.text_column) is not None)


def _read_table(path: Path, options: ReadOptions) -> Iterator[str]:
    table, column = _open_table(path, options), options.text_column
    if not table.first:
        return
    if column.isdecimal() and not "".join(table.first).isdecimal():  # pandas names its columns 0, 1 and so on.
        table.require_stated_header()
    names = table.first if options.header_line is None else table.header
    advice = " If the file has no header, give the column's number and --header_line 0."
    index = names.index(records.column_in(f"The header of {path}", names, column, advice))
    yield from (cells[index].strip() if cells else "" for _, cells in table.rows(index + 1))


def describe(path: Path, options: ReadOptions) -> str:
    def with_lines(form: object) -> str:
        is_counted = not is_spreadsheet(path) and path.stat().st_size <= _LARGEST_COUNTED
        return f"{line_count(path, options):,} lines, {form}" if is_counted else str(form)

    match content_kind(path, options):
        case "text":
            return with_lines(plain.LAYOUTS[plain.layout_of(path, options)])
        case "json":
            return "a JSON array" if records.first_characters(path, options).startswith("[") else "JSON Lines"
        case "table":
            with held_notices():
                return with_lines(_open_table(path, options))
        case other:
            return other


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    match content_kind(path, options):
        case "text":
            return plain.read_plain(path, options)
        case "json":
            return records.read_json(path, options)
        case "table":
            return _read_table(path, options)
        case "FASTA":
            return plain.read_fasta(path, options)
        case "HDF5":
            return read_hdf5(path)
        case other:
            return records.read_columnar(path, options.text_column, is_parquet=other == "Parquet")
