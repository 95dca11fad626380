"""The one kind of batch that all tasks train on, and how the loader asks a dataset for one.

A `Request` names the samples and the step's `Stage`, which the `Curriculum` gives. `Samples` turn it into a `Batch`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.model.modeling import IGNORED_LABEL

NO_SENTENCE_LABEL = -1

_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly from 0 to 1, however few they are.

_ASSUMED_SAMPLES = 2**50


class Candidates(NamedTuple):
    """The tokens that a sampled softmax scores."""

    ids: NDArray[np.int64]  # They are in ascending order.
    log_weights: NDArray[np.float32]  # Each is added to its token's logit.

    def places_of(self, targets: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.ids, targets)


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end with no padding, longest first. The arrays are on the host.

    `labels` has an entry for each token. A position whose label is not `IGNORED_LABEL` is a target:
    the model predicts there, and the loss is a mean over the targets.
    """

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    lengths: list[int]
    segments: NDArray[np.int64] | None = None
    packing: tuple[int, int] | None = None  # For packed samples: how many these sequences came from, and max_seq_len.
    streams: list[str] | None = None  # Where the data mixes named streams: that of each sequence.
    is_causal: bool = False  # Each label is the next token, so no token may see those that follow it.
    sentence_labels: NDArray[np.int64] | None = None  # For a `sentence_loss`: that of each sequence.
    candidates: Candidates | None = None  # With a sampled softmax: the only tokens that `masked_lm_loss` scores.

    @property
    def starts(self) -> NDArray[np.int64]:
        """Where each sequence begins."""
        lengths = np.array(self.lengths, np.int64)
        return np.cumsum(lengths) - lengths

    @property
    def samples(self) -> int:
        return self.packing[0] if self.packing else len(self.lengths)

    @property
    def positions(self) -> NDArray[np.int64]:
        """Where the targets are."""
        return np.flatnonzero(self.labels != IGNORED_LABEL)

    @property
    def targets(self) -> NDArray[np.int64]:
        """The labels at `positions`."""
        return self.labels[self.positions]

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED_LABEL))

    def unscored_tokens(self, vocabulary: int) -> int:
        """Returns how many of the vocabulary's tokens a sampled softmax leaves out."""
        return vocabulary - len(self.candidates.ids) if self.candidates else 0

    def split(self, rows: int) -> list["Batch"]:
        """Returns microbatches that take no more room than `rows` samples, even padded. An empty batch gives one."""
        parts: list[Batch] = []
        row = 0
        while row < len(self.lengths) or not parts:
            count = max(rows * self.packing[1] // self.lengths[row], 1) if self.packing and self.lengths else rows
            parts.append(self.rows(row, row + count))
            row += count
        return parts

    def rows(self, start: int, stop: int) -> "Batch":
        tokens = slice(sum(self.lengths[:start]), sum(self.lengths[:stop]))
        segments = None if self.segments is None else self.segments[tokens]
        streams = None if self.streams is None else self.streams[start:stop]
        arrays = (self.input_ids[tokens], self.labels[tokens])
        of_sentences = None if self.sentence_labels is None else self.sentence_labels[start:stop]
        lengths = self.lengths[start:stop]
        return Batch(*arrays, lengths, segments, None, streams, self.is_causal, of_sentences, self.candidates)

    def by_stream(self) -> list["Batch"]:
        """Returns a batch for each stream that this one has."""
        if not self.streams:
            return [self]
        parts = []
        for name in dict.fromkeys(self.streams):
            in_stream = np.array(self.streams) == name
            tokens = np.repeat(in_stream, self.lengths)
            lengths = np.array(self.lengths)[in_stream].tolist()
            segments = None if self.segments is None else self.segments[tokens]
            streams = [name] * len(lengths)
            of_sentences = None if self.sentence_labels is None else self.sentence_labels[in_stream]
            arrays = (self.input_ids[tokens], self.labels[tokens])
            parts.append(Batch(*arrays, lengths, segments, self.packing, streams, sentence_labels=of_sentences))
        return parts


def worst_case(rows: int, length: int, mask_rate: float, token: int) -> Batch:
    """Returns full rows, with as many masked tokens as the draw gives once in a billion batches."""
    tokens = rows * length
    masked = min(math.ceil(tokens * mask_rate + 6 * math.sqrt(tokens * mask_rate * (1 - mask_rate))), tokens)
    return Batch(np.full(tokens, token), np.where(np.arange(tokens) < masked, token, IGNORED_LABEL), [length] * rows)


@dataclass(frozen=True)
class Stage:
    """How one step's text becomes inputs and targets."""

    is_causal: bool = False
    mask_rate: float | None = None  # None means the dataset's rate.
    is_softmax_sampled: bool = False


@dataclass(frozen=True)
class Curriculum:
    """What changes in the course of pre-training: a causal first stage, the masking rate, and the softmax."""

    total_steps: int = 0
    causal_steps: int = 0
    mask_rates: tuple[float, float] | None = None  # Those of the first masked step and of the last.
    sampled_softmax_steps: int = 0

    def _mask_rate(self, step: int) -> float | None:
        if self.mask_rates is None or step <= self.causal_steps:
            return None
        first, last = self.mask_rates
        progress = min((step - self.causal_steps - 1) / max(self.total_steps - self.causal_steps - 1, 1), 1)
        return first + (last - first) * progress

    def stage(self, step: int) -> Stage:
        """Returns the stage of a step. The first step is step 1."""
        return Stage(step <= self.causal_steps, self._mask_rate(step), step <= self.sampled_softmax_steps)

    def stage_of_trial(self, number: int) -> Stage:
        """Returns the stage for a step that is only timed. Trials 1, 2, 3 and so on are spread over the whole run."""
        return self.stage(1 + int(number * _GOLDEN_RATIO % 1 * self.total_steps))


@dataclass(frozen=True)
class Request:
    """One rank's part of a batch. The main process makes these, so workers need no state."""

    sample_ids: list[int]
    epoch: int
    step: int
    predownload: tuple[int, ...] = ()  # Shards to start fetching in the background.
    stage: Stage = Stage()


class Samples(Protocol):
    """What the loader reads: masked shards, or examples in memory."""

    mix: Mix
    max_seq_len: int
    predownload: int | None
    stream_names: Sequence[str]  # It is empty unless several streams are mixed.

    @property
    def fingerprint(self) -> str:
        """Changes when the samples or their order do."""

    def batch(self, request: Request) -> Batch: ...

    def worst_case(self, rows: int) -> Batch:
        """Returns the batch of `rows` samples that takes the most memory."""

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        """Returns the shards that are being read at a position, if any would have to be fetched."""


class AssumedCorpus:
    """Stands in for a corpus that is not on this machine, so that a run can be planned. It has endless full rows."""

    predownload: int | None = 0
    stream_names: Sequence[str] = ()

    def __init__(self, length: int, mask_rate: float, token: int, fingerprint: str) -> None:
        self.max_seq_len = length
        self.fingerprint = fingerprint
        self.mix = Mix([StreamOrder([0], [_ASSUMED_SAMPLES], None)], [_ASSUMED_SAMPLES])
        self._mask_rate = mask_rate
        self._token = token

    def batch(self, request: Request) -> Batch:
        tokens = len(request.sample_ids) * self.max_seq_len
        is_masked = np.diff((np.arange(tokens + 1) * self._mask_rate).astype(int)) > 0
        labels = np.where(is_masked, self._token, IGNORED_LABEL)
        return Batch(np.full(tokens, self._token), labels, [self.max_seq_len] * len(request.sample_ids))

    def worst_case(self, rows: int) -> Batch:
        return worst_case(rows, self.max_seq_len, self._mask_rate, self._token)

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        return set()
