"""Reads labelled files whose lines are split into cells.

A table has an example in each row, with a header or without. A CoNLL file has a word and its tags on each line, and a
blank line after each sentence.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Columns, ColumnSpec, MissingColumns, choose_columns, count_found
from bert_recipes.labelled.rows import NUMBER, NoRows, Row, Sheet, pick
from bert_recipes.labelled.spans import parse_tag
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.tables import Table, open_table, split_line

_SCORES_CHECKED = 10  # A word further down gets a better message later, which names its row.
Line = tuple[str, list[str]]  # Its place, and its cells. A sentence's end has none.
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_QUOTED_BY_SPREADSHEET = re.compile(r'"[^"\t]*(""[^"\t]*)+"\t')
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_NO_WORD = re.compile(r"\d+[-.]\d+|#.*")
_LONGEST_SENTENCE = 500
_SENTENCE_NUMBER = re.compile(r"sent(ence)?[\W_]*(id|idx|no|num|number)?", re.IGNORECASE)


def labelled_table(path: Path, options: ReadOptions, spec: ColumnSpec) -> Table:
    table = open_table(path, options, lambda cells: not spec.by_position and count_found(cells, spec)[0])
    unnamed = replace(spec, text=None, pair=None, labels=())
    if spec.by_position and options.header_line is None and count_found(table.first, unnamed)[0]:
        as_data = options.setting("header_line", 0)
        raise UserError(f"{path} has a header, so give its columns by name. If it is data, set {as_data}.")
    return table


def cells_of(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. Every named column must have a cell."""
    return table.rows(max((index + 1 for index, name in enumerate(table.header) if name.strip()), default=0))


def _by_content(table: Table, spec: ColumnSpec) -> Columns | None:
    """Returns the columns of a table whose first row is plainly data. The label is the one with the least text."""
    rows = (tuple(map(str.strip, cells)) for _, cells in table.rows(0) if len(cells) >= len(table.first))
    cells = zip(*dict.fromkeys(rows), strict=False)  # A header that joined files repeat must count once.
    columns = {name: column for name, column in zip(table.numbers, cells, strict=False) if any(column)}
    first, numbers = next(iter(columns.items()))
    if len(columns) > 2 and all(map(str.isdigit, numbers)) and len({*numbers}) == len(numbers) > 3:
        del columns[first]  # Row numbers.
    label, *texts = sorted(columns, key=lambda name: sum(map(len, {*columns[name]})))
    first_label, *labels = columns[label]
    first_texts = [columns[name][0] for name in texts]
    are_names = count_found(first_texts, spec)[1] or all(map(NUMBER.fullmatch, first_texts))
    are_scores = bool(NUMBER.fullmatch(first_label)) and all(map(NUMBER.fullmatch, labels[:_SCORES_CHECKED]))
    is_data = table.options.header_line == 0 or (not are_names and (are_scores or first_label in labels))
    is_pair = len(texts) == 2 and all(
        any(" " in cell or not cell.isascii() for cell in columns[name]) for name in texts
    )
    if spec.defaults and not (is_pair and spec.defaults.seconds and are_scores):
        return None  # Of a task with columns of its own, only two texts and a score can be told by their content.
    return Columns(tuple(sorted(texts, key=int)), (label,)) if is_data and (is_pair or len(texts) == 1) else None


def _columns(table: Table, spec: ColumnSpec) -> Columns:
    if spec.by_position:
        needs_label = not spec.unlabelled and (spec.defaults is None or spec.defaults.labels)
        if not spec.text or (needs_label and not spec.labels):
            raise UserError(f"For {table.path}, which has no header, number both text_column and label_column.")
        return choose_columns(str(table.path), table.numbers, spec)
    if table.header_line:
        return choose_columns(str(table.path), table.header, spec)
    if not spec.named and spec.unlabelled and table.options.header_line == 0 and len(table.header) == 1:
        return Columns(("1",), ())
    if not (spec.named or spec.unlabelled) and (columns := _by_content(table, spec)):
        return columns
    numbers = f"{spec.text_setting}1" + ("" if spec.unlabelled else " label_column=2")
    try:  # This names the columns that the first row lacks as a header.
        choose_columns(str(table.path), [" ".join(cell.split())[:40] for cell in table.first], spec)
    except MissingColumns as error:
        raise MissingColumns(f"{error} If it has no header, number them, as in {numbers}.", error.listed) from None
    as_header = table.options.setting("header_line", "N")
    raise UserError(f"{table.path} is read with no header. Number its columns, as in {numbers}, or set {as_header}.")


def read_delimited(table: Table, spec: ColumnSpec) -> Sheet:
    if not table.first:
        raise NoRows(table.path)
    columns = _columns(table, spec)
    keeps_empty = spec.unlabelled and len(table.header) == 1  # Predictions must line up with such a file's rows.
    filled = [(where, row or [""]) for where, row in cells_of(table) if row or keeps_empty]
    while filled and filled[-1][1] == [""]:
        filled.pop()
    names = table.numbers if spec.by_position else table.header
    rows = pick(((where, dict(zip(names, row, strict=False))) for where, row in filled), columns)
    if not spec.named and any(row.labels[0] == name for name in columns.labels[:1] for row in rows):
        table.require_stated_header()  # Its name for the label is a label too.
    return Sheet(str(table.path), str(table), columns, rows, delimiter=table.delimiter)


