"""Texts in, plain results out. The results have the shapes that the pipelines of `transformers` give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from tabulate import tabulate
from torch import Tensor

from bert_recipes.console import notice
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError
from bert_recipes.inference.running import Runner, padded, padded_inputs
from bert_recipes.inference.trials import input_names
from bert_recipes.labelled.columns import DefaultColumns
from bert_recipes.runlog import COLLAPSED

_WIDEST = 60

Text = tuple[str, ...]  # One text, or a pair.
_TEXT_AND_PAIR = ("text", "text_pair")
_TOKENS_A_ROW = 256  # Batches of longer rows have fewer of them.


class Predictor(ABC):
    """A task's way to predict. `predict`, `serve` and the Python API all go through it."""

    task: ClassVar[str]  # Its name in messages and in the server's /ping.
    headers: ClassVar[tuple[str, ...]] = ("prediction",)  # Those of the columns that `rows` returns.
    takes_top_k: ClassVar[bool] = False
    null_top_k_is_all: ClassVar[bool] = False  # Whether a request's `"top_k": null` asks for all classes.
    takes_pairs: ClassVar[bool] = False
    allows_fp16: ClassVar[bool] = True  # On a GPU. It needs outputs in which an overflow would show.
    # The keys of an input in a request and in `predict --json`. A task with names of its own always takes both.
    input_keys: ClassVar[tuple[str, str]] = _TEXT_AND_PAIR
    columns: ClassVar[DefaultColumns | None] = (
        None  # The usual names in a file of inputs, if they are not classification's.
    )
    lone_result_is_bare: ClassVar[bool] = False  # Whether the server answers one input without a list around it.

    def __init__(self, trained: Trained, device: str = "cpu", batch_size: int = 32, longest: int | None = None) -> None:
        if trained.tokenizer is None:
            raise UserError(f"{trained.source.path} has no tokenizer. Name its own with --tokenizer.")
        limit = trained.longest_input
        if longest and limit and longest > limit:
            raise UserError(f"--max_seq_len is {longest}, but the model's position table ends at {limit}. Lower it.")
        if trained.source.record and trained.source.record.scores.get(COLLAPSED):
            notice(f"{trained.source.path} has collapsed: it gave nearly all of its evaluation data the same answer.")
        self.trained = trained
        self.tokenizer = trained.tokenizer
        self.device = device
        self.longest: int = longest or trained.finetuned_length or trained.default_length
        self.tokenizer.room(self.longest)  # It refuses a length that leaves no room for text.
        self.pairs: bool | None = trained.metadata.get("pairs") if self.takes_pairs else False  # None allows both.
        if self.input_keys != _TEXT_AND_PAIR:
            self.pairs = True
        self.rows_cut = 0
        self.before_batch: Callable[[], None] = lambda: None  # The server raises from it to abandon a request.
        self.most_tokens = batch_size * _TOKENS_A_ROW  # In one padded batch.
        self._batch_size = batch_size
        trained.model.to(device)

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

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns the model's output for a padded batch."""
        return self.trained.model(**inputs)[0]

    # What a subclass builds on.

    @property
    def cut_at(self) -> str:
        """Where the inputs that `rows_cut` counts were cut, for a message."""
        return f"{self.longest} tokens. See --max_seq_len"

    def _encoded(self, texts: Sequence[Text]) -> Iterable[Encoded]:
        return encode_texts(self.tokenizer, texts, self.longest)

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        """Tokenizes the texts, and counts those that had to be cut."""
        sequences = list(self._encoded(texts))
        self.rows_cut += sum(sequence.is_cut for sequence in sequences)
        return sequences

    @torch.inference_mode()
    def run(self, sequences: Sequence[Encoded], read: Callable[[Tensor, Encoded], Any]) -> list[Any]:
        """Returns `read(output, sequence)` for each sequence, in their order. Rows of like length share a batch."""

        def step(rows: list[Encoded]) -> list[Any]:
            self.before_batch()
            return [read(output, row) for output, row in zip(self._outputs(self._inputs(rows)), rows, strict=True)]

        runner = Runner(self.trained.encoder, most_tokens=self.most_tokens, most_rows=self._batch_size)
        return [*runner.run(sequences, step)]

    def _outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        """Runs a GPU in fp16, which rounds an eighth as much as bf16. A batch that overflows it runs again in fp32."""
        if self.trained.model.device.type == "cuda" and self.allows_fp16:
            with torch.autocast("cuda", torch.float16):
                outputs = self.forward(inputs)
            if outputs.isfinite().all():
                return outputs.float() if outputs.is_floating_point() else outputs
        return self.forward(inputs)

    def _inputs(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        inputs = padded_inputs(self.trained.encoder, [row.ids for row in rows])
        if "token_type_ids" in input_names(self.trained):
            inputs["token_type_ids"] = padded([row.segments for row in rows], 0).to(self.trained.model.device)
        return inputs

    def __call__(self, texts: Sequence[Text], top_k: int | None = None, first: int = 1) -> list[Any]:
        if top_k and not self.takes_top_k:
            raise UserError(f"--top_k has no effect on --task {self.task}. Leave it out.")
        if unfit := [number for number, text in enumerate(texts, first) if self.pairs not in (None, len(text) == 2)]:
            wanted = f"a pair of texts, {' and '.join(self.input_keys)}" if self.pairs else "one text, not a pair"
            reason = "the model was trained that way" if self.takes_pairs else f"the task is {self.task}"
            raise UserError(f"Input {unfit[0]} must be {wanted}, since {reason}.")
        return self.predict(texts, top_k, first)


def as_table(predictor: Predictor, texts: Sequence[Sequence[str]], results: Iterable[Any]) -> str:
    """Returns the predictions as a table for people."""
    lines = []
    for text, result in zip(texts, results, strict=True):
        shown = " ".join(" | ".join(text).split())
        shown = shown if len(shown) <= _WIDEST else shown[: _WIDEST - 3] + "..."
        lines += [["" if number else shown, *row] for number, row in enumerate(predictor.rows(result) or [["(none)"]])]
    return tabulate(lines, ("input", *predictor.headers), disable_numparse=True)
