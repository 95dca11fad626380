"""Runs an `Encoder` on encoded texts for the scorers, and shows the progress."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bert_recipes.console import print_line
from bert_recipes.data.batch import Batch
from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import Encoder
from bert_recipes.inference.batching import MOST_LOGITS, ROWS_SORTED_AT_ONCE, Input, Output, in_batches
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.tokenizer import Ids

Progress = Callable[[int, int], None]  # It is called after each batch with the tokens done, and the tokens in all.
# A runner that is given no `progress` reports here. A time budget sets it, to time a scorer on its first batches.
DEFAULT_PROGRESS: ContextVar[Progress | None] = ContextVar("progress", default=None)

TOKENS_A_BATCH = {"cpu": 4096, "other": 8192}  # A CPU gains little from more, as the states outgrow its cache.
_BAR_WIDTH = 24
_SECONDS_BETWEEN_BARS = {True: 0.1, False: 15.0}  # The key says whether stderr is a terminal.


class MaskedInput(Encoded):
    """A sequence with masks at `places`, and the `tokens` whose probabilities are wanted: (places, candidates)."""

    __slots__ = ("tokens",)

    def __init__(self, ids: Ids, places: Sequence[int] | Ids, tokens: Ids) -> None:
        super().__init__(ids, len(ids), np.asarray(places).tolist())
        self.tokens = tokens


def token_count(sequences: Iterable[Encoded]) -> int:
    return sum(len(sequence.ids) for sequence in sequences)


def padded(rows: Sequence[NDArray[Any]], padding: int) -> Tensor:
    """Stacks rows of integers, padded on the right."""
    return pad_sequence([*map(torch.from_numpy, rows)], batch_first=True, padding_value=padding).long()


def padded_inputs(encoder: Encoder, rows: Sequence[NDArray[Any]]) -> dict[str, Tensor]:
    """Returns rows of token ids as a `transformers` model takes them, on its device."""
    return {
        "input_ids": padded(rows, encoder.pad_id).to(encoder.device),
        "attention_mask": padded([np.ones_like(ids) for ids in rows], 0).to(encoder.device),
    }


def flat_batch(sequences: Sequence[Encoded]) -> Batch:
    """Returns the sequences as an `Encoder` takes them, with a target at each of their places."""
    lengths = [len(sequence.ids) for sequence in sequences]
    labels = np.full(sum(lengths), IGNORED_LABEL)
    starts = itertools.accumulate(lengths, initial=0)
    labels[[start + place for start, row in zip(starts, sequences, strict=False) for place in row.places]] = 0
    ids = np.concatenate([sequence.ids for sequence in sequences]).astype(np.int64)
    has_pairs = any(sequence.second_from < len(sequence.ids) for sequence in sequences)
    return Batch(ids, labels, lengths, np.concatenate([row.segments for row in sequences]) if has_pairs else None)


def by_sequence(output: Tensor, sequences: Sequence[Encoded]) -> list[NDArray[Any]]:
    """Splits an output that has a row for each target."""
    return np.split(output.float().cpu().numpy(), np.cumsum([len(sequence.places) for sequence in sequences])[:-1])


@contextlib.contextmanager
def evaluating(encoder: Encoder) -> Iterator[None]:
    """Runs the encoder without dropout or gradients and in fp32 inside the block, and then leaves it as it was.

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


class Runner:
    """Batches sequences of like length, and yields one result for each sequence, in their order.

    Args:
        total_tokens: The length of all the sequences that will come, for `progress`.
        most_tokens: The limit of one batch, with its padding. The default suits the encoder's device.
    """

    def __init__(
        self,
        encoder: Encoder,
        total_tokens: int = 0,
        progress: Progress | None = None,
        most_tokens: int | None = None,
    ) -> None:
        self._encoder = encoder
        self._total_tokens = total_tokens
        self._done_tokens = 0
        self._progress = progress or DEFAULT_PROGRESS.get()
        self._most_tokens = most_tokens or TOKENS_A_BATCH.get(encoder.device.type, TOKENS_A_BATCH["other"])

    def run(self, sequences: Iterable[Input], step: Callable[[list[Input]], Iterable[Output]]) -> Iterator[Output]:
        """Calls `step` on each batch's sequences, which come longest first. It returns a result for each."""

        def counted_step(rows: list[Input]) -> list[Output]:
            results = [*step(rows)]
            self._done_tokens += token_count(rows)
            if self._progress:
                self._progress(self._done_tokens, self._total_tokens)
            return results

        return in_batches(sequences, counted_step, self._most_tokens, ROWS_SORTED_AT_ONCE)

    def outputs(self, sequences: Iterable[Encoded], forward: Callable[[Batch], Tensor]) -> Iterator[NDArray[Any]]:
        """Yields each sequence's part of what `forward` returns, which is a row for each of a batch's targets."""
        return self.run(sequences, lambda rows: by_sequence(forward(flat_batch(rows)), rows))

    def mask_scores(
        self, sequences: Iterable[MaskedInput], vocabulary: int
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yields the log-probabilities of each one's tokens, (places, candidates), and the likeliest ids, (places,)."""

        def step(rows: list[MaskedInput]) -> list[NDArray[Any]]:
            tokens = self._encoder.to_device(np.concatenate([row.tokens for row in rows]).astype(np.int64))
            parts = []
            for logits in self._encoder.masked_lm_logits(flat_batch(rows)):
                candidates, tokens = tokens[: len(logits)], tokens[len(logits) :]
                scores = logits[:, :vocabulary].float().log_softmax(1)  # Later rows only pad the table.
                parts.append(torch.cat([scores.gather(1, candidates), scores.argmax(1, keepdim=True).float()], 1))
            return by_sequence(torch.cat(parts), rows)

        if not getattr(self._encoder, "sparse_head", True):  # Its head makes logits for every position.
            self._most_tokens = min(self._most_tokens, MOST_LOGITS // vocabulary)
        for result in self.run(sequences, step):
            yield result[:, :-1].astype(np.float64), result[:, -1].astype(np.int64)


@contextlib.contextmanager
def scoring(encoder: Encoder, total_tokens: int, progress: Progress | None) -> Iterator[Runner]:
    """Yields a runner within `evaluating`. Its results are lazy, so read them inside the block."""
    with evaluating(encoder):
        yield Runner(encoder, total_tokens, progress)


class ProgressBar:
    """Shows a runner's progress on stderr: a bar in a terminal, and an occasional line in a log."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._is_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._shown = self._start

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done < total and now - self._shown < _SECONDS_BETWEEN_BARS[self._is_terminal]:
            return
        self._shown = now
        seconds = now - self._start
        timing = f"{seconds * (total - done) / done:,.0f} s left" if done < total else f"{seconds:,.1f} s"
        line = f"[{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}] {100 * done // total:3}% {self._title}, {timing}"
        if not self._is_terminal:
            print_line(line, sys.stderr)
        else:  # The escape sequence clears the rest of the previous bar.
            print(f"\r{line}\x1b[K", end="" if done < total else "\n", file=sys.stderr, flush=True)
