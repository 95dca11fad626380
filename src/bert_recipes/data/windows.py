"""Encodes a question with overlapping windows of its context, and maps their tokens back to characters."""

import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

_QUESTION_SHARE = 0.5  # Of a window, at most.


@dataclass(frozen=True)
class Window:
    sequence: Encoded
    first: int  # The position of the context's first token.
    offsets: NDArray[np.int64]  # Where each of its context's tokens starts and ends in the text: (tokens, 2).

    def positions(self, span: tuple[int, int] | None) -> tuple[int, int]:
        """Returns those of an answer's first and last token. Both are 0 unless the whole answer is in this window."""
        if span is None or not len(self.offsets):
            return 0, 0
        inside = np.flatnonzero((self.offsets[:, 1] > span[0]) & (self.offsets[:, 0] < span[1]))
        if not len(inside) or self.offsets[0, 0] > span[0] or self.offsets[-1, 1] < span[1]:
            return 0, 0
        return self.first + int(inside[0]), self.first + int(inside[-1])

    def characters(self, start: int, end: int) -> tuple[int, int]:
        """Returns the span of the text from the token at position `start` to that at `end`."""
        return int(self.offsets[start - self.first, 0]), int(self.offsets[end - self.first, 1])


def _tidied(text: str, start: int, end: int) -> tuple[int, int]:
    """Leaves out a token's spaces, and takes in the accents that a normalizer has composed or stripped."""
    while start < end and text[start].isspace():
        start += 1
    while end < len(text) and unicodedata.combining(text[end]):
        end += 1
    return start, end


class Windowing:
    """`overlap` is the number of tokens that neighbouring windows share. It is at most half of a window's context."""

    def __init__(self, tokenizer: Tokenizer, length: int, overlap: int) -> None:
        self._tokenizer = tokenizer
        self._overlap = overlap
        self._room = length - len(tokenizer.frame_pair(np.empty(0), np.empty(0))[0])
        if self._room < 2:
            raise UserError(f"A length of {length} leaves no room for a question and its context. Use a larger one.")
        self._context = ""
        self._encoded: tuple[NDArray[np.int64], NDArray[np.int64]] = (np.empty(0, np.int64), np.empty((0, 2), np.int64))

    def _tokens(self, context: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if context != self._context:  # Several questions in a row have the same one.
            ids, offsets = self._tokenizer.encode_with_offsets(context)
            tidied = np.array([_tidied(context, *offset) for offset in offsets], np.int64).reshape(-1, 2)
            self._context, self._encoded = context, (np.array(ids, np.int64), tidied)
        return self._encoded

    def windows(self, question: str, context: str) -> list[Window]:
        (whole,) = self._tokenizer.encode([question])
        asked = whole[: int(_QUESTION_SHARE * self._room)]
        ids, offsets = self._tokens(context)
        size = self._room - len(asked)
        shared = min(self._overlap, size // 2)
        windows = []
        for start in range(0, max(len(ids) - shared, 1), size - shared):
            part = ids[start : start + size]
            framed, second_from = self._tokenizer.frame_pair(asked, part)
            first = len(framed) - len(self._tokenizer.suffix) - len(part)
            sequence = Encoded(framed.astype(np.int32), second_from, is_cut=len(asked) < len(whole))
            windows.append(Window(sequence, first, offsets[start : start + size]))
        return windows
