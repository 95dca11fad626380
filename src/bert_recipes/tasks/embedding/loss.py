"""The contrastive loss. It is over the vectors of the whole global batch, but its gradient is taken by microbatch.

This is gradient caching (Gao et al., 2021). A first pass without gradients gives every vector. The loss and its
gradient by each vector follow from those. A second pass then takes that gradient back through the model.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes import distributed
from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.sentence import SentenceHead
from bert_recipes.training.objective import Objective

if TYPE_CHECKING:
    from torchmetrics import Metric

_QUERIES_AT_ONCE = 1024


def vectors_of(encoder: Encoder, head: SentenceHead, batch: Batch) -> Tensor:
    """Pools each sequence from its target on. An empty batch gives no vector, but that still has a gradient."""
    everywhere = Batch(batch.input_ids, np.zeros_like(batch.input_ids), batch.lengths, batch.segments)
    states = encoder.states(everywhere)
    if not batch.lengths:
        return head(states[:, None], states.new_ones(0))
    lengths, skipped = map(encoder.to_device, (np.array(batch.lengths), batch.positions - batch.starts))
    return head(encoder.padded(states, batch.lengths), lengths, skipped)


@dataclass
class _Microbatch:
    batch: Batch
    seed: int  # Both passes must draw the same dropout.
    gradient: Tensor | None = None


class GradientCaching(Objective):
    """Each sequence has one target, whose label tells the subclass what the sequence is."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._step: list[Batch] = []  # The microbatches of a step that has not begun yet.
        self._cached: list[_Microbatch] = []  # Those whose second pass is still to come.
        self._loss = torch.zeros(())
        self._sequences = 0  # In the global batch.

    @abstractmethod
    def vectors(self, batch: Batch) -> Tensor:
        """Returns a vector for each sequence."""

    @abstractmethod
    def loss_terms(self, vectors: Tensor, labels: NDArray[np.int64]) -> Iterator[Tensor]:
        """Yields scalars whose sum is the loss. Each is differentiated alone, so that they may be large together."""

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        parts = batch.split(rows)
        if self.training:
            self._step = [*parts]
        return parts

    def _seeded_vectors(self, part: _Microbatch) -> Tensor:
        torch.default_generator.manual_seed(part.seed)
        if self.encoder.device.type == "cuda":
            torch.cuda.manual_seed(part.seed)
        return self.vectors(part.batch).float()

    def _cache_gradients(self, local: list[Tensor]) -> None:
        """`local` has the vectors of each of this rank's microbatches."""
        labels = np.concatenate([part.batch.targets for part in self._cached])
        ranks = distributed.all_gather((labels, torch.cat(local).detach().cpu()))
        # In the order of their labels, the sums are the same however the batch was split.
        everyones = np.concatenate([labels for labels, _ in ranks])
        order = np.argsort(everyones, kind="stable")
        device = self.encoder.device
        vectors = torch.cat([vectors for _, vectors in ranks])[order].to(device).requires_grad_()
        self._loss = torch.zeros((), device=device)
        with torch.autocast(device.type, enabled=False):
            for term in self.loss_terms(vectors, everyones[order]):
                term.backward()
                self._loss += term.detach()
        assert vectors.grad is not None
        self._sequences = len(everyones)
        for part in self._cached:
            part.gradient = vectors.grad[self.encoder.to_device(np.searchsorted(everyones[order], part.batch.targets))]

    def _begin_step(self) -> Tensor | None:
        """Returns the vectors of a step's only microbatch, which then needs no second pass."""
        seeds = torch.randint(2**62, (len(self._step),)).tolist()
        self._cached = [_Microbatch(batch, seed) for batch, seed in zip(self._step, seeds, strict=True)]
        self._step = []
        is_alone = len(self._cached) == 1
        with torch.set_grad_enabled(is_alone):
            local = [self._seeded_vectors(part) for part in self._cached]
        torch.clear_autocast_cache()  # It may now hold casts of the weights that pass no gradient on.
        self._cache_gradients(local)
        return local[0] if is_alone else None

    def loss(self, batch: Batch) -> Tensor:
        if not (self._step or self._cached):  # Before training, a batch is tried by itself.
            vectors = self.vectors(batch).float()
            return sum(self.loss_terms(vectors, batch.targets), start=0 * vectors.sum())
        kept = self._begin_step() if self._step else None
        part = self._cached.pop(0)
        assert part.gradient is not None
        linear = ((self._seeded_vectors(part) if kept is None else kept) * part.gradient).sum()
        # The trainer weights this by the microbatch's share of the sequences, which the factor undoes.
        # The value is the global loss, and only the gradient comes from `linear`.
        return self._loss + (linear - linear.detach()) * self._sequences / max(batch.target_count, 1)


class InBatchNegatives(GradientCaching):
    """Every other document in the global batch is a negative for a query, unless it is a copy of one of its positives.

    A batch's labels number the training texts. Each example has its query, then its positive, then its negatives.

    Args:
        is_query: For each text, whether it is a query.
        copies: For each text, a number that its copies share.
        widths: The loss is the mean of those on the vectors' starts of these lengths. None is the whole vector.
    """

    def __init__(
        self,
        encoder: Encoder,
        head: SentenceHead,
        is_query: NDArray[np.bool_],
        copies: NDArray[np.int64],
        scale: float,
        metrics: "Mapping[str, Metric]",
        widths: Sequence[int | None] = (None,),
    ) -> None:
        super().__init__(encoder)
        self._widths = widths
        self.sentence = head
        encoder.find_sentence_head = lambda: head
        self._is_query = is_query
        self._copies = copies
        self._scale = scale
        self._metrics = metrics

    def vectors(self, batch: Batch) -> Tensor:
        return vectors_of(self.encoder, self.sentence, batch)

    def loss_terms(self, vectors: Tensor, labels: NDArray[np.int64]) -> Iterator[Tensor]:
        documents = np.flatnonzero(~self._is_query[labels])
        queries = np.flatnonzero(self._is_query[labels] & np.isin(labels + 1, labels))
        positives = np.searchsorted(labels[documents], labels[queries] + 1)
        asked, texts = self._copies[labels[queries]], self._copies[labels[documents]]
        matches: dict[int, list[int]] = {}  # The same query may come with several positives.
        for query, positive in zip(asked.tolist(), texts[positives].tolist(), strict=True):
            matches.setdefault(query, []).append(positive)
        to_device = self.encoder.to_device
        for first in range(0, len(queries), _QUERIES_AT_ONCE):
            rows = slice(first, first + _QUERIES_AT_ONCE)
            is_no_negative = np.stack([np.isin(texts, matches[query]) for query in asked[rows].tolist()])
            is_no_negative[np.arange(len(is_no_negative)), positives[rows]] = False
            for width in self._widths:
                unit = F.normalize(vectors[:, :width])
                logits = self._scale * unit[to_device(queries[rows])] @ unit[to_device(documents)].T
                logits = logits.masked_fill(to_device(is_no_negative), -torch.inf)
                total = F.cross_entropy(logits, to_device(positives[rows]), reduction="sum")
                yield total / (len(queries) * len(self._widths))

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        return {"predictions": self.vectors(batch).float(), "targets": torch.from_numpy(batch.targets)}

    def metrics(self) -> "dict[str, Metric]":
        return {**self._metrics}
