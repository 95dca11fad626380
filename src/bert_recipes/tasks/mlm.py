"""`task: mlm`: masked-language modelling on shards, and filling in masks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.console import notice
from bert_recipes.data.batch import Batch, Samples
from bert_recipes.encoders.interface import ROWS_OF_LOGITS, Encoder
from bert_recipes.errors import UserError
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tasks.pretraining import Pretraining
from bert_recipes.training.hardware.xla import FixedGrid
from bert_recipes.training.objective import Objective

if TYPE_CHECKING:
    from bert_recipes.training.setup import Setup

_USUAL_TOP_K = 5
_MOST_LOGITS = 1 << 26  # In one batch of predictions, which makes 256 MB.


class MaskedLMObjective(Objective):
    """The cross-entropy of the masked tokens."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._grids: dict[bool, FixedGrid] = {}  # On a TPU: one for training, and one for evaluation.

    def loss(self, batch: Batch) -> Tensor:
        if not self._grids:
            return self.encoder.masked_lm_loss(batch)
        logits, targets = self._grids[self.training].logits_and_targets(batch)
        return F.cross_entropy(logits, targets, reduction="sum") / (targets != IGNORED_LABEL).sum().clamp(min=1)

    def _logits_and_targets(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        if self._grids:
            return iter([self._grids[self.training].logits_and_targets(batch)])
        targets = self.encoder.to_device(batch.targets).split(ROWS_OF_LOGITS)
        return zip(self.encoder.masked_lm_logits(batch), targets, strict=True)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        losses, hits = [], []
        for logits, targets in self._logits_and_targets(batch):
            losses.append(F.cross_entropy(logits.float(), targets, reduction="sum"))
            hits.append((logits.argmax(1) == targets).sum())
        return {"loss": torch.stack(losses).sum(), "accuracy": torch.stack(hits).sum()}

    def fix_shapes(self, training: bool, rows: int, data: Samples, cores: int) -> None:
        from bert_recipes.data.dataset import MaskedDataset

        if not isinstance(data, MaskedDataset) or type(self).loss is not MaskedLMObjective.loss:
            return super().fix_shapes(training, rows, data, cores)  # Another loss would not use the grid.
        self._grids[training] = FixedGrid(self.encoder, cores, rows, data.max_seq_len, data.mask_rate)

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        """On a grid, each packed sequence takes a whole row."""
        return (replace(batch, packing=None) if self._grids else batch).split(rows)


class MaskFiller(Predictor):
    """Gives each text a list of candidates, or with several masks a list of such lists."""

    task = "fill-mask"
    headers = ("mask", "token", "score")
    takes_top_k = True

    @property
    def _mask(self) -> str:
        return self.tokenizer.pretrained.mask_token

    def _with_own_masks(self, text: Text) -> str:
        return text[0].replace("[MASK]", self._mask).replace("<mask>", self._mask)

    def candidate_count(self, text: Text, top_k: int | None) -> int:
        return self._with_own_masks(text).count(self._mask) * (top_k or _USUAL_TOP_K)

    def _likeliest(self, logits: Tensor, top_k: int) -> list[list[tuple[float, int]]]:
        """Returns the scores and the ids of each mask's candidates, so that no logits outlast their batch."""
        best = logits[:, : self.tokenizer.size].softmax(1).topk(min(top_k, self.tokenizer.size))
        return [[*zip(*own, strict=True)] for own in zip(best.values.tolist(), best.indices.tolist(), strict=True)]

    def _candidates(self, best: list[tuple[float, int]], text: str, which: int) -> list[dict[str, Any]]:
        parts = text.split(self._mask)
        before, after = self._mask.join(parts[: which + 1]), self._mask.join(parts[which + 1 :])
        words = [self.tokenizer.pretrained.decode([token]).strip() for _, token in best]
        return [
            {"score": score, "token": token, "token_str": word, "sequence": before + word + after}
            for (score, token), word in zip(best, words, strict=True)
        ]

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        written = [self._with_own_masks(text) for text in texts]
        sequences = self.encode([(text,) for text in written])
        for number, (sequence, text) in enumerate(zip(sequences, written, strict=True), first):
            if self._mask not in text:
                raise UserError(f"Input {number} has no [MASK]. Add one, or embed it instead.")
            sequence.places = np.flatnonzero(sequence.ids == self.tokenizer.mask_id).tolist()
            if len(sequence.places) < text.count(self._mask):
                raise UserError(f"Input {number} has a [MASK] beyond {self.longest} tokens. Shorten it.")
        self.most_tokens = min(self.most_tokens, _MOST_LOGITS // self.tokenizer.size)
        at_masks = self.run(
            sequences, lambda logits, row: self._likeliest(logits[[*row.places]], top_k or _USUAL_TOP_K)
        )
        filled = [
            [self._candidates(best, text, which) for which, best in enumerate(own)]
            for own, text in zip(at_masks, written, strict=True)
        ]
        return [own[0] if len(own) == 1 else own for own in filled]

    def rows(self, result: Any) -> list[list[Any]]:
        masks = result if isinstance(result[0], list) else [result]
        return [
            [number, entry["token_str"], f"{entry['score']:.4f}"]
            for number, candidates in enumerate(masks, 1)
            for entry in candidates
        ]


class MaskedLM(Pretraining):
    predictor = MaskFiller

    def load_weights(self, setup: "Setup", encoder: Encoder) -> None:
        from bert_recipes.tasks.sentence_loss import adopt_published_head

        if self.recipe.sentence_loss and setup.start.checkpoint:
            adopt_published_head(setup.start.checkpoint)
        elif self.recipe.sentence_loss and self.recipe.model.use_pretrained:
            notice("The sentence classifier starts from random weights. To load the model's own, use load_path.")
        super().load_weights(setup, encoder)

    def objective(self, setup: "Setup", encoder: Encoder) -> Objective:
        from bert_recipes.tasks.sentence_loss import WithSentenceLoss  # It builds on this module.

        return WithSentenceLoss(encoder) if self.recipe.sentence_loss else MaskedLMObjective(encoder)
