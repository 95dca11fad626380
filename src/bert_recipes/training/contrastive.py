"""A loss over the vectors of the whole global batch, whose gradient is still taken a microbatch at a time.

This is gradient caching (Gao et al., 2021). A first pass without gradients gives every vector. The loss and its
gradient by each vector follow from those. A second pass then takes that gradient back through the model.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bert_recipes import distributed
from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.training.objective import Objective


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

    def _cache_gradients(self, own: list[Tensor]) -> None:
        """`own` has the vectors of each of this rank's microbatches."""
        labels = np.concatenate([part.batch.targets for part in self._cached])
        ranks = distributed.all_gather((labels, torch.cat(own).detach().cpu()))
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
            own = [self._seeded_vectors(part) for part in self._cached]
        torch.clear_autocast_cache()  # It may now hold casts of the weights that pass no gradient on.
        self._cache_gradients(own)
        return own[0] if is_alone else None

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
