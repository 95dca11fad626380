"""Texts in, plain results out. The results have the shapes that the pipelines of `transformers` give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from bert_recipes.console import notice
from bert_recipes.data.inputs import Encoded, Role, encode_texts
from bert_recipes.errors import UserError
from bert_recipes.inference.batching import in_batches
from bert_recipes.inference.runtime import DIVERGED, NotFinite, OutputKind, Runtime
from bert_recipes.labelled.columns import DefaultColumns
from bert_recipes.tokenization.tokenizer import show_first

if TYPE_CHECKING:
    from bert_recipes.encoders.loading import Trained

_WIDEST = 60

Text = tuple[str, ...]  # One text, or a pair.
_TEXT_AND_PAIR = ("text", "text_pair")
_TOKENS_A_ROW = 256  # Batches of longer rows have fewer of them.


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Returns the probabilities along the last axis."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.exp(-np.logaddexp(0, -logits))


def _is_finite(result: Any) -> bool:
    if isinstance(result, dict):
        return all(map(_is_finite, result.values()))
    if isinstance(result, list):
        return math.isfinite(sum(result)) if {*map(type, result)} == {float} else all(map(_is_finite, result))
    return not isinstance(result, float) or math.isfinite(result)


class Predictor(ABC):
    """A task's way to predict. `predict`, `serve` and the Python API all go through it."""

    task: ClassVar[str]  # Its name in messages and in the server's /ping.
    headers: ClassVar[tuple[str, ...]] = ("prediction",)  # Those of the columns that `rows` returns.
    takes_top_k: ClassVar[bool] = False
    null_top_k_is_all: ClassVar[bool] = False  # Whether a request's `"top_k": null` asks for all classes.
    takes_pairs: ClassVar[bool] = False
    output: ClassVar[OutputKind] = "logits"
    # The keys of an input in a request and in `predict --json`. A task with names of its own always takes both.
    input_keys: ClassVar[tuple[str, str]] = _TEXT_AND_PAIR
    columns: ClassVar[DefaultColumns | None] = (
        None  # The usual names in a file of inputs, if they are not classification's.
    )
    lone_result_is_bare: ClassVar[bool] = False  # Whether the server answers one input without a list around it.

    def __init__(
        self, model: "Trained | Runtime", device: str = "cpu", batch_size: int = 32, longest: int | None = None
    ) -> None:
        if not isinstance(model, Runtime):
            from bert_recipes.inference.torch_runtime import TorchRuntime

            model = TorchRuntime(model, device)
        self.runtime, self.description, self.tokenizer = model, model.description, model.tokenizer
        limit = self.description.longest_input
        if longest and limit and longest > limit:
            raise UserError(f"--max_seq_len is {longest}, but the model's position table ends at {limit}. Lower it.")
        if self.description.has_collapsed:
            notice(f"{self.description.path} has collapsed: it gave nearly all of its evaluation data the same answer.")
        self.longest: int = longest or self.description.usual_length
        self.tokenizer.room(self.longest)  # It refuses a length that leaves no room for text.
        self.device = model.device
        self._set_up(batch_size)

    def _set_up(self, batch_size: int) -> None:
        self.pairs = self.description.metadata.get("pairs") if self.takes_pairs else False  # None allows both.
        if self.input_keys != _TEXT_AND_PAIR:
            self.pairs = True
        self.rows_cut = 0
        self.last_sizes: list[tuple[int, bool]] = []  # The tokens of each input of the last call, and if it was cut.
        self.tokens_read = self.unknown_tokens = 0
        self.role: Role | None = None  # It picks an embedder's prompt.
        self.before_batch: Callable[[], None] = lambda: None  # The server raises from it to abandon a request.
        self.most_tokens = batch_size * _TOKENS_A_ROW  # In one padded batch.
        self._batch_size = batch_size

    # What a subclass defines.

    @abstractmethod
    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        """Returns a result for each text, of values that JSON has. Messages give the first text the number `first`."""

    def rows(self, result: Any) -> list[list[Any]]:
        """Returns one result as rows of a table for people."""
        return [[result]]

    def candidate_count(self, text: Text, top_k: int | None) -> int:
        """Returns how many of the vocabulary's tokens the result will list. The server limits that."""
        return 0

    def forward(self, rows: Sequence[Encoded]) -> Any:
        """Returns the model's output for one batch. It is a tensor, unless an int8 graph runs."""
        return self.runtime.outputs(rows, self.output)

    # What a subclass builds on.

    @property
    def cut_at(self) -> str:
        """Where the inputs that `rows_cut` counts were cut, for a message."""
        return f"{self.longest} tokens. See --max_seq_len"

    @property
    def needs_role(self) -> bool:
        """Whether the model has prompts, and none would be used."""
        return False

    def _encoded(self, texts: Sequence[Text]) -> Iterable[Encoded]:
        return encode_texts(self.tokenizer, texts, self.longest)

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        """Tokenizes the texts, and counts those that had to be cut."""
        sequences = list(self._encoded(texts))
        self.note_sizes((len(sequence.ids), sequence.is_cut) for sequence in sequences)
        return sequences

    def note_sizes(self, sizes: Iterable[tuple[int, bool]]) -> None:
        """Takes each input's number of tokens, and whether it was cut."""
        self.last_sizes += (sizes := [*sizes])
        self.rows_cut += sum(is_cut for _, is_cut in sizes)

    def show_input(self, text: Text) -> None:
        """Prints a text as the model gets it."""
        show_first(self.tokenizer, next(encode_texts(self.tokenizer, [text], self.longest)).ids)

    def run(self, sequences: Sequence[Encoded], read: Callable[[Any, Encoded], Any]) -> list[Any]:
        """Returns `read(output, sequence)` for each sequence, in their order. Rows of like length share a batch."""

        def step(rows: list[Encoded]) -> list[Any]:
            self.before_batch()
            return [read(output, row) for output, row in zip(self.forward(rows), rows, strict=True)]

        ids = np.concatenate([[], *(row.ids for row in sequences)])
        self.tokens_read += len(ids) - len(sequences) * len(self.tokenizer.prefix + self.tokenizer.suffix)
        self.unknown_tokens += int(np.count_nonzero(ids == self.tokenizer.unknown_id))
        most_tokens = min(self.most_tokens, self.runtime.most_tokens or self.most_tokens)
        return [*in_batches(sequences, step, most_tokens, self._batch_size, self.runtime.map)]

    def __call__(self, texts: Sequence[Text], top_k: int | None = None, first: int = 1) -> list[Any]:
        if top_k and not self.takes_top_k:
            raise UserError(f"--top_k has no effect on --task {self.task}. Leave it out.")
        if unfit := [number for number, text in enumerate(texts, first) if self.pairs not in (None, len(text) == 2)]:
            wanted = f"a pair of texts, {' and '.join(self.input_keys)}" if self.pairs else "one text, not a pair"
            reason = "the model was trained that way" if self.takes_pairs else f"the task is {self.task}"
            raise UserError(f"Input {unfit[0]} must be {wanted}, since {reason}.")
        self.last_sizes = []
        results = self.predict(texts, top_k, first)
        if unfit := [number for number, result in enumerate(results, first) if not _is_finite(result)]:
            raise NotFinite(f"{self.description.path} gives NaN or infinity for input {unfit[0]}. {DIVERGED}")
        return results


def as_table(predictor: Predictor, texts: Sequence[Sequence[str]], results: Iterable[Any]) -> str:
    """Returns the predictions as a table for people."""
    lines = []
    for text, result in zip(texts, results, strict=True):
        shown = " ".join(" | ".join(text).split())
        shown = shown if len(shown) <= _WIDEST else shown[: _WIDEST - 3] + "..."
        lines += [["" if number else shown, *row] for number, row in enumerate(predictor.rows(result) or [["(none)"]])]
    return tabulate(lines, ("input", *predictor.headers), disable_numparse=True)
