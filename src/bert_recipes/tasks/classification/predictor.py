"""Predicts with a classifier, and tells from a model's config which kind of problem it was trained on."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded
from bert_recipes.inference.predictor import Predictor, Text, sigmoid, softmax
from bert_recipes.tasks.classification.documents import encode_documents, windows_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The names that `transformers` has for our kinds of problem. It has none for tagging.
PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def problem_of(config: "PretrainedConfig") -> str:
    """Returns a classifier's kind of problem. Other people's configs often leave it unset."""
    stated = [problem for problem, name in PROBLEM_TYPES.items() if name == config.problem_type]
    return stated[0] if stated else "regression" if config.num_labels == 1 else "single_label"


class Classifier(Predictor):
    """Gives each text one label, or a list of them for `top_k` and for multi-label models."""

    task = "classify"
    headers = ("label", "score")
    takes_top_k = True
    null_top_k_is_all = True
    takes_pairs = True

    @property
    def cut_at(self) -> str:
        limit = self.description.metadata.get("max_document_len", 0)
        return f"{limit:,} tokens, the model's task.max_document_len" if limit > self.longest else super().cut_at

    def _encoded(self, texts: Sequence[Text]) -> Iterable[Encoded]:
        return encode_documents(self.tokenizer, texts, self.longest, self.description.metadata)

    @property
    def _gives_numbers(self) -> bool:
        problem = self.description.problem_type
        return problem == PROBLEM_TYPES["regression"] or (not problem and len(self.description.labels) == 1)

    def _classes(self, logits: NDArray[Any], top_k: int | None) -> Any:
        is_multi = self.description.problem_type == PROBLEM_TYPES["multi_label"]
        is_number = self._gives_numbers or len(logits) == 1
        scores = sigmoid(logits) if is_multi else logits if is_number else softmax(logits)
        order = np.argsort(-scores, kind="stable")
        ranked: list[Any] = [
            {"label": self.description.labels[index], "score": float(scores[index])} for index in order
        ]
        if top_k or (is_number and len(ranked) > 1):
            return ranked[:top_k]
        return [entry for entry in ranked if entry["score"] > 0.5] if is_multi else ranked[0]

    def _pooled(self, windows: list[NDArray[Any]]) -> NDArray[Any]:
        """This is `windows.pooled` without torch."""
        return np.mean(windows, 0) if self._gives_numbers else np.logaddexp.reduce(windows) - math.log(len(windows))

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        documents = [windows_of(sequence) for sequence in self.encode(texts)]
        windows = [window for own in documents for window in own]
        logits = iter(self.run(windows, lambda logits, row: self.runtime.array(logits)))
        return [self._classes(self._pooled([next(logits) for _ in own]), top_k) for own in documents]

    def rows(self, result: Any) -> list[list[Any]]:
        entries = result if isinstance(result, list) else [result]
        return [[entry["label"], f"{entry['score']:.4f}"] for entry in entries]
