"""Predicts with a masked language model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_recipes.errors import UserError
from bert_recipes.inference.batching import MOST_LOGITS
from bert_recipes.inference.predictor import Predictor, Text, softmax

_DEFAULT_TOP_K = 5


class MaskFiller(Predictor):
    """Gives each text a list of candidates, or with several masks a list of such lists."""

    task = "fill-mask"
    headers = ("mask", "token", "score")
    takes_top_k = True

    @property
    def _mask(self) -> str:
        return self.tokenizer.token(self.tokenizer.mask_id)

    def _with_model_masks(self, text: Text) -> str:
        return text[0].replace("[MASK]", self._mask).replace("<mask>", self._mask)

    def candidate_count(self, text: Text, top_k: int | None) -> int:
        return self._with_model_masks(text).count(self._mask) * (top_k or _DEFAULT_TOP_K)

    def _likeliest(self, logits: Any, top_k: int) -> list[list[tuple[float, int]]]:
        """Returns the scores and the ids of each mask's candidates, so that no logits outlast their batch."""
        scores = softmax(self.runtime.array(logits[:, : self.tokenizer.size]))
        best = np.argpartition(-scores, min(top_k, self.tokenizer.size) - 1)[:, :top_k].tolist()
        pairs = ([(float(own[token]), token) for token in ids] for own, ids in zip(scores, best, strict=True))
        return [sorted(own, reverse=True) for own in pairs]

    def _candidates(self, best: list[tuple[float, int]], text: str, which: int) -> list[dict[str, Any]]:
        parts = text.split(self._mask)
        before, after = self._mask.join(parts[: which + 1]), self._mask.join(parts[which + 1 :])
        words = [self.tokenizer.decode([token]).strip() for _, token in best]
        return [
            {"score": score, "token": token, "token_str": word, "sequence": before + word + after}
            for (score, token), word in zip(best, words, strict=True)
        ]

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        written = [self._with_model_masks(text) for text in texts]
        sequences = self.encode([(text,) for text in written])
        for number, (sequence, text) in enumerate(zip(sequences, written, strict=True), first):
            if self._mask not in text:
                raise UserError(f"Input {number} has no [MASK]. Add one, or embed it instead.")
            sequence.places = np.flatnonzero(sequence.ids == self.tokenizer.mask_id).tolist()
            if len(sequence.places) < text.count(self._mask):
                raise UserError(f"Input {number} has a [MASK] beyond {self.longest} tokens. Shorten it.")
        self.most_tokens = min(self.most_tokens, MOST_LOGITS // self.tokenizer.size)
        at_masks = self.run(
            sequences, lambda logits, row: self._likeliest(logits[[*row.places]], top_k or _DEFAULT_TOP_K)
        )
        filled = [
            [self._candidates(best, text, which) for which, best in enumerate(masks)]
            for masks, text in zip(at_masks, written, strict=True)
        ]
        return [masks[0] if len(masks) == 1 else masks for masks in filled]

    def rows(self, result: Any) -> list[list[Any]]:
        masks = result if isinstance(result[0], list) else [result]
        return [
            [number, entry["token_str"], f"{entry['score']:.4f}"]
            for number, candidates in enumerate(masks, 1)
            for entry in candidates
        ]
