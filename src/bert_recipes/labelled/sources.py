"""Reads labelled data from a hub data set, or from a file with the reader that suits it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.config.finetuning import check_encoding
from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.labelled.cells import text_of
from bert_recipes.labelled.columns import Usual, Wanted, choose_columns
from bert_recipes.labelled.conll import read_conll
from bert_recipes.labelled.delimited import cells_of, read_delimited, table_with_header
from bert_recipes.labelled.rows import NoRows, Sheet, pick
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.files import file_kind
from bert_recipes.readers.records import json_records, storable
from bert_recipes.readers.sources import VALIDATION_NAMES


def read_file(name: str, encoding: str, wanted: Wanted) -> Sheet:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is no file. Give a CSV, TSV, JSON Lines, Parquet or CoNLL file on this machine.")
    kind = file_kind(path)
    if kind in ("Parquet", "Arrow"):
        sheet = _read_columnar(path, kind, wanted)
    elif kind == "json":
        sheet = _read_json(path, encoding, wanted)
    elif wanted.tagging and not _has_a_sentence_a_row(path, encoding, wanted):
        sheet = read_conll(path, encoding, wanted)
    elif ".conll" in path.name.lower() and not wanted.tagging:
        raise UserError(f"{name} has a tag for each word. Use the recipe finetuning/token-classification for it.")
    else:
        sheet = read_delimited(path, encoding, wanted)
    if not sheet.rows:
        raise NoRows(name)
    return sheet


def read_texts(
    name: str, encoding: str, column: str | None, pair_column: str | None, usual: Usual | None = None
) -> list[tuple[str, ...]]:
    """Returns the inputs for prediction: a plain file's lines, or a table's texts or pairs."""
    check_encoding(encoding)
    path = Path(name).expanduser()
    wanted = Wanted(column, pair_column, unlabelled=True, text_setting="--text_column ", usual=usual)
    if path.is_file() and file_kind(path) in ("text", None) and not wanted.named:
        table = table_with_header(path, encoding, wanted)
        if not (table and table.delimiter == "\t"):
            return [(line.strip(),) for line in record_lines(path, encoding) if line.strip()]
    rows = read_file(name, encoding, wanted).rows
    if usual and usual.seconds:  # An answer's offsets count the white space of its context.
        return [(text_of(row.texts[0], row.where), storable(str(row.texts[1] or ""))) for row in rows]
    return [tuple(text_of(text, row.where) for text in row.texts) for row in rows]


def _has_a_sentence_a_row(path: Path, encoding: str, wanted: Wanted) -> bool:
    if wanted.by_position or not (table := table_with_header(path, encoding, wanted)):
        return False
    tags = table.header.index(choose_columns(str(path), table.header, wanted).labels[0])
    return any(row and (" " in row[tags].strip() or row[tags].startswith("[")) for _, row in cells_of(table))


def _read_json(path: Path, encoding: str, wanted: Wanted) -> Sheet:
    stored = json_records(path, encoding, wanted.text or "text")
    records = list(wanted.usual.flattened(stored) if wanted.usual else stored)
    if not records:
        raise NoRows(path)
    where, first = records[0]
    if not isinstance(first, dict):
        raise UserError(f'{where} has no JSON object. Each row must look like {{"text": "...", "label": "..."}}.')
    if not (wanted.usual and wanted.usual.optional):
        columns = choose_columns(str(path), [*first], wanted)
        return Sheet(str(path), "JSON", columns, pick(records, columns))
    # Any row may be the first to have an optional key, and any may lack it.
    names = dict.fromkeys(name for _, record in records if isinstance(record, dict) for name in record)
    columns = choose_columns(str(path), [*names], wanted)
    absent = dict.fromkeys(columns.labels[len(wanted.usual.labels[:1]) :])
    records = [(where, absent | record if isinstance(record, dict) else record) for where, record in records]
    return Sheet(str(path), "JSON", columns, pick(records, columns))


def _from_arrow(name: str, form: str, table: Any, features: Any, wanted: Wanted) -> Sheet:
    columns = choose_columns(name, table.column_names, wanted)
    values = table.select([*columns.texts, *columns.labels]).to_pylist()
    rows = pick(((f"{name}, row {number},", row) for number, row in enumerate(values, 1)), columns)
    feature = features.get(columns.labels[0]) if len(columns.labels) == 1 else None
    if hasattr(feature, "names") and (bare := sum(row.labels[0] == -1 for row in rows)):  # The hub's mark for none.
        if bare == len(rows):
            raise UserError(f"{name} has no labels, as is usual for a test split. Use another.")
        notice(f"{bare:,} row(s) of {name} are marked as having no label, and are left out.")
        rows = [row for row in rows if row.labels[0] != -1]
    return Sheet(name, form, columns, rows, getattr(getattr(feature, "feature", feature), "names", []))


def _read_columnar(path: Path, kind: str, wanted: Wanted) -> Sheet:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            table = parquet.read_table(file) if kind == "Parquet" else ipc.open_stream(file).read_all()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Replace the file.") from None
    features = {}
    if b"huggingface" in (table.schema.metadata or {}):  # It has the names of the classes.
        import datasets

        features = datasets.Features.from_arrow_schema(table.schema)
    return _from_arrow(str(path), kind, table, features, wanted)


def read_hub(name: str, subset: str | None, splits: Sequence[str], wanted: Wanted, validation: bool) -> list[Sheet]:
    """Returns a sheet for each of `splits`, followed by the data set's own validation splits if `validation`."""
    import datasets

    try:
        is_saved = Path(name, "dataset_dict.json").exists() and not subset
        loaded = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, subset)
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        raise UserError(
            f"'{name}' cannot be opened as a data set: {first_line(error)}. "
            "Check dataset and data_subset, and that the hub can be reached."
        ) from None
    for split in splits:
        if split not in loaded:
            raise UserError(f"{name} has no split '{split}'. {suggest(split, map(str, loaded), 'splits')}")
    own = [split for split in loaded if validation and split.partition("_")[0] in VALIDATION_NAMES]
    chosen = [(f"{name} ({split})", loaded[split].with_format("arrow")) for split in [*splits, *own]]
    return [_from_arrow(title, "a data set", rows[:], rows.features, wanted) for title, rows in chosen]
