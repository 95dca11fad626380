"""Predicts a vector for each text."""

from collections.abc import Iterable, Sequence
from typing import Any

from bert_recipes.data.inputs import Encoded
from bert_recipes.errors import UserError
from bert_recipes.inference.predictor import Predictor, Text


class Embedder(Predictor):
    """Gives each text the vector of the model's sentence-transformers modules, or else the mean of its final states.

    It needs no head, so it serves every encoder.
    """

    task = "embed"
    headers = ("size", "embedding")
    output = "vectors"

    def _set_up(self, batch_size: int) -> None:
        super()._set_up(batch_size)
        if self.tokenizer.mask_id < 0:
            raise UserError(f"{self.description.path} writes text, and has no states to embed. Use an encoder.")
        self._prompting = self.runtime.prompting

    @property
    def needs_role(self) -> bool:
        prompting = self._prompting
        return not (self.role or prompting.prompt) and bool(prompting.query or prompting.document)

    def _encoded(self, texts: Sequence[Text]) -> Iterable[Encoded]:
        return self._prompting.encode(self.tokenizer, [(text, self.role) for (text,) in texts], self.longest)

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        return self.run(self.encode(texts), lambda vector, row: vector.tolist())

    def rows(self, result: Any) -> list[list[Any]]:
        return [[len(result), " ".join(f"{value:.3f}" for value in result[:6]) + " ... (--json has all)"]]
