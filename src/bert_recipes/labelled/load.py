"""Loads labelled data from files or a hub data set, each with the reader that suits it.

`load_sheets` gives a fine-tuning run's training sheet, and then those for evaluation.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.console import held_notices, notice, say
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.labelled.annotations import from_annotation_tool, is_fasttext, read_fasttext
from bert_recipes.labelled.cells import join_sentences, plain_labels
from bert_recipes.labelled.character_spans import spans_to_tags
from bert_recipes.labelled.columns import NO_COLUMN, ColumnSpec, DefaultColumns, choose_columns, count_found
from bert_recipes.labelled.conll import read_conll
from bert_recipes.labelled.delimited import cells_of, labelled_table, read_delimited
from bert_recipes.labelled.options import LabelledOptions, check_encoding
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import NoRows, Row, Sheet, label_of, number_of, pick, text_of, verdict_columns
from bert_recipes.options import as_list
from bert_recipes.paths import check_file, path_or_hub_id
from bert_recipes.readers.decoding import line_count, record_lines
from bert_recipes.readers.files import check_table_settings, content_kind, file_kind
from bert_recipes.readers.inputs import VALIDATION_NAMES
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.plain import read_fasta
from bert_recipes.readers.records import json_records, open_columnar, storable
from bert_recipes.readers.tables import ROWS_SEARCHED, Table, is_spreadsheet, split_line

_HELD_OUT = 0.1
_BLOCKS = 3
_LONGEST_USUAL_SENTENCE = 100  # Words. Longer runs of lines are a table of texts with a stray empty line.
_FEWEST_ROWS_SUMMED = 10  # Among fewer, a label may be such a sum by chance.


def _starts_with_names(path: Path, options: ReadOptions, spec: ColumnSpec) -> bool:
    """Returns whether a header opens the file, below any titles. Further on, `word` and `pos` are a word and a tag."""
    top = [*itertools.islice(record_lines(path, options), ROWS_SEARCHED)]
    firsts = {mark: next((line for line in top if mark in line), "") for mark in DELIMITERS.values()}
    return any(count_found(split_line(line, mark), spec)[0] for mark, line in firsts.items())


def _read_lines(path: Path, options: ReadOptions, spec: ColumnSpec) -> Sheet:
    """Reads a table, or a text file in one of the formats with a text or a word on each line."""
    is_conll = ".conll" in path.name.lower()
    if is_conll and not spec.tagging:
        raise UserError(f"{path} has a tag for each word. Use the recipe finetuning/token-classification for it.")
    is_table = file_kind(path) == "table"
    if not (is_table or spec.tagging or spec.defaults) and is_fasttext(path, options):
        return read_fasttext(path, options, spec)
    if not spec.tagging:
        return read_delimited(labelled_table(path, options, spec), spec)
    if not (is_table or options.header_line or _starts_with_names(path, options, spec)):
        return read_conll(path, options, spec, None)
    table = labelled_table(path, options, spec)
    if table.header_line and not spec.by_position and _has_a_sentence_a_row(table, spec):
        return read_delimited(table, spec)
    return read_conll(path, options, spec, table if table.header_line or is_spreadsheet(path) else None)


def read_file(name: str, options: ReadOptions, spec: ColumnSpec) -> Sheet:
    path = check_file(name)
    kind = content_kind(path, options)
    if kind in ("Parquet", "Arrow"):
        sheet = _read_columnar(path, kind, spec)
    else:
        sheet = _read_json(path, options, spec) if kind == "json" else _read_lines(path, options, spec)
        sheet.lines = None if is_spreadsheet(path) else line_count(path, options)
    if not sheet.rows:
        raise NoRows(name)
    return _with_plain_cells(sheet, spec)


def _with_plain_cells(sheet: Sheet, spec: ColumnSpec) -> Sheet:
    if spec.tagging:
        spans_to_tags(sheet, spec.span_offsets)
    elif not spec.defaults:
        plain_labels(sheet)
        join_sentences(sheet, also_labels=False)
    elif spec.defaults.joins_lists:
        join_sentences(sheet, also_labels=True)
    return sheet


def read_texts(
    name: str, options: ReadOptions, column: str | None, pair_column: str | None, defaults: DefaultColumns | None = None
) -> list[tuple[str, ...]]:
    """Returns the inputs for prediction: a plain file's lines, or a table's texts or pairs."""
    check_encoding(options.encoding)
    path = Path(name).expanduser()
    check_table_settings([path], options)
    spec = ColumnSpec(column, pair_column, unlabelled=True, text_setting="--text_column ", defaults=defaults)
    if path.is_file() and file_kind(path) == "FASTA" and not spec.named:
        return [(sequence,) for sequence in read_fasta(path, options)]
    if path.is_file() and content_kind(path, options) == "text" and not (spec.named or options.table_settings):
        lines = [line for line in record_lines(path, options) if line.strip()]
        has_header = bool(lines) and "\t" in lines[0] and count_found(split_line(lines[0], "\t"), spec)[0]
        if not has_header and not is_fasttext(path, options):
            say(f"inputs: {name}, {len(lines):,} rows ({line_count(path, options):,} lines, a text a line)")
            return [(line.strip(),) for line in lines]
    sheet = read_file(name, options, spec)
    say(f"inputs: {sheet}")
    if defaults and defaults.seconds:  # An answer's offsets count the white space of its context.
        return [(text_of(row.texts[0], row.where), storable(str(row.texts[1] or ""))) for row in sheet.rows]
    return [tuple(text_of(text, row.where) for text in row.texts) for row in sheet.rows]


def _has_a_sentence_a_row(table: Table, spec: ColumnSpec) -> bool:
    tags = table.header.index(choose_columns(str(table.path), table.header, spec).labels[0])
    return any(row and (" " in row[tags].strip() or row[tags].startswith("[")) for _, row in cells_of(table))


def _spaces_in(record: dict[str, Any], row: Row) -> list[bool] | None:
    stated = record.get("spaces", record.get("trailing_whitespace"))
    is_usable = isinstance(stated, list) and len(stated) == len(items_of(row.texts[0]))
    return [*map(bool, stated or ())] if is_usable else None


def _read_json(path: Path, options: ReadOptions, spec: ColumnSpec) -> Sheet:
    stored = json_records(path, options, spec.text or "text")
    records = list(spec.defaults.flattened(stored) if spec.defaults else stored)
    if not records:
        raise NoRows(path)
    form, records = from_annotation_tool(records, spec)
    where, first = records[0]
    if not isinstance(first, dict):
        raise UserError(f'{where} has no JSON object. Each row must look like {{"text": "...", "label": "..."}}.')
    if not (spec.defaults and spec.defaults.optional):
        columns = choose_columns(str(path), [*first], spec)
        rows = pick(records, columns)
        for row, (_, record) in zip(rows, records if spec.tagging else (), strict=False):
            row.spaces = _spaces_in(record, row)
        return Sheet(str(path), form, columns, rows)
    return _with_optional_columns(str(path), form, records, spec)


def _with_optional_columns(name: str, form: str, records: list[tuple[str, Any]], spec: ColumnSpec) -> Sheet:
    """Any row may be the first to have an optional key, and any may lack it."""
    assert spec.defaults
    names = dict.fromkeys(key for _, record in records if isinstance(record, dict) for key in record)
    columns = choose_columns(name, [*names], spec)
    absent = dict.fromkeys(columns.labels[len(spec.defaults.labels[:1]) :])
    records = [(where, absent | record if isinstance(record, dict) else record) for where, record in records]
    return Sheet(name, form, columns, pick(records, columns), verdicts=verdict_columns(records, columns))


def _from_arrow(name: str, form: str, table: Any, features: Any, spec: ColumnSpec) -> Sheet:
    if spec.defaults and spec.defaults.optional and len(table):
        records = ((f"{name}, row {number},", row) for number, row in enumerate(table.to_pylist(), 1))
        sheet = _with_optional_columns(name, form, [*spec.defaults.flattened(records)], spec)
    else:
        chosen = choose_columns(name, table.column_names, spec)
        values = enumerate(table.select([*chosen.texts, *chosen.labels]).to_pylist(), 1)
        sheet = Sheet(name, form, chosen, pick(((f"{name}, row {number},", row) for number, row in values), chosen))
    columns, rows = sheet.columns, sheet.rows
    feature = features.get(columns.labels[0]) if len(columns.labels) == 1 else None
    if hasattr(feature, "names") and (bare := sum(row.labels[0] == -1 for row in rows)):  # The hub's mark for none.
        if bare == len(rows):
            raise UserError(f"{name} has no labels, as is usual for a test split. Use another.")
        notice(f"{bare:,} row(s) of {name} are marked as having no label, and are left out.")
        rows = [row for row in rows if row.labels[0] != -1]
    return dataclasses.replace(sheet, rows=rows, label_names=getattr(getattr(feature, "feature", feature), "names", []))


def _read_columnar(path: Path, kind: str, spec: ColumnSpec) -> Sheet:
    with open_columnar(path, kind == "Parquet") as reader:
        table = reader.read() if kind == "Parquet" else reader.read_all()
    features = {}
    if b"huggingface" in (table.schema.metadata or {}):  # It has the names of the classes.
        import datasets

        features = datasets.Features.from_arrow_schema(table.schema)
    return _from_arrow(str(path), kind, table, features, spec)


def read_hub(name: str, subset: str | None, splits: Sequence[str], spec: ColumnSpec, validation: bool) -> list[Sheet]:
    """Returns a sheet for each of `splits`, followed by the data set's own validation splits if `validation`."""
    import datasets

    place = path_or_hub_id(name)
    try:
        is_saved = Path(place, "dataset_dict.json").exists() and not subset
        loaded = datasets.load_from_disk(place) if is_saved else datasets.load_dataset(place, subset)
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        raise UserError(
            f"'{name}' cannot be opened as a data set: {first_line(error)}. "
            "Check dataset and data_subset, and that the hub can be reached."
        ) from None
    for split in splits:
        if split not in loaded:
            raise UserError(f"{name} has no split '{split}'. {suggest(split, map(str, loaded), 'splits')}")
    found = [split for split in loaded if validation and split.partition("_")[0] in VALIDATION_NAMES]
    chosen = [(f"{name} ({split})", loaded[split].with_format("arrow")) for split in [*splits, *found]]
    return [
        _with_plain_cells(_from_arrow(title, "a data set", rows[:], rows.features, spec), spec)
        for title, rows in chosen
    ]


