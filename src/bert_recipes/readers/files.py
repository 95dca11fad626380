"""Chooses the reader for a file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bert_recipes.readers import plain, records, tables
from bert_recipes.readers.decoding import PACKED_ENDINGS
from bert_recipes.readers.hdf5 import Framed, read_hdf5

Document = str | Framed
READABLE = ".txt, .jsonl, .json, .csv or .tsv (also as .gz, .bz2, .xz or .zst), .parquet, or .hdf5"
_PACKABLE = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
}
_BINARY = {".parquet": "Parquet", ".arrow": "Arrow", **dict.fromkeys((".hdf5", ".h5", ".hdf"), "HDF5")}


@dataclass(frozen=True)
class ReadOptions:
    documents: str = "auto"
    text_column: str = "text"
    encoding: str = "utf-8"


def _unpacked_name(path: Path) -> Path:
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in PACKED_ENDINGS else name


def file_kind(path: Path, named: bool = False) -> str | None:
    """Returns the format that a file's name shows, or None. With no suffix it is text if the user has `named` it."""
    name = _unpacked_name(path)
    if re.fullmatch(r"wiki_\d+", name.name) or (named and not name.suffix):
        return "text"
    return _PACKABLE.get(name.suffix) or _BINARY.get(path.suffix.lower())


def content_kind(path: Path, options: ReadOptions) -> str:
    """Returns a file's format. With no suffix it looks inside, as WikiExtractor names text and JSON files alike."""
    if not _unpacked_name(path).suffix and records.first_characters(path, options.encoding) == '{"':
        return "json"
    return str(file_kind(path, named=True))


def describe(path: Path, options: ReadOptions) -> str:
    match content_kind(path, options):
        case "text":
            return plain.LAYOUTS[plain.layout_of(path, options.encoding, options.documents)]
        case "json":
            return "a JSON array" if records.is_array(path, options.encoding) else "JSON Lines"
        case "table":
            return str(tables.open_table(path, options.encoding, options.text_column))
        case other:
            return other


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    match content_kind(path, options):
        case "text":
            return plain.read_plain(path, options.encoding, options.documents)
        case "json":
            return records.read_json(path, options.encoding, options.text_column)
        case "table":
            return tables.read_table(path, options.encoding, options.text_column)
        case "HDF5":
            return read_hdf5(path)
        case other:
            return tables.read_columnar(path, options.text_column, is_parquet=other == "Parquet")
