"""Batches the windows of long texts, and pools their logits into one prediction."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import Encoder
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tasks.classification.documents import Document, windows_of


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
