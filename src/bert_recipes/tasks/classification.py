"""`task: classification`: a class, several classes or a number for each text or pair of texts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bert_recipes.config.finetuning import refuse_keys
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.interface import Encoder
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.labelled.cells import text_of
from bert_recipes.labelled.rows import Sheet
from bert_recipes.tasks.labelled import Labelled, LabelledObjective
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.objective import Objective

if TYPE_CHECKING:
    from bert_recipes.training.setup import Setup


class Classifier(Predictor):
    """Gives each text one label, or a list of them for `top_k` and for multi-label models."""

    task = "classify"
    headers = ("label", "score")
    takes_top_k = True
    null_top_k_is_all = True
    takes_pairs = True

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
        return self.run(self.encode(texts), lambda logits, row: self._classes(logits, top_k))

    def rows(self, result: Any) -> list[list[Any]]:
        entries = result if isinstance(result, list) else [result]
        return [[entry["label"], f"{entry['score']:.4f}"] for entry in entries]


class Classification(Labelled):
    head = "classify"
    predictor = Classifier

    def check_recipe(self) -> None:
        refuse_keys(self.recipe, "on classification", "tag_kind")

    def encode(self, sheet: Sheet, tokenizer: Tokenizer) -> list[Encoded]:
        rows = [[text_of(text, row.where) for text in row.texts] for row in sheet.rows]
        return list(encode_texts(tokenizer, rows, self.recipe.max_seq_len))

    def start_new_weights(self, encoder: Encoder, names: list[str]) -> None:
        """Starts a regression at the mean. At a fine-tuning rate, its bias would need thousands of steps for that."""
        in_head = [name for name in names if name.startswith("classifier.")]
        if self.labels.problem == "regression" and in_head:
            with torch.no_grad():
                encoder.model.get_parameter(in_head[-1]).fill_(float(self.training_answers.mean()))

    def objective(self, setup: "Setup", encoder: Encoder) -> Objective:
        return LabelledObjective(encoder, self.labels.targets, self.metrics, self.class_weights)
