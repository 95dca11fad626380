"""Hashes runs of words, or shingles, to find text that repeats. Case, accents, punctuation and spacing do not count.

A hash is a polynomial in the run's letters, so all runs of a text come from one cumulative sum. The hashes are part of
the format of `held-out.npz`.
"""

import functools
import unicodedata

import numpy as np
from numpy.typing import NDArray

from bert_recipes.tokenization.word_breaks import UNSPACED, word_boundaries

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

_BASE = 0x9E3779B97F4A7C15
_CODES = 0x33480  # No later code point is a letter.
_FIRST_UNSPACED = 0xE00
_SILENT = 1  # The value of a character that is inside a word, and adds nothing to it.
_INVISIBLE = "\u00ad\u200c\u200d\u2060\ufe0e\ufe0f\ufeff"


def _value(character: str) -> int:
    if "\u0300" <= character <= "\u036f" or character in _INVISIBLE:
        return _SILENT
    if unicodedata.category(character)[0] not in "LMN":
        return 0
    parts = unicodedata.normalize("NFKD", character)
    base = parts[0] if all("\u0300" <= mark <= "\u036f" for mark in parts[1:]) else character
    return ord(base.upper().casefold()[0])  # By way of the capital, Turkish i's become one.


@functools.cache
def _tables() -> tuple[Hashes, NDArray[np.bool_]]:
    """Returns each code point's value, which is 0 between words, and whether its script has no spaces."""
    characters = "".join(map(chr, range(_CODES)))
    is_unspaced = np.zeros(_CODES, bool)
    is_unspaced[[found.start() for found in UNSPACED.finditer(characters)]] = True
    values = np.array([*map(_value, characters)], np.uint64)
    return values, is_unspaced & (values > 0)


@functools.cache
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """Returns the first powers of the base, and those of its inverse."""
    ahead, back = (np.full(1 << bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    return ahead, back


def _inner_breaks(codes: NDArray[np.uint32], is_unspaced: NDArray[np.bool_], is_in_word: NDArray[np.bool_]) -> Indices:
    """Returns the offsets at which ICU parts two words with nothing between them. It sees only the unspaced text."""
    places = np.flatnonzero(is_unspaced | np.roll(is_unspaced, 1))
    shown = np.where(is_unspaced[places], codes[places], ord(" ")).astype("<u4").tobytes().decode("utf-32-le")
    breaks = places[word_boundaries(shown)[:-1]]
    return breaks[is_in_word[breaks] & is_in_word[breaks - 1]]


class HashedWords:
    """A text's words. `starts` and `ends` are their offsets in it, and `letters` counts what they hold."""

    def __init__(self, text: str) -> None:
        self.codes = np.frombuffer(f"{text} ".encode("utf-32-le", "replace"), "<u4")
        values = _tables()[0].take(self.codes, mode="clip")
        is_in_word = values > 0
        changes = is_in_word.copy()
        changes[1:] ^= is_in_word[:-1]
        (edges,) = changes.nonzero()
        if self.codes.max() >= _FIRST_UNSPACED and (is_unspaced := _tables()[1].take(self.codes, mode="clip")).any():
            edges = np.sort(np.concatenate([edges, *[_inner_breaks(self.codes, is_unspaced, is_in_word)] * 2]))
        self.starts, self.ends = edges[::2], edges[1::2]

        (places,) = (values > _SILENT).nonzero()
        self.letters = len(places)
        ahead, back = _powers(max(self.letters.bit_length(), 16))
        sums = np.zeros(self.letters + 1, np.uint64)
        (values.take(places) * ahead[: self.letters]).cumsum(out=sums[1:])
        firsts = np.concatenate([places.searchsorted(self.starts), [self.letters]])
        self._sums, self._shifts = sums[firsts], back[firsts] * np.uint64(_BASE)

    def __len__(self) -> int:
        return len(self.starts)

    def between(self, first: Indices | slice, stop: Indices | slice) -> Hashes:
        """Returns the hash of the words from each `first` up to its `stop`."""
        return (self._sums[stop] - self._sums[first]) * self._shifts[first]

    def runs(self, size: int) -> Hashes:
        """Returns the hash of every `size` words in a row."""
        return self.between(slice(max(len(self) + 1 - size, 0)), slice(size, None))

    def shingles(self, size: int) -> Hashes:
        """Returns `runs`, or for a text that is shorter than one, the hash of all of it."""
        return self.runs(min(size, len(self)))


@functools.lru_cache(1)
def hashed_words(text: str) -> HashedWords:
    """Steps that follow each other mostly get the same text."""
    return HashedWords(text)


class HashIndex:
    """Looks hashes up in a sorted array. A table of their top bits turns most others away without a search."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = hashes
        bits = min(len(hashes).bit_length() + 4, 27)
        self._shift = np.uint64(64 - bits)
        self._may_hold = np.zeros(1 << bits, bool)
        self._may_hold[hashes >> self._shift] = True

    def find(self, wanted: Hashes) -> tuple[Indices, Indices]:
        """Returns the places in `wanted` of the hashes that are here, and their places here."""
        (likely,) = self._may_hold.take((wanted >> self._shift).view(np.int64)).nonzero()
        places = np.minimum(self.hashes.searchsorted(wanted[likely]), len(self.hashes) - 1)
        is_here = self.hashes[places] == wanted[likely]
        return likely[is_here], places[is_here]
