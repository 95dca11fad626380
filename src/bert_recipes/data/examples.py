"""Sequences in memory, in the form that the loader reads."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.inputs import Encoded
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.model.modeling import IGNORED_LABEL


class Examples:
    """A batch's labels are not the answers themselves but their indices in `answers`.

    One kind of batch then serves classes, numbers and tags, and an evaluation knows which rows it has seen.

    Args:
        sequences: Each has a target at each of its `places`.
        answers: An entry for each target. Training and evaluation examples share one array.
        first: The index in `answers` of the first sequence's first target.
        shuffle_seed: Without it, the sequences are read in their order.
        meaning: What else must stay the same for a run to be resumed, such as the names of the classes.
    """

    predownload: int | None = 0
    stream_names: Sequence[str] = ()

    def __init__(
        self,
        sequences: Sequence[Encoded],
        answers: NDArray[Any],
        first: int = 0,
        shuffle_seed: int | None = None,
        meaning: tuple[object, ...] = (),
    ) -> None:
        self._sequences = sequences
        self._answers = answers
        self._firsts = [*itertools.accumulate((len(sequence.places) for sequence in sequences), initial=first)]
        self.max_seq_len = max(len(sequence.ids) for sequence in sequences)
        self.mix = Mix([StreamOrder([0], [len(sequences)], shuffle_seed)], [len(sequences)])
        digest = hashlib.sha256(repr((*meaning, shuffle_seed)).encode())
        for part in (*(sequence.ids for sequence in sequences), answers[first : self.end]):
            digest.update(part.tobytes())
        self.fingerprint = digest.hexdigest()

    @property
    def end(self) -> int:
        """The index after its last target."""
        return self._firsts[-1]

    def _labels(self, number: int) -> NDArray[np.int64]:
        """Returns a label for each token of one sequence."""
        sequence = self._sequences[number]
        labels = np.full(len(sequence.ids), IGNORED_LABEL)
        labels[[*sequence.places]] = range(self._firsts[number], self._firsts[number + 1])
        return labels

    def batch(self, request: Request) -> Batch:
        numbers = sorted(request.sample_ids, key=lambda number: -len(self._sequences[number].ids))
        rows = [self._sequences[number] for number in numbers]
        return Batch(
            input_ids=_joined([row.ids for row in rows]),
            labels=_joined([self._labels(number) for number in numbers]),
            lengths=[len(row.ids) for row in rows],
            segments=_joined([row.segments for row in rows]),
        )

    __getitem__ = batch

    def second_texts(self, batch: Batch) -> NDArray[np.bool_]:
        """Marks the tokens of a pair's second text, or of a summary."""
        return np.asarray(batch.segments) > 0

    def _longest(self) -> int:
        return max(range(len(self._sequences)), key=lambda number: len(self._sequences[number].ids))

    def worst_case(self, rows: int) -> Batch:
        return self.batch(Request([self._longest()] * rows, 0, 0))

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        return set()


def _joined(arrays: Sequence[NDArray[np.integer]]) -> NDArray[np.int64]:
    return np.concatenate([np.empty(0, np.int64), *arrays])
