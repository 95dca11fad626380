"""Reads labelled data from a hub data set, or from a file with the reader that suits it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.config.finetuning import check_encoding
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.labelled.annotations import from_annotation_tool, is_fasttext, read_fasttext, spans_to_tags
from bert_recipes.labelled.cells import text_of
from bert_recipes.labelled.columns import Usual, Wanted, choose_columns, count_found
from bert_recipes.labelled.conll import read_conll
from bert_recipes.labelled.delimited import cells_of, labelled_table, read_delimited
from bert_recipes.labelled.rows import NoRows, Sheet, pick
from bert_recipes.readers.decoding import line_count, record_lines
from bert_recipes.readers.files import check_table_settings, content_kind, file_kind
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.plain import read_fasta
from bert_recipes.readers.records import json_records, open_columnar, storable
from bert_recipes.readers.sources import VALIDATION_NAMES
from bert_recipes.readers.tables import ROWS_SEARCHED, Table, is_spreadsheet, split_line


def _starts_with_names(path: Path, options: ReadOptions, wanted: Wanted) -> bool:
    """Only titles may stand above a header of words and tags. Further down, `word` and `pos` are a word and its tag."""
    top = [*itertools.islice(record_lines(path, options), ROWS_SEARCHED)]
    firsts = {mark: next((line for line in top if mark in line), "") for mark in DELIMITERS.values()}
    return any(count_found(split_line(line, mark), wanted)[0] for mark, line in firsts.items())


def _read_lines(path: Path, options: ReadOptions, wanted: Wanted) -> Sheet:
    """Reads a table, or a text file in one of the formats with a text or a word on each line."""
    is_conll = ".conll" in path.name.lower()
    if is_conll and not wanted.tagging:
        raise UserError(f"{path} has a tag for each word. Use the recipe finetuning/token-classification for it.")
    is_table = file_kind(path) == "table"
    if not (is_table or wanted.tagging or wanted.usual) and is_fasttext(path, options):
        return read_fasttext(path, options, wanted)
    if not wanted.tagging:
        return read_delimited(labelled_table(path, options, wanted), wanted)
    if not (is_table or options.header_line or _starts_with_names(path, options, wanted)):
        return read_conll(path, options, wanted, None)
    table = labelled_table(path, options, wanted)
    if table.header_line and not wanted.by_position and _has_a_sentence_a_row(table, wanted):
        return read_delimited(table, wanted)
    return read_conll(path, options, wanted, table if table.header_line or is_spreadsheet(path) else None)


def read_file(name: str, options: ReadOptions, wanted: Wanted) -> Sheet:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is no file. Give a CSV, TSV, .xlsx, JSON, Parquet or CoNLL file on this machine.")
    kind = content_kind(path, options)
    if kind in ("Parquet", "Arrow"):
        sheet = _read_columnar(path, kind, wanted)
    else:
        sheet = _read_json(path, options, wanted) if kind == "json" else _read_lines(path, options, wanted)
        sheet.lines = None if is_spreadsheet(path) else line_count(path, options)
    if not sheet.rows:
        raise NoRows(name)
    if wanted.tagging:
        spans_to_tags(sheet)
    return sheet


def read_texts(
    name: str, options: ReadOptions, column: str | None, pair_column: str | None, usual: Usual | None = None
) -> list[tuple[str, ...]]:
    """Returns the inputs for prediction: a plain file's lines, or a table's texts or pairs."""
    check_encoding(options.encoding)
    path = Path(name).expanduser()
    check_table_settings([path], options)
    wanted = Wanted(column, pair_column, unlabelled=True, text_setting="--text_column ", usual=usual)
    if path.is_file() and file_kind(path) == "FASTA" and not wanted.named:
        return [(sequence,) for sequence in read_fasta(path, options)]
    if path.is_file() and content_kind(path, options) == "text" and not (wanted.named or options.table_settings):
        lines = [line for line in record_lines(path, options) if line.strip()]
        has_header = bool(lines) and "\t" in lines[0] and count_found(split_line(lines[0], "\t"), wanted)[0]
        if not has_header and not is_fasttext(path, options):
            say(f"inputs: {name}, {len(lines):,} rows ({line_count(path, options):,} lines, a text a line)")
            return [(line.strip(),) for line in lines]
    sheet = read_file(name, options, wanted)
    say(f"inputs: {sheet}")
    if usual and usual.seconds:  # An answer's offsets count the white space of its context.
        return [(text_of(row.texts[0], row.where), storable(str(row.texts[1] or ""))) for row in sheet.rows]
    return [tuple(text_of(text, row.where) for text in row.texts) for row in sheet.rows]


def _has_a_sentence_a_row(table: Table, wanted: Wanted) -> bool:
    tags = table.header.index(choose_columns(str(table.path), table.header, wanted).labels[0])
    return any(row and (" " in row[tags].strip() or row[tags].startswith("[")) for _, row in cells_of(table))


def _read_json(path: Path, options: ReadOptions, wanted: Wanted) -> Sheet:
    stored = json_records(path, options, wanted.text or "text")
    records = list(wanted.usual.flattened(stored) if wanted.usual else stored)
    if not records:
        raise NoRows(path)
    form, records = from_annotation_tool(records, wanted)
    where, first = records[0]
    if not isinstance(first, dict):
        raise UserError(f'{where} has no JSON object. Each row must look like {{"text": "...", "label": "..."}}.')
    if not (wanted.usual and wanted.usual.optional):
        columns = choose_columns(str(path), [*first], wanted)
        return Sheet(str(path), form, columns, pick(records, columns))
    # Any row may be the first to have an optional key, and any may lack it.
    names = dict.fromkeys(name for _, record in records if isinstance(record, dict) for name in record)
    columns = choose_columns(str(path), [*names], wanted)
    absent = dict.fromkeys(columns.labels[len(wanted.usual.labels[:1]) :])
    records = [(where, absent | record if isinstance(record, dict) else record) for where, record in records]
    return Sheet(str(path), form, columns, pick(records, columns))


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
    with open_columnar(path, kind == "Parquet") as reader:
        table = reader.read() if kind == "Parquet" else reader.read_all()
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