def _column_spec(options: LabelledOptions, tagging: bool, defaults: DefaultColumns | None) -> ColumnSpec:
    labels = tuple(as_list(options.label_column))
    if labels == (NO_COLUMN,) and defaults and defaults.scores:
        labels, defaults = (), dataclasses.replace(defaults, scores=())
    return ColumnSpec(
        options.text_column,
        options.text_pair_column,
        labels,
        tagging,
        span_offsets=options.span_offsets,
        defaults=defaults,
    )


def read_sheet(
    options: LabelledOptions, name: str, tagging: bool = False, defaults: DefaultColumns | None = None
) -> Sheet:
    """Reads one file, with the recipe's columns and encoding."""
    sheet = read_file(name, options.read_options, _column_spec(options, tagging, defaults))
    _refuse_total(sheet)
    _drop_unlabelled(options, sheet)
    return sheet


def has_a_tag_a_word(options: LabelledOptions) -> bool:
    """Returns whether the reader for tagging finds in the training file sentences of words, with a tag for each."""
    name = str(options.train_file)
    if options.text_pair_column or options.label_separator or options.problem_type != "auto":
        return False
    if ".conll" in Path(name).name.lower():
        return True
    try:
        with held_notices():
            rows = read_file(name, options.read_options, _column_spec(options, True, None)).rows
    except UserError:
        return False
    sizes = [(len(items_of(row.texts[0])), len(items_of(row.labels[0]))) for row in rows]
    return sum(1 < words == tags <= _LONGEST_USUAL_SENTENCE for words, tags in sizes) > max(len(rows) / 2, 1)


