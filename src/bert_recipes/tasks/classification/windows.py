"""Reads a long text in overlapping windows, and pools their logits into one prediction.

Training, scoring and prediction all cut with `encode_documents` and pool with `pooled`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.interface import Encoder
from bert_recipes.model.modeling import IGNORED_LABEL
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
    from_end = tokenizer.pretrained.truncation_side == "left"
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


def pooled(logits: Tensor, counts: Sequence[int], is_regression: bool) -> Tensor:
    """Returns a row for each document, from a row for each window. `counts` are the documents' numbers of windows.

    Numbers are averaged. A class gets the logarithm of the mean of exp(logit), which lies between the mean and the
    maximum: one window can decide, however many others there are, and yet all of them get a gradient.
    """
    if len(logits) == len(counts):
        return logits
    documents = logits.float().split([*counts])
    return torch.stack([own.mean(0) if is_regression else own.logsumexp(0) - math.log(len(own)) for own in documents])


@dataclass(frozen=True, kw_only=True)
class WindowBatch(Batch):
    """A batch whose sequences are windows, in the order of their documents. A document's first one has its target."""

    counts: list[int]  # The number of windows of each document.
    most_windows: int | None = None  # In one forward pass.

    @property
    def samples(self) -> int:
        return len(self.counts)

    def split(self, rows: int) -> list[Batch]:
        """Returns microbatches of whole documents with at most `rows` windows. A longer document is alone in one."""
        groups: list[list[int]] = []
        for count in self.counts:
            if groups and sum(groups[-1]) + count <= rows:
                groups[-1].append(count)
            else:
                groups.append([count])
        edges = itertools.pairwise(itertools.accumulate(map(sum, groups), initial=0))
        return [
            WindowBatch(**vars(self.rows(*edge)), counts=counts, most_windows=rows)
            for counts, edge in zip(groups, edges, strict=True)
        ]

    def longest_first(self) -> tuple[Batch, NDArray[np.int64]]:
        """Returns the windows as an encoder takes them, each with a target, and where each has gone."""
        order = np.argsort(-np.array(self.lengths), kind="stable")
        starts, lengths = self.starts[order], np.array(self.lengths)[order]
        offsets = np.concatenate([np.arange(length) for length in lengths])
        tokens = np.repeat(starts, lengths) + offsets
        segments = None if self.segments is None else self.segments[tokens]
        labels = np.where(offsets == 0, 0, IGNORED_LABEL)
        return Batch(self.input_ids[tokens], labels, lengths.tolist(), segments), np.argsort(order)


def document_logits(encoder: Encoder, batch: Batch, is_regression: bool) -> Tensor:
    """Returns `encoder.logits`, with each document's windows pooled.

    A document with more windows than a microbatch holds runs in parts, which are computed again in the backward pass.
    Its length therefore does not change the memory that a step needs.
    """
    if not isinstance(batch, WindowBatch):
        return encoder.logits(batch)
    windows, places = batch.longest_first()
    order = encoder.to_device(places)
    parts = windows.split(batch.most_windows or len(places))
    if len(parts) > 1 and torch.is_grad_enabled():
        # `checkpoint` restores the random generator and the autocast of the devices that its arguments are on.
        logits = [checkpoint(lambda part, _: encoder.logits(part), part, order, use_reentrant=False) for part in parts]
    else:
        logits = [encoder.logits(part) for part in parts]
    return pooled(torch.cat(logits)[order], batch.counts, is_regression)


class Documents(Examples):
    """Examples among which some may be a `Document`. A sample is a whole document, and a sequence is a window."""

    def __init__(self, sequences: Sequence[Encoded], *arguments: Any, **options: Any) -> None:
        super().__init__(sequences, *arguments, **options)
        self.max_seq_len = max(len(window.ids) for sequence in sequences for window in windows_of(sequence))

    def batch(self, request: Request) -> Batch:
        batch = super().batch(request)
        if not any(isinstance(self._sequences[number], Document) for number in request.sample_ids):
            return batch
        documents = [windows_of(self._sequences[target - self._firsts[0]]) for target in batch.targets]
        lengths = [len(window.ids) for windows in documents for window in windows]
        return WindowBatch(**vars(replace(batch, lengths=lengths)), counts=[*map(len, documents)])

    __getitem__ = batch

    def worst_case(self, rows: int) -> Batch:
        """Returns `rows` full windows, which is the most that a forward pass gets."""
        longest = super().worst_case(1)
        if not isinstance(longest, WindowBatch):
            return super().worst_case(rows)
        first = longest.rows(0, 1)
        segments = None if first.segments is None else np.tile(first.segments, rows)
        return Batch(np.tile(first.input_ids, rows), np.tile(first.labels, rows), first.lengths * rows, segments)
