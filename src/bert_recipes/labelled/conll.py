"""Reads CoNLL files, which have a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import ColumnSpec, choose_columns, count_found
from bert_recipes.labelled.delimited import cells_of
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.labelled.spans import OUTSIDE, parse_tag
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.tables import Table, split_line

Line = tuple[str, list[str]]  # Its place, and its cells. A sentence's end has none.
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_QUOTED_BY_SPREADSHEET = re.compile(r'"[^"\t]*(""[^"\t]*)+"\t|"[^"\t]+"(\t"[^"\t]*")+$')
_COMMENT = re.compile(r"#+ |##+\t")
_COLUMN_NAMES = re.compile(r"#\s*global\.columns\s*=(.*)")
_UNTAGGED = ("_", "*")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_NO_WORD = re.compile(r"\d+[-.]\d+|#.*")
_LONGEST_SENTENCE = 500
_SENTENCE_NUMBER = re.compile(r"sent(ence)?[\W_]*(id|idx|no|num|number)?", re.IGNORECASE)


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
    are_entities = all(tag in OUTSIDE or parse_tag(tag) for tag in tags)

    def is_no_tag(line: str, cell: str) -> bool:
        return bool(_COMMENT.match(line)) or " " in cell or (are_entities and not (cell in OUTSIDE or parse_tag(cell)))

    kept: list[Line] = []
    for (where, cells), line in zip(split, lines, strict=True):
        between_sentences, line = not (kept and kept[-1][1]), line.removeprefix('"')
        is_odd = len(cells) != width or (cells[-1] not in tags and is_no_tag(line, cells[-1]))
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
    before, *columns = ({cells[at] for _, cells in lines if len(cells) > at} for at in range(first - 1, width))
    marked = [sum(bool((parse_tag(tag) or "  ")[1].strip()) for tag in tags) for tags in (before, columns[-1])]
    if "O" in before and "O" not in columns[-1] and marked[0] > marked[1]:
        raise UserError(f"{path} has its tags before its words. Set text_column={width} label_column={first}.")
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


def _stated_names(path: Path, options: ReadOptions, width: int) -> list[str]:
    """Returns the columns that the first line of CoNLL-U Plus names."""
    found = _COLUMN_NAMES.match(next(filter(str.strip, record_lines(path, options)), ""))
    if found and len(found[1].split()) != width:
        raise UserError(
            f"{path} names {len(found[1].split())} columns, and its words have {width}. Mend global.columns."
        )
    return found[1].split() if found else []


def _without_space_after(lines: list[Line]) -> set[str]:
    """Returns the lines whose word no space follows, by CoNLL-U's `SpaceAfter=No` and its words in parts."""
    glued = {where for where, cells in lines if any("SpaceAfter=No" in cell for cell in cells[2:])}
    for number, (where, cells) in enumerate(lines):
        if cells[2:] and (found := re.fullmatch(r"(\d+)-(\d+)", cells[0])):
            parts = lines[number + 1 : number + 2 + int(found[2]) - int(found[1])]
            if "".join(form for _, own in parts for form in own[1:2]) == cells[1]:
                glued.update(place for place, _ in (parts if where in glued else parts[:-1]))
    return glued


def _mark_outside(rows: list[Row]) -> None:
    """Among entity tags, CoNLL-U's marks for an empty cell stand for `O`."""
    others = {tag for row in rows for tag in row.labels[0]} - {*_UNTAGGED, *OUTSIDE}
    if others and all((parse_tag(tag) or "  ")[1].strip() for tag in others):
        for row in rows:
            row.labels[0] = [Tag("O", tag.where) if tag in _UNTAGGED else tag for tag in row.labels[0]]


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
    glued = set() if table else _without_space_after(lines)
    if not table and (is_numbered or width == len(_CONLL_U)):  # `2-3` joins words that follow, and `2.1` is no word.
        lines = [(where, cells) for where, cells in lines if not cells or not _NO_WORD.fullmatch(cells[0])]
    if not (table or spec.by_position):
        names = _stated_names(path, options, width) or (_CONLL_U if width == len(_CONLL_U) else names)
    if names[0] == "1":
        if not named_tag:
            _check_one_tag_column(path, lines, 1 + is_numbered, width)
        spec = ColumnSpec(spec.text or names[is_numbered], labels=spec.labels or (names[-1],))
    columns = choose_columns(str(path), names, spec)
    word, tag = names.index(columns.texts[0]), names.index(columns.labels[0])
    counters = [index for index, name in enumerate(names) if _SENTENCE_NUMBER.fullmatch(name.strip()) and index != word]
    rows = list(_sentences(lines, word, tag, width, next(iter(counters), None)))
    for row in rows if glued else ():
        row.spaces = [tag.where not in glued for tag in row.labels[0]]
    _mark_outside(rows)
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