def _read(options: LabelledOptions, tagging: bool, defaults: DefaultColumns | None) -> list[Sheet]:
    if not options.dataset:
        files = (str(options.train_file), *as_list(options.eval_file))
        check_table_settings(map(Path, files), options.read_options)
        return [read_sheet(options, name, tagging, defaults) for name in files]
    splits = [options.train_split or "train", *as_list(options.eval_split)]
    finds_validation = len(splits) < 2 and not options.eval_fraction
    sheets = read_hub(
        options.dataset, options.data_subset, splits, _column_spec(options, tagging, defaults), finds_validation
    )
    for sheet in sheets:
        _refuse_total(sheet)
        _drop_unlabelled(options, sheet)
    return sheets


def _drop_unlabelled(options: LabelledOptions, sheet: Sheet) -> None:
    """Drops the rows with -1, by which data sets mark a missing label, if the recipe's labels lack it."""
    if not options.labels or "-1" in (label_of(name, "labels") for name in options.labels):
        return
    kept = [row for row in sheet.rows if str(row.labels[0]).strip() not in ("-1", "-1.0")]
    if not kept:
        raise UserError(f"All labels in {sheet.name} are -1, as is usual for a test split. Use another file.")
    if len(kept) < len(sheet.rows):
        notice(f"{len(sheet.rows) - len(kept):,} row(s) of {sheet.name} have the label -1, and are left out.")
        sheet.rows = kept


