"""Encodes texts, pairs and words as model inputs. Fine-tuning and prediction share this code, so that they agree."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bert_recipes.tokenization.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 4096


@dataclass(slots=True)
class Encoded:
    """One input sequence, with its special tokens."""

    ids: NDArray[np.int32]
    second_from: int  # The position where segment 1 begins, or the length if there is only one segment.
    places: Sequence[int] = (0,)  # The positions to predict at.
    is_cut: bool = False
    text_end: int = 0  # For words only: the position after the last word's last token.

    @property
    def segments(self) -> NDArray[np.int64]:
        return (np.arange(len(self.ids)) >= self.second_from).astype(np.int64)


def encode_texts(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], longest: int) -> Iterator[Encoded]:
    """Encodes rows of one or two texts. Overlong rows are truncated, starting with the longer text of a pair."""
    has_segments = "token_type_ids" in tokenizer.pretrained.model_input_names
    for start in range(0, len(rows), _TEXTS_AT_ONCE):
        chunk = [row[0] if len(row) == 1 else tuple(row) for row in rows[start : start + _TEXTS_AT_ONCE]]
        for encoding in tokenizer.pretrained(chunk, truncation=True, max_length=longest).encodings:
            ids = np.array(encoding.ids, np.int32)
            second_from = encoding.type_ids.index(1) if has_segments and 1 in encoding.type_ids else len(ids)
            yield Encoded(ids, second_from, is_cut=bool(encoding.overflowing))
    tokenizer.pretrained.backend_tokenizer.no_truncation()  # Otherwise the setting is saved with the tokenizer.


def encode_words(tokenizer: Tokenizer, words: Sequence[str], longest: int) -> list[Encoded]:
    """Encodes a sentence for tagging. A long one becomes several sequences, so that no word is left out."""
    pieces = tokenizer.encode([f" {word}" if number else word for number, word in enumerate(words)])
    # A word that the normalizer removes completely still needs a token to predict at.
    placeholder = np.array([tokenizer.mask_id if tokenizer.unknown_id < 0 else tokenizer.unknown_id])
    return in_windows(tokenizer, [piece if len(piece) else placeholder for piece in pieces], longest)


def in_windows(tokenizer: Tokenizer, words: Sequence[NDArray[np.integer]], longest: int) -> list[Encoded]:
    """Fills sequences with whole words, in order. Each word's first token is a position to predict at."""
    room = tokenizer.room(longest)
    used = 0
    windows: list[list[NDArray[np.integer]]] = []
    for word in words:
        if not windows or used + len(word) > room:
            windows.append([word[:room]])
            used = len(word)
        else:
            windows[-1].append(word)
            used += len(word)
    encoded = []
    for window in windows:
        ids = tokenizer.frame(np.concatenate(window)).astype(np.int32)
        places = [*itertools.accumulate(map(len, window[:-1]), initial=len(tokenizer.prefix))]
        encoded.append(Encoded(ids, len(ids), places, text_end=len(ids) - len(tokenizer.suffix)))
    return encoded
