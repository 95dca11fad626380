"""Cuts a long text into overlapping windows. Training, scoring and prediction all use `encode_documents`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.tokenization.tokenizer import Tokenizer

MAX_DOCUMENT_LEN = 8192
_OVERLAPS_A_WINDOW = 8


def window_settings(max_document_len: int, length: int) -> ModelMetadata:
    """Returns what a model stores to read so many tokens of a text. It is empty if one window is all that it reads."""
    if max_document_len <= length:
        return {}
    return {"max_document_len": max_document_len, "overlap": length // _OVERLAPS_A_WINDOW}


class Document(Encoded):
    """A row that takes several windows. Its `ids` are theirs end to end, and it has one target."""

    __slots__ = ("windows",)

    def __init__(self, windows: Sequence[Encoded], is_cut: bool) -> None:
        ids = np.concatenate([window.ids for window in windows])
        super().__init__(ids, len(ids), is_cut=is_cut)
        views = np.split(ids, np.cumsum([len(window.ids) for window in windows[:-1]]))
        self.windows = [replace(window, ids=view) for window, view in zip(windows, views, strict=True)]

    @property
    def segments(self) -> NDArray[np.int64]:
        return np.concatenate([window.segments for window in self.windows])


def windows_of(sequence: Encoded) -> Sequence[Encoded]:
    return sequence.windows if isinstance(sequence, Document) else [sequence]


def _pieces(ids: NDArray[Any], size: int, overlap: int, from_end: bool) -> list[NDArray[Any]]:
    """Cuts as a tokenizer does with `stride` and `return_overflowing_tokens`."""
    if from_end:
        return [piece[::-1] for piece in _pieces(ids[::-1], size, overlap, False)]
    if len(ids) <= size:
        return [ids]
    overlap = min(overlap, size // 2)
    return [ids[start : start + size] for start in range(0, len(ids) - overlap, size - overlap)]


def _windows(tokenizer: Tokenizer, texts: Sequence[NDArray[Any]], length: int, overlap: int) -> list[Encoded]:
    """Of a pair, the shorter text is whole in every window if it fits in half. Otherwise both move on in step."""
    from_end = not tokenizer.keeps_start
    if len(texts) == 1:
        framed = map(tokenizer.frame, _pieces(texts[0], tokenizer.room(length), overlap, from_end))
        return [Encoded(ids.astype(np.int32), len(ids)) for ids in framed]
    room = length - len(tokenizer.frame_pair(np.zeros(0), np.zeros(0))[0])
    if room < 2:
        return []
    shorter = min(*map(len, texts), room // 2)
    sizes = (shorter, room - shorter) if len(texts[0]) <= len(texts[1]) else (room - shorter, shorter)
    sides = [_pieces(ids, size, overlap, from_end) for ids, size in zip(texts, sizes, strict=True)]
    count = max(map(len, sides))
    pairs = (tokenizer.frame_pair(*(side[n * len(side) // count] for side in sides)) for n in range(count))
    return [Encoded(ids.astype(np.int32), second_from) for ids, second_from in pairs]


def encode_documents(
    tokenizer: Tokenizer, rows: Sequence[Sequence[str]], length: int, metadata: ModelMetadata
) -> Iterator[Encoded]:
    """Encodes rows of one or two texts. One that `length` would cut becomes a `Document`, if the model reads those."""
    limit = metadata.get("max_document_len", 0)
    before, after = len(tokenizer.prefix), len(tokenizer.suffix)
    for row, first in zip(rows, encode_texts(tokenizer, rows, length), strict=True):
        if not first.is_cut or limit <= length:
            yield first
            continue
        whole = [*encode_texts(tokenizer, [[text] for text in row], before + limit + after)]
        texts = [text.ids[before : len(text.ids) - after] for text in whole]
        windows = _windows(tokenizer, texts, length, metadata["overlap"])
        yield Document(windows, any(text.is_cut for text in whole)) if windows else first
