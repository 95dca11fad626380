"""Predicts with a classifier, and tells from a model's config which kind of problem it was trained on."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from bert_recipes.data.inputs import Encoded
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.tasks.classification.windows import encode_documents, pooled, windows_of

# The names that `transformers` has for our kinds of problem. It has none for tagging.
PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def problem_of(config: PretrainedConfig) -> str:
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
        limit = self.trained.metadata.get("max_document_len", 0)
        return f"{limit:,} tokens, the model's task.max_document_len" if limit > self.longest else super().cut_at

    def _encoded(self, texts: Sequence[Text]) -> Iterable[Encoded]:
        return encode_documents(self.tokenizer, texts, self.longest, self.trained.metadata)

    def _classes(self, logits: Tensor, top_k: int | None) -> Any:
        config = self.trained.model.config
        is_multi = config.problem_type == "multi_label_classification"
        is_number = config.problem_type == "regression" or len(logits) == 1
        scores = logits.sigmoid() if is_multi else logits if is_number else logits.softmax(0)
        order = scores.argsort(descending=True, stable=True).tolist()
        ranked = [{"label": config.id2label[index], "score": float(scores[index])} for index in order]
        if top_k or (is_number and len(ranked) > 1):
            return ranked[:top_k]
        return [entry for entry in ranked if entry["score"] > 0.5] if is_multi else ranked[0]

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        documents = [windows_of(sequence) for sequence in self.encode(texts)]
        windows = [window for own in documents for window in own]
        if not windows:
            return []
        logits = torch.stack(self.run(windows, lambda logits, row: logits)).cpu()
        is_regression = problem_of(self.trained.model.config) == "regression"
        return [self._classes(row, top_k) for row in pooled(logits, [*map(len, documents)], is_regression)]

    def rows(self, result: Any) -> list[list[Any]]:
        entries = result if isinstance(result, list) else [result]
        return [[entry["label"], f"{entry['score']:.4f}"] for entry in entries]
