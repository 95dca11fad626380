"""Texts in, plain results out. The results have the shapes that the pipelines of `transformers` give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError
from bert_recipes.inference.trials import input_names
from bert_recipes.labelled.columns import Usual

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
    columns: ClassVar[Usual | None] = None  # The usual names in a file of inputs, if they are not classification's.
    lone_result_is_bare: ClassVar[bool] = False  # Whether the server answers one input without a list around it.

    def __init__(self, trained: Trained, device: str = "cpu", batch_size: int = 32, longest: int | None = None) -> None:
        if trained.tokenizer is None:
            raise UserError(f"{trained.source.path} has no tokenizer. Name its own with --tokenizer.")
        limit = trained.longest_input
        if longest and limit and longest > limit:
            raise UserError(f"--max_seq_len is {longest}, but the model's position table ends at {limit}. Lower it.")
        self.trained = trained
        self.tokenizer = trained.tokenizer
        self.device = device
        self.longest: int = longest or trained.finetuned_length or trained.usual_limit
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

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        """Tokenizes the texts, and counts those that had to be cut."""
        sequences = list(encode_texts(self.tokenizer, texts, self.longest))
        self.rows_cut += sum(sequence.is_cut for sequence in sequences)
        return sequences

    @torch.inference_mode()
    def run(self, sequences: Sequence[Encoded], read: Callable[[Tensor, Encoded], Any]) -> list[Any]:
        """Returns `read(output, sequence)` for each sequence, in their order. Rows of like length share a batch."""
        results: list[Any] = [None] * len(sequences)
        for numbers in self._batches(sequences):
            self.before_batch()
            rows = [sequences[number] for number in numbers]
            for number, row, output in zip(numbers, rows, self._outputs(self._inputs(rows)), strict=True):
                results[number] = read(output, row)
        return results

    def _outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        """Runs a GPU in fp16, which rounds an eighth as much as bf16. A batch that overflows it runs again in fp32."""
        if self.trained.model.device.type == "cuda" and self.allows_fp16:
            with torch.autocast("cuda", torch.float16):
                outputs = self.forward(inputs)
            if outputs.isfinite().all():
                return outputs.float() if outputs.is_floating_point() else outputs
        return self.forward(inputs)

    def _batches(self, sequences: Sequence[Encoded]) -> Iterator[list[int]]:
        order = sorted(range(len(sequences)), key=lambda number: len(sequences[number].ids))
        while order:
            rows = min(self.most_tokens // len(sequences[order[-1]].ids), self._batch_size)
            yield [order.pop() for _ in range(min(max(rows, 1), len(order)))]

    def _inputs(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        def padded(parts: Sequence[NDArray[Any]], padding: int) -> Tensor:
            return pad_sequence([*map(torch.from_numpy, parts)], batch_first=True, padding_value=padding).long()

        inputs = {
            "input_ids": padded([row.ids for row in rows], self.tokenizer.pad_id),
            "token_type_ids": padded([row.segments for row in rows], 0),
            "attention_mask": padded([np.ones_like(row.ids) for row in rows], 0),
        }
        return {name: inputs[name].to(self.trained.model.device) for name in input_names(self.trained)}

    def __call__(self, texts: Sequence[Text], top_k: int | None = None, first: int = 1) -> list[Any]:
        if top_k and not self.takes_top_k:
            raise UserError(f"--top_k has no effect on --task {self.task}. Leave it out.")
        if unfit := [number for number, text in enumerate(texts, first) if self.pairs not in (None, len(text) == 2)]:
            wanted = f"a pair of texts, {' and '.join(self.input_keys)}" if self.pairs else "one text, not a pair"
            reason = "the model was trained that way" if self.takes_pairs else f"the task is {self.task}"
            raise UserError(f"Input {unfit[0]} must be {wanted}, since {reason}.")
        return self.predict(texts, top_k, first)


class Embedder(Predictor):
    """Gives each text the vector of the model's sentence-transformers modules, or else the mean of its final states.

    It needs no head, so it serves every encoder.
    """

    task = "embed"
    headers = ("size", "embedding")

    def __init__(self, trained: Trained, device: str = "cpu", batch_size: int = 32, longest: int | None = None) -> None:
        super().__init__(trained, device, batch_size, longest)
        if trained.tokenizer and trained.tokenizer.mask_id < 0:
            raise UserError(f"{trained.source.path} writes text, and has no states to embed. Use an encoder.")
        self._head = (sentence_head_of(trained.source) or SentenceHead()).to(device)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._head(self.trained.model.base_model(**inputs)[0], inputs["attention_mask"].sum(1))

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        sequences = self.encode([(self._head.prepared(text),) for (text,) in texts])
        return self.run(sequences, lambda vector, row: vector.tolist())

    def rows(self, result: Any) -> list[list[Any]]:
        return [[len(result), " ".join(f"{value:.3f}" for value in result[:6]) + " ... (--json has all)"]]
