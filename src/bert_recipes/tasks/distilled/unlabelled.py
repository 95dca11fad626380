"""Draws the rows that a teacher will label: pieces of raw text, about as long as the labelled rows."""

import heapq
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bert_recipes.corpus.documents import texts_of
from bert_recipes.errors import UserError
from bert_recipes.labelled.load import read_texts
from bert_recipes.labelled.overlap import folded, key_of
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import Row
from bert_recipes.readers.folders import expand
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.plain import parts
from bert_recipes.readers.records import storable
from bert_recipes.readers.sources import open_source
from bert_recipes.tokenization.word_breaks import sentences

Texts = tuple[str, ...]  # One text, or a pair.

_SHORTEST_PASSAGE = 2000  # In characters, as are the next two.
_SHINGLE, _STRIDE = 24, 16


def texts_in(row: Row, has_words: bool) -> Texts:
    if has_words:
        words = items_of(row.texts[0])
        spaces = row.spaces or [True] * len(words)
        return (storable("".join(f"{word}{' ' * space}" for word, space in zip(words, spaces, strict=True))).strip(),)
    return tuple("" if text is None else storable(str(text)) for text in row.texts)


def keys_in(rows: Sequence[Texts]) -> set[int]:
    """Returns the keys of the rows and of their sentences, by which a file that is scored later is checked."""
    pieces = (sentence for texts in rows if len(texts) == 1 for sentence in sentences(texts[0]))
    return {*(key_of(*texts) for texts in rows), *map(key_of, pieces)}


class HeldOutText:
    """Recognizes the evaluation files' text, whatever its case and spacing, and wherever it has been cut.

    It finds any text that has 40 characters of a row, a whole row of 24, or a shorter row's sentence as a sentence.
    Of a pair, either text counts.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self.pieces: set[str] = set()
        for written in texts:
            text = folded(written)
            starts = [*range(0, len(text) - _SHINGLE, _STRIDE), max(len(text) - _SHINGLE, 0)]
            self.pieces |= {text[start : start + _SHINGLE] for start in starts}
            self.pieces.update(map(folded, sentences(written)) if len(text) < _SHINGLE else ())
        self.pieces.discard("")

    def is_in(self, texts: Texts) -> bool:
        return not self.pieces.isdisjoint(pieces_of(texts))


def pieces_of(texts: Texts) -> Iterator[str]:
    """Yields all that `HeldOutText` looks up of some texts."""
    wholes = [*map(folded, texts)]
    yield from wholes
    yield from (folded(sentence) for text in texts for sentence in sentences(text))
    yield from (text[start : start + _SHINGLE] for text in wholes for start in range(len(text) - _SHINGLE + 1))


def rows_of(passage: str, usual: int, longest: int) -> Iterator[str]:
    """Yields runs of whole sentences of up to the usual length. A sentence that is longer is a row of its own."""
    row = ""
    for sentence in (part for whole in sentences(passage) for part in parts(whole, longest)):
        if row.strip() and len(row + sentence) > usual:
            yield row.strip()
            row = ""
        row += sentence
    if row.strip():
        yield row.strip()


def _single_texts(names: Sequence[str], lengths: Sequence[int], count: int, run_folder: Path) -> Iterator[Texts]:
    if absent := [name for name in names if not any(path.exists() for path in expand(name, ReadOptions()))]:
        raise UserError(f"task.unlabelled: {absent[0]} does not exist. Give files or folders on this machine.")
    source = open_source(names, None, ReadOptions(), run_folder, split_by_name="no")
    usual, longest = int(statistics.median(lengths)), max(*lengths, _SHINGLE)
    passages = (str(part) for document in texts_of(source) for part in parts(document, max(longest, _SHORTEST_PASSAGE)))
    for passage in drawn(passages, 2 * count):  # Some will be left out.
        yield from ((row,) for row in rows_of(passage, usual, longest))


def drawn(texts: Iterable[str], count: int) -> list[str]:
    """Returns a sample of distinct texts, which does not depend on their order."""
    kept: dict[int, str] = {}
    rest = iter(texts)
    while chunk := [*itertools.islice(rest, count)]:
        kept = dict(heapq.nsmallest(count, ({key_of(text): text for text in chunk} | kept).items()))
    return [*kept.values()]


def _pairs(names: Sequence[str]) -> list[Texts]:
    rows = [row for name in names for row in read_texts(name, ReadOptions(), None, None)]
    if any(len(row) != 2 for row in rows):
        raise UserError("The model takes pairs, so task.unlabelled must be tables with `text` and `text_pair`.")
    return sorted(rows, key=lambda row: key_of(*row))


def draw_rows(
    names: Sequence[str], labelled: Sequence[Texts], count: int, run_folder: Path, is_held_out: Callable[[Texts], bool]
) -> tuple[list[Texts], list[int]]:
    """Returns up to `count` rows that repeat neither each other nor a labelled one, and the keys of those held out."""
    lengths = [len(texts[0]) for texts in labelled]
    candidates = _pairs(names) if len(labelled[0]) == 2 else _single_texts(names, lengths, count, run_folder)
    known = {key_of(*texts) for texts in labelled}
    rows: list[Texts] = []
    held_out = []
    for texts in candidates:
        if (key := key_of(*texts)) in known:
            continue
        known.add(key)
        if is_held_out(texts):
            held_out.append(key)
            continue
        rows.append(texts)
        if len(rows) == count:
            break
    if not rows:
        raise UserError("task.unlabelled has no text but that of the labelled files. Name other text.")
    return rows, held_out
