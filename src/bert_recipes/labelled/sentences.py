"""Gives tagged words their raw text back, and moves their tags to the words that a tagger finds in that text.

A file's words often end where the entities do. A model that was given them would be scored with a part of the answer.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.labelled.labels import FileWords, Labels
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import Row, Sheet, text_of
from bert_recipes.labelled.spans import parse_tag, spans, with_role
from bert_recipes.tokenization.word_breaks import UNSPACED
from bert_recipes.tokenization.word_rules import Span

_MOSTLY = 0.95


class Sentence(NamedTuple):
    text: str
    places: list[Span]  # Those of the file's words.


def words_of(row: Row) -> list[str]:
    return [text_of(word, row.where) for word in items_of(row.texts[0])]


def are_characters(words: Sequence[str]) -> bool:
    return sum(len(word) <= 1 for word in words) > _MOSTLY * len(words)


def spaces_of(sheet: Sheet, are_entities: bool) -> list[list[bool]]:
    """Returns whether a space follows each word. Tags that are no entities are for the words as the file has them."""
    rows = [*map(words_of, sheet.rows)]
    if not are_entities:
        return [[True] * len(words) for words in rows]
    every = [*itertools.chain(*rows)]
    is_by_character = are_characters(every) and ("" in every or any(map(UNSPACED.match, every)))

    def usual(words: list[str]) -> list[bool]:
        return [not (is_by_character or UNSPACED.search(a[-1:] + b[:1])) for a, b in itertools.pairwise([*words, ""])]

    return [  # A word that is empty was white space.
        [space or not word for word, space in zip(words, row.spaces or usual(words), strict=True)]
        for row, words in zip(sheet.rows, rows, strict=True)
    ]


def sentences_of(sheet: Sheet, are_entities: bool) -> Iterator[Sentence]:
    for row, spaces in zip(sheet.rows, spaces_of(sheet, are_entities), strict=True):
        words = words_of(row)
        written = [word + " " * space for word, space in zip(words, spaces, strict=True)]
        starts = itertools.accumulate(map(len, written), initial=0)
        yield Sentence("".join(written), [(at, at + len(word)) for at, word in zip(starts, words, strict=False)])


def entities_of(sheet: Sheet, labels: Labels) -> Iterator[tuple[str, list[Span]]]:
    """Yields each text with the places of its entities. `labels` begin with the sheet's."""
    tags = (labels.names[number] for number in labels.targets.tolist())
    for text, places in sentences_of(sheet, True):
        own = spans([*itertools.islice(tags, len(places))])
        yield text, [(places[first][0], places[stop - 1][1]) for _, first, stop in own]


def _overlapping(spans: NDArray[np.int64], others: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns for each span the first and the last of the others that it touches."""
    return np.searchsorted(others[:, 1], spans[:, 0], "right"), np.searchsorted(others[:, 0], spans[:, 1]) - 1


def _moved_tags(names: list[str], own: FileWords) -> list[int]:
    """Returns the tags of the found words. `names` gets any that are new, such as the I-PER in `Jean-Paul`."""
    first, last = _overlapping(own.found_places, own.places)
    roles = [(parse_tag(name) or " ")[0] for name in names]
    opens = np.isin(roles, [*"BSU"])[own.tags[first]] & (own.found_places[:, 0] <= own.places[first, 0])
    closes = np.isin(roles, [*"ELSU"])[own.tags[last]] & (own.found_places[:, 1] >= own.places[last, 1])
    cases = [*zip(own.tags[first].tolist(), opens.tolist(), closes.tolist(), strict=True)]
    tags = {case: with_role(names[case[0]], *case[1:], names) for case in dict.fromkeys(cases)}
    names += [name for name in dict.fromkeys(tags.values()) if name not in names]
    numbers = {case: names.index(name) for case, name in tags.items()}
    return [numbers[case] for case in cases]


def _laid_out(rows: Sequence[Sequence[Span]], starts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the spans as places in all texts end to end, and the row of each."""
    numbers = np.repeat(np.arange(len(rows)), [*map(len, rows)])
    return np.array([*itertools.chain(*rows)], np.int64).reshape(-1, 2) + starts[numbers, None], numbers


def on_found_words(sheet: Sheet, labels: Labels, find: Callable[[str], list[Span]]) -> tuple[Sheet, Labels]:
    """Returns the sheet with the words that `find` gives, and their tags. `Labels.file_words` keeps the file's."""
    sentences = [*sentences_of(sheet, labels.are_entities)]
    found = [find(sentence.text) for sentence in sentences]
    starts = np.cumsum([0, *(len(sentence.text) + 1 for sentence in sentences)])
    places, rows = _laid_out([sentence.places for sentence in sentences], starts)
    found_places, found_rows = _laid_out(found, starts)
    first, last = _overlapping(places, found_places)
    shows = (first <= last) & (places[:, 0] < places[:, 1])
    places, first, last = places[shows], first[shows], last[shows]
    places = places.clip(found_places[first, :1], found_places[last, 1:])  # Without invisible marks at the ends.
    own = FileWords(labels.targets[shows], places, rows[shows], first, found_places, found_rows)
    names = [*labels.names]
    if labels.are_entities:
        targets = np.array(_moved_tags(names, own), np.int64)
    else:
        targets = own.tags[_overlapping(found_places, places)[0]]
    read = [
        Row(row.where, [[sentence.text[start:end] for start, end in spans]], [])
        for row, sentence, spans in zip(sheet.rows, sentences, found, strict=True)
    ]
    return replace(sheet, rows=read), replace(labels, names=names, targets=targets, file_words=own)


def on_given_words(sheet: Sheet, labels: Labels) -> Labels:
    sizes = [len(words_of(row)) for row in sheet.rows]
    rows, numbers = np.repeat(np.arange(len(sizes)), sizes), np.arange(sum(sizes))
    places = np.stack([numbers, numbers + 1], 1)
    return replace(labels, file_words=FileWords(labels.targets, places, rows, numbers, places, rows))
