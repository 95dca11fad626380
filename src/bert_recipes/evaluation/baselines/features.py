"""The features of the linear baselines: TF-IDF of a text's words and characters, and a window around a tagged word.

An exported linear model depends on them, so a change needs a new version of its format.
"""

import itertools
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.evaluation.baselines.sparse import Sparse, look_up, mixed
from bert_recipes.tokenization.word_breaks import missing_spaces, with_spaces

_LONGEST_CHARACTER_GRAM = 5
_KINDS = ("words", "characters")
_WINDOW = 2  # Words on each side.


class _Spacing(dict[int, str]):
    """A table for `str.translate` that makes a word of each punctuation mark and symbol."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        return self.setdefault(code, f" {character} " if unicodedata.category(character)[0] in "PS" else character)


_SPACING = _Spacing()


def words_of(text: str) -> list[str]:
    """Returns a text's words and punctuation marks in lower case, in any script."""
    lower = unicodedata.normalize("NFKC", text).casefold()
    return with_spaces(lower, missing_spaces(lower)).translate(_SPACING).split()


def _hashes(words: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter((zlib.crc32(word.encode(errors="replace")) for word in words), np.uint64)


def _grams(items: NDArray[np.uint64], lengths: Sequence[int], longest: int) -> Sparse:
    """Counts the runs of up to `longest` items in each row. `items` has the rows end to end."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    running = np.ones(len(items), np.uint64)
    owners, hashes = [], []
    for extra in range(longest):
        running = mixed(running[: len(items[extra:])], items[extra:])
        is_whole = rows[: len(running)] == rows[extra:]
        owners.append(rows[extra:][is_whole])
        hashes.append(running[is_whole])
    return Sparse.counted(len(lengths), np.concatenate(owners), np.concatenate(hashes))


def word_counts(texts: Sequence[Sequence[str]], longest: int = 1) -> Sparse:
    return _grams(_hashes(itertools.chain.from_iterable(texts)), [*map(len, texts)], longest)


def _character_counts(texts: Sequence[Sequence[str]]) -> Sparse:
    lines = [f" {' '.join(words)} " for words in texts]
    codes = np.frombuffer("".join(lines).encode("utf-32-le", "replace"), "<u4").astype(np.uint64)
    return _grams(codes, [*map(len, lines)], _LONGEST_CHARACTER_GRAM)


def _counts(texts: Sequence[str]) -> list[Sparse]:
    words = [*map(words_of, texts)]
    return [word_counts(words, 2), _character_counts(words)]


@dataclass(frozen=True)
class TfIdf:
    """Weights words, pairs of words and runs of characters by how rare they are in the texts that it is made from."""

    count: int  # Of those texts.
    uses: Sequence[tuple[NDArray[Any], NDArray[Any]]]  # For each kind: its columns, and how many texts have each.

    @classmethod
    def of(cls, texts: Sequence[str]) -> "TfIdf":
        return cls(len(texts), [np.unique(block.columns, return_counts=True) for block in _counts(texts)])

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {"text_count": np.array([self.count])}
        for kind, (columns, uses) in zip(_KINDS, self.uses, strict=True):
            arrays |= {f"{kind}.columns": columns, f"{kind}.uses": uses.astype(np.int32)}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "TfIdf":
        uses = [(arrays[f"{kind}.columns"], arrays[f"{kind}.uses"]) for kind in _KINDS]
        return cls(int(arrays["text_count"][0]), uses)

    def __call__(self, texts: Sequence[str]) -> list[Sparse]:
        """Returns a block for words and one for characters. A row has the length 1 in each."""
        blocks = []
        for block, (columns, uses) in zip(_counts(texts), self.uses, strict=True):
            places, is_known = look_up(columns, block.columns)
            rarity = 1 + np.log((1 + self.count) / (1 + (uses[places] if len(uses) else 0) * is_known))
            blocks.append(replace(block, values=1 + np.log(block.values)).times(rarity).normalized())
        return blocks


def cosines(first: Sparse, second: Sparse) -> NDArray[np.float64]:
    """Returns the product of each row of the first block with the same row of the second."""
    places, is_shared = look_up(second.cells, first.cells)
    shared = first.where(is_shared)
    return shared.row_sums(shared.values * second.values[places[is_shared]])


def text_features(tf_idf: TfIdf, rows: Sequence[Sequence[str]]) -> Sparse:
    """For pairs, the features also say how alike the texts are, and which words they do and do not share."""
    sides = [tf_idf(texts) for texts in zip(*rows, strict=True)]
    if len(sides) == 1:
        return Sparse.side_by_side(sides[0])
    blocks = [block.times(0.3) for side in sides for block in side]
    likeness = []
    for kind, (first, second) in enumerate(zip(*sides, strict=True)):
        likeness.append(cosines(first, second))
        for own, other in ((first, second), (second, first)):
            _, is_shared = look_up(other.cells, own.cells)
            likeness.append(own.row_sums(own.values**2 * is_shared))
            blocks += [own.where(is_shared).times(0.5), own.where(~is_shared).times(0.5)] if kind == 0 else []
    dense = np.array([*likeness, *np.sqrt(likeness)], np.float32).T
    numbers, columns = np.indices(dense.shape).reshape(2, -1)
    return Sparse.side_by_side([*blocks, Sparse(len(rows), numbers, columns, dense.ravel())])


def _shape(word: str) -> str:
    return "".join(kind for kind, _ in itertools.groupby(map(unicodedata.category, word)))


def word_features(sentences: Sequence[Sequence[str]]) -> Sparse:
    """Returns a row for each word: the word, its affixes and its capitals, and some of that for its neighbours."""
    padding = [""] * _WINDOW
    padded = [*padding, *(word for sentence in sentences for word in (*sentence, *padding))]
    owners = np.repeat(np.arange(len(sentences)), [*map(len, sentences)])
    places = np.arange(len(owners)) + _WINDOW * (owners + 1)
    numbers: dict[str, int] = {}
    kinds = np.array([numbers.setdefault(word, len(numbers)) for word in padded])
    spelt = [unicodedata.normalize("NFKC", word) for word in numbers]
    lower = [word.casefold() for word in spelt]
    word, shape = (_hashes(forms)[kinds] for forms in (lower, map(_shape, spelt)))
    starts, ends = (
        [_hashes(form[part] for form in lower)[kinds] for part in parts]
        for parts in ([slice(size) for size in range(1, 6)], [slice(-size, None) for size in range(1, 6)])
    )
    columns = [own[places] for own in (_hashes(spelt)[kinds], *starts, *ends)]
    columns += [own[places + offset] for own in (word, shape) for offset in range(-_WINDOW, _WINDOW + 1)]
    for side in (places - 1, places + 1):
        columns.append(ends[2][side])
        pairs = ((word, word), (word, shape), (shape, shape), (shape, word))
        columns += [mixed(mixed(theirs[side], 0), own[places]) for theirs, own in pairs]
    hashes = np.concatenate([mixed(mixed(column, 0), number) for number, column in enumerate(columns)])
    return Sparse.counted(len(places), np.tile(np.arange(len(places)), len(columns)), hashes)
