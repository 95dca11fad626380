"""Files with a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Wanted, choose_columns
from bert_recipes.labelled.delimited import cells_of, table_with_header
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.tables import split_line

Line = tuple[str, list[str]]  # Its place, and its cells. A sentence's end has none.
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_QUOTED_BY_SPREADSHEET = re.compile(r'"[^"\t]*(""[^"\t]*)+"\t')
_SENTENCE_NUMBER = re.compile(r"sent(ence)?[\W_]*(id|idx|no|num|number|#)", re.IGNORECASE)


def _split(line: str, mark: str) -> list[str]:
    cells = re.split(" +", line.strip(" \n")) if mark == " " else line.rstrip("\n").split(mark)
    if mark in ",;" or (mark == "\t" and _QUOTED_BY_SPREADSHEET.match(line)):
        cells = split_line(line, mark)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _lines(path: Path, encoding: str) -> tuple[list[Line], int]:
    """Without comments, and with the usual number of cells."""
    lines = list(record_lines(path, encoding))
    filled = [line for line in lines[:2000] if line.strip()]
    mark = max("\t ,;", key=lambda mark: sum(mark in line.strip(" \n") for line in filled) > len(filled) / 2)
    split = [(f"{path}, line {number},", _split(line, mark)) for number, line in enumerate(lines, 1)]
    widths = Counter(len(cells) for _, cells in split if cells and not cells[0].startswith("#"))
    width = max(widths, key=widths.__getitem__, default=0)
    kept: list[Line] = []
    for (where, cells), line in zip(split, lines, strict=True):
        between_sentences = not (kept and kept[-1][1])
        if not (line.startswith("#") and between_sentences and (len(cells) != width or " = " in line)):
            kept.append((where, [] if line.startswith("-DOCSTART-") else cells))
    return kept, width


def _sentences(lines: Iterable[Line], word: int, tag: int, width: int, counter: int | None) -> Iterator[Row]:
    row, number = None, ""
    for where, cells in [*lines, ("", [])]:
        own = cells[counter].strip() if cells and counter is not None else ""
        if row and (not cells or own not in ("", number)):
            yield row
            row = None
        if cells and (len(cells) > width or len(cells) <= max(word, tag) or not cells[tag].strip()):
            raise UserError(f"{where} must have a word and its tag, in {width} cells. Mend it, or remove it.")
        if cells:
            row, number = row or Row(where, [[]], [[]]), own or number
            row.texts[0].append(cells[word].strip())
            row.labels[0].append(Tag(cells[tag], where))


class Tag(str):
    """It knows its own line, which a message about it should name."""

    where: str

    def __new__(cls, text: str, where: str) -> "Tag":
        tag = super().__new__(cls, text)
        tag.where = where
        return tag


def read_conll(path: Path, encoding: str, wanted: Wanted) -> Sheet:
    table = None if wanted.by_position else table_with_header(path, encoding, wanted)
    lines, width = ([*cells_of(table)], len(table.header)) if table else _lines(path, encoding)
    names = table.header if table else [str(number + 1) for number in range(width)]
    if width < 2:
        raise UserError(f"{path} has no tags. Each line must have a word and its tag, with a tab or a space between.")
    if not table and width == len(_CONLL_U) and not wanted.by_position:
        names, lines = _CONLL_U, [line for line in lines if not line[1] or line[1][0].isdigit()]
    if names[0] == "1":
        is_numbered = width > 2 and all(cells[0].isdigit() for _, cells in lines if cells)
        wanted = Wanted(wanted.text or names[is_numbered], labels=wanted.labels or (names[-1],))
    columns = choose_columns(str(path), names, wanted)
    counter = next((index for index, name in enumerate(names) if _SENTENCE_NUMBER.fullmatch(name.strip())), None)
    word, tag = names.index(columns.texts[0]), names.index(columns.labels[0])
    return Sheet(str(path), "a word a line", columns, list(_sentences(lines, word, tag, width, counter)))