def _refuse_total(sheet: Sheet) -> None:
    """Raises if the last row is a total, which would be learnt as a class or as a score that outweighs the others."""
    is_named = len(sheet.rows) > 2 and str(sheet.rows[-1].texts[0]).strip(" :").lower() in ("total", "sum")
    if (len(sheet.rows) < _FEWEST_ROWS_SUMMED and not is_named) or not sheet.columns.labels:
        return
    numbers = [number_of(str(row.labels[0]).strip(), decimal_comma=True) for row in sheet.rows]
    *others, last = [math.nan if number is None else number for number in numbers]
    if last > max(others) and math.isclose(last, sum(others), rel_tol=1e-3):
        raise UserError(f"{sheet.rows[-1].where} has the sum of the labels above it, so it is a total. Remove it.")


def _hold_out(sheet: Sheet, fraction: float, kept_together: slice, in_blocks: bool) -> list[Sheet]:
    """Holds out the same rows for any seed, so that runs compare. Rows that share those texts stay on one side."""
    texts = sorted({str(row.texts[kept_together]) for row in sheet.rows})
    if len(texts) < 2:
        raise UserError(f"{sheet.name} has too few rows to hold some out. Add more, or pass eval_file.")
    count = min(max(round(len(texts) * fraction), 1), len(texts) - 1)
    held = set(random.Random(0).sample(texts, count))
    if in_blocks:
        texts = [*dict.fromkeys(str(row.texts[kept_together]) for row in sheet.rows)]
        by_place = sorted(range(len(texts)), key=lambda number: -(number * _BLOCKS % len(texts)))
        held = {texts[number] for number in by_place[:count]}
    train, evaluation = (
        [row for row in sheet.rows if (str(row.texts[kept_together]) in held) == side] for side in (False, True)
    )
    notice(f"No evaluation data is named, so {len(evaluation):,} rows of {sheet.name} are held out for it.")
    return [dataclasses.replace(sheet, rows=train), dataclasses.replace(sheet, rows=evaluation, lines=None)]


def load_sheets(
    options: LabelledOptions, tagging: bool = False, defaults: DefaultColumns | None = None, in_blocks: bool = False
) -> list[Sheet]:
    """With `in_blocks`, rows that are held out are the ends of a few equal parts of the file, and are not scattered."""
    sheets = _read(options, tagging, defaults)
    together = slice(-1, None) if defaults else slice(None)  # All questions on a context are then held out together.
    sheets = (
        sheets if len(sheets) > 1 else _hold_out(sheets[0], options.eval_fraction or _HELD_OUT, together, in_blocks)
    )
    train = sheets[0]
    for sheet in sheets:
        role = "train" if sheet is train else "eval"
        say(f"{role}: {sheet}")
        if len(sheet.columns.texts) != len(train.columns.texts):
            raise UserError(
                f"{train.name} has {train.columns}, but {sheet.name} has {sheet.columns}. Give both the same columns."
            )
        if empty := [row.where for row in sheet.rows if any(not str(text or "").strip() for text in row.texts)]:
            if len(empty) == len(sheet.rows):
                raise UserError(f"Every row of {sheet.name} has an empty text, with {sheet.columns}. Set text_column.")
            notice(f"{len(empty):,} row(s) have an empty text. {empty[0]} is the first.")
    return sheets
