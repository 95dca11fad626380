"""Runs an encoder for a scorer, in batches of a bounded number of tokens, and leaves it as it was."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.tokenizer import Ids

Progress = Callable[[int, int], None]  # It is called after each batch with the tokens done, and the tokens in all.

TOKENS_A_BATCH = {"cpu": 4096, "other": 8192}  # A CPU gains little from more, as the states outgrow its cache.
_MOST_LOGITS = 1 << 26  # This bounds a head that makes logits for every position, to 256 MB.
_ROWS_SORTED_AT_ONCE = 16384


class Scorer(Protocol):
    """A measure that is prepared once for a tokenizer, and then scores any number of encoders."""

    counts: dict[str, int]  # How much data the scores rest on.

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]: ...


class FileScorer(Scorer, Protocol):
    """A scorer of a fine-tuned model on a labelled file."""

    def judge(self, encoder: Encoder, progress: Progress | None = None) -> tuple[dict[str, Estimate], dict[str, Any]]:
        """Returns the scores, and further values for the JSON, such as `per_class` and `confusion`."""


@dataclass(slots=True)
class Query:
    """One input sequence with its special tokens, and what to read from the model's output."""

    ids: Ids
    places: Sequence[int] | Ids  # They are in rising order.
    tokens: Ids | None = None  # The tokens whose probabilities are wanted: (places, candidates).
    segments: Ids | None = None


@contextlib.contextmanager
def evaluating(encoder: Encoder) -> Iterator[None]:
    """Within this, the encoder runs without dropout or gradients, in fp32, on an attention kernel that allows fp32.

    In bf16, two close log-probabilities would often round to a tie.
    Compiled blocks run uncompiled, since fp32 would need a new graph in the middle of a training run.
    """
    modes = [(module, module.training) for module in encoder.modules()]
    try:
        # BigBird builds new layers when it meets a short input, which draws random numbers.
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.autocast(encoder.device.type, enabled=False),
            torch.compiler.set_stance("force_eager"),
            encoder.dry_run(),
        ):
            encoder.eval()
            yield
    finally:
        encoder.train(modes[0][1])
        for module, was_training in modes:
            module.training = was_training


def _batches(queries: Sequence[Query], most_tokens: int) -> Iterator[list[int]]:
    """Yields the numbers of each batch's queries, longest first. Even padded, a batch stays within `most_tokens`."""
    order = sorted(range(len(queries)), key=lambda number: -len(queries[number].ids))
    start = 0
    while start < len(order):
        rows = max(most_tokens // len(queries[order[start]].ids), 1)
        yield order[start : start + rows]
        start += rows


def _as_batch(queries: Sequence[Query]) -> Batch:
    lengths = [len(query.ids) for query in queries]
    labels = np.full(sum(lengths), IGNORED_LABEL)
    starts = itertools.accumulate(lengths, initial=0)
    labels[[start + place for start, query in zip(starts, queries, strict=False) for place in query.places]] = 0
    segments = [query.segments for query in queries if query.segments is not None]
    ids = np.concatenate([query.ids for query in queries]).astype(np.int64)
    return Batch(ids, labels, lengths, np.concatenate(segments) if segments else None)


def _by_query(output: Tensor, queries: Sequence[Query]) -> list[NDArray[Any]]:
    return np.split(output.float().cpu().numpy(), np.cumsum([len(query.places) for query in queries])[:-1])


class Runner:
    """Gives one result for each query, in their order. Use it within `evaluating`."""

    def __init__(self, encoder: Encoder, tokens: int, progress: Progress | None) -> None:
        """`tokens` is the length of all the queries that will come, for `progress`."""
        self._encoder = encoder
        self._progress = progress
        self._done = 0
        self._total = tokens
        self._tokens_a_batch = TOKENS_A_BATCH.get(encoder.device.type, TOKENS_A_BATCH["other"])

    def states(self, queries: Iterable[Query], averaged: bool = False) -> Iterator[NDArray[Any]]:
        """Yields the final hidden states, (places, hidden), or if `averaged` their mean, (1, hidden)."""

        def read(batch: Batch, rows: Sequence[Query]) -> list[NDArray[Any]]:
            states = _by_query(self._encoder.states(batch), rows)
            return [own.mean(0, keepdims=True) for own in states] if averaged else states

        return self._each(queries, self._tokens_a_batch, read)

    def logits(self, queries: Iterable[Query]) -> Iterator[NDArray[Any]]:
        """Yields the outputs of a classifier's or a tagger's head: (places, classes)."""
        return self.outputs(queries, self._encoder.logits)

    def outputs(self, queries: Iterable[Query], run: Callable[[Batch], Tensor]) -> Iterator[NDArray[Any]]:
        """Yields each query's rows of what `run` returns, which has a row for each of a batch's targets."""
        return self._each(queries, self._tokens_a_batch, lambda batch, rows: _by_query(run(batch), rows))

    def predictions(self, queries: Iterable[Query], vocabulary: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yields the log-probabilities of a query's tokens, (places, candidates), and the likeliest ids, (places,)."""

        def read(batch: Batch, rows: Sequence[Query]) -> list[NDArray[Any]]:
            wanted = np.concatenate([row.tokens for row in rows if row.tokens is not None]).astype(np.int64)
            tokens = self._encoder.to_device(wanted)
            parts = []
            for logits in self._encoder.masked_lm_logits(batch):
                own, tokens = tokens[: len(logits)], tokens[len(logits) :]
                scores = logits[:, :vocabulary].float().log_softmax(1)  # Later rows only pad the table.
                parts.append(torch.cat([scores.gather(1, own), scores.argmax(1, keepdim=True).float()], 1))
            return _by_query(torch.cat(parts), rows)

        most_tokens = self._tokens_a_batch
        if not getattr(self._encoder, "sparse_head", True):
            most_tokens = min(most_tokens, _MOST_LOGITS // vocabulary)
        for result in self._each(queries, most_tokens, read):
            yield result[:, :-1].astype(np.float64), result[:, -1].astype(np.int64)

    def _each(
        self, queries: Iterable[Query], most_tokens: int, read: Callable[[Batch, Sequence[Query]], list[NDArray[Any]]]
    ) -> Iterator[NDArray[Any]]:
        rest = iter(queries)
        while chunk := list(itertools.islice(rest, _ROWS_SORTED_AT_ONCE)):
            results: dict[int, NDArray[Any]] = {}
            for numbers in _batches(chunk, most_tokens):
                rows = [chunk[number] for number in numbers]
                batch = _as_batch(rows)
                results.update(zip(numbers, read(batch, rows), strict=True))
                self._done += len(batch.input_ids)
                if self._progress:
                    self._progress(self._done, self._total)
            yield from (results[number] for number in range(len(chunk)))


def token_count(queries: Iterable[Query]) -> int:
    return sum(len(query.ids) for query in queries)