def _split(line: str, mark: str, quotes: str | None) -> list[str]:
    cells = re.split(" +", line.strip(" \n")) if mark == " " else line.rstrip("\n").split(mark)
    if quotes == "csv" or (not quotes and (mark in ",;" or (mark == "\t" and _QUOTED_BY_SPREADSHEET.match(line)))):
        cells = split_line(line, mark)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _lines(path: Path, options: ReadOptions) -> tuple[list[Line], int]:
    """Returns the lines that are not comments, and the usual number of cells in a line."""
    lines = list(record_lines(path, options))
    filled = [line for line in lines[:2000] if line.strip()]
    mark = max("\t ,;", key=lambda mark: sum(mark in line.strip(" \n") for line in filled) > len(filled) / 2)
    mark = DELIMITERS.get(options.delimiter or "", mark)
    split = [(f"{path}, line {number},", _split(line, mark, options.quotes)) for number, line in enumerate(lines, 1)]
    widths = Counter(len(cells) for _, cells in split if cells and not cells[0].startswith("#"))
    width = max(widths, key=widths.__getitem__, default=0)
    tags = {cells[-1] for _, cells in split if cells and not cells[0].startswith("#")}
    kept: list[Line] = []
    for (where, cells), line in zip(split, lines, strict=True):
        between_sentences = not (kept and kept[-1][1])
        is_odd = len(cells) != width or (re.match(r"#\s", line) and cells[-1] not in tags)
        if not (line.startswith("#") and between_sentences and is_odd):
            kept.append((where, [] if line.startswith("-DOCSTART-") else cells))
    return kept, width


def _sentences(lines: Iterable[Line], word: int, tag: int, width: int, counter: int | None) -> Iterator[Row]:
    row = None
    number = ""
    for where, cells in [*lines, ("", [])]:
        stated = cells[counter].strip() if cells and counter is not None else ""
        if row and (not cells or stated not in ("", number)):
            yield row
            row = None
        if cells and (len(cells) > width or len(cells) <= max(word, tag) or not cells[tag].strip()):
            raise UserError(f"{where} must have a word and its tag, in {width} cells. Mend it, or remove it.")
        if cells:
            row = row or Row(where, [[]], [[]])
            number = stated or number
            row.texts[0].append(cells[word].strip())
            row.labels[0].append(Tag(cells[tag], where))


class Tag(str):
    """A tag that knows its line in the file, so that an error message can name it."""

    where: str

    def __new__(cls, text: str, where: str) -> "Tag":
        tag = super().__new__(cls, text)
        tag.where = where
        return tag


def _check_one_tag_column(path: Path, lines: list[Line], first: int, width: int) -> None:
    """Raises if several columns hold entity tags, as with nested entities. CoNLL-2003's phrase chunks are none."""
    columns = ({cells[index] for _, cells in lines if len(cells) > index} for index in range(first, width))
    choices = [
        f"label_column={number} for {', '.join(sorted(tags)[:4])}"
        for number, tags in enumerate(columns, first + 1)
        if not tags & {"B-NP", "I-NP"} and all(parse_tag(tag) or tag == "O" for tag in tags)
    ]
    if len(choices) > 1:
        raise UserError(f"{path} has entity tags in several columns. Set {', or '.join(choices)}.")


def _refuse_header(lines: list[Line], options: ReadOptions) -> None:
    """Raises if the first word and its tag are the names of columns, which would be learnt as one more class."""
    where, first = next((line for line in lines if line[1]), ("", []))
    if count_found(first, ColumnSpec(tagging=True))[0]:
        as_data = options.setting("header_line", 0)
        raise UserError(f"{where} looks like a header. Remove it. If it is a word and its tag, set {as_data}.")


def read_conll(path: Path, options: ReadOptions, spec: ColumnSpec, table: Table | None) -> Sheet:
    """Reads a file with a word on each line. `table` is the file as a table, if it has a header or is a spreadsheet."""
    named_tag = bool(spec.labels)
    lines, width = ([*cells_of(table)], len(table.header)) if table else _lines(path, options)
    names = table.header if table and not spec.by_position else [str(number + 1) for number in range(width)]
    if width < 2:
        raise UserError(f"{path} has no tags. Each line must have a word and its tag, with a tab or a space between.")
    if not (table and table.header_line) and options.header_line is None:
        _refuse_header(lines, options)
    is_numbered = width > 2 and all(_WORD_NUMBER.fullmatch(cells[0]) for _, cells in lines if cells)
    if not table and (is_numbered or width == len(_CONLL_U)):  # `2-3` joins words that follow, and `2.1` is no word.
        lines = [(where, cells) for where, cells in lines if not cells or not _NO_WORD.fullmatch(cells[0])]
    if not table and width == len(_CONLL_U) and not spec.by_position:
        names = _CONLL_U
    if names[0] == "1":
        if not named_tag:
            _check_one_tag_column(path, lines, 1 + is_numbered, width)
        spec = ColumnSpec(spec.text or names[is_numbered], labels=spec.labels or (names[-1],))
    columns = choose_columns(str(path), names, spec)
    word, tag = names.index(columns.texts[0]), names.index(columns.labels[0])
    counters = [index for index, name in enumerate(names) if _SENTENCE_NUMBER.fullmatch(name.strip()) and index != word]
    rows = list(_sentences(lines, word, tag, width, next(iter(counters), None)))
    words = [text for row in rows for text in row.texts[0]]
    if sum(" " in text for text in words) > len(words) / 2:
        raise UserError(
            f"{path} has whole texts in column '{columns.texts[0]}', not a word a line. Give as many tags as words, "
            "with spaces between them. For one label a text, use the recipe finetuning/classification."
        )
    if len(rows) == 1 and len(words) > _LONGEST_SENTENCE:
        raise UserError(f"{path} has no sentence breaks. Add an empty line after each, or a column sentence_id.")
    if not table and width > 2 + (word > 0) and not named_tag:
        notice(f"{path} has {width} columns, and the tags are taken from '{names[tag]}'. See label_column.")
    return Sheet(str(path), "a word a line", columns, rows)
