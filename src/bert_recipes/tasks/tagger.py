"""Predicts with a tagger: it finds the words of a raw text, and joins their tags into entities."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_recipes.data.inputs import Encoded, encode_words
from bert_recipes.inference.predictor import Predictor, Text, softmax
from bert_recipes.inference.runtime import DIVERGED, NotFinite
from bert_recipes.inference.task_settings import marks_entities, word_rules
from bert_recipes.labelled.spans import spans
from bert_recipes.tokenization.tokenizer import show_first
from bert_recipes.tokenization.word_rules import WordRules


class Tagger(Predictor):
    """Gives each text its entities, or if the tags are no entity tags, each word's tag."""

    task = "tag"
    headers = ("words", "tag", "score")

    @functools.cached_property
    def _rules(self) -> WordRules:
        return word_rules(self.description.metadata, marks_entities(self.description.metadata, self.description.labels))

    def _words(self, text: str) -> tuple[list[Encoded], list[tuple[int, int]]]:
        """Returns the sequences, and where each word starts and ends in `text`."""
        places, is_unspaced = self._rules.spans(text), "unspaced" in self.description.metadata
        words = [text[start:end] for start, end in places]
        return encode_words(self.tokenizer, words, self.longest, is_unspaced), places

    def show_input(self, text: Text) -> None:
        for window in self._words(text[0])[0][:1]:
            show_first(self.tokenizer, window.ids)

    def _entities(
        self, text: str, places: Sequence[tuple[int, int]], numbers: Sequence[int], scores: Sequence[float]
    ) -> list[dict[str, Any]]:
        """Takes each word's place in the text, the number of its tag, and that tag's probability."""
        names = self.description.labels
        tags = [names[number] for number in numbers]
        each_word = ((tag, index, index + 1) for index, tag in enumerate(tags))
        entities = []
        for kind, begin, stop in spans(tags) if self._rules.are_entities else each_word:
            start, end = places[begin][0], places[stop - 1][1]
            score = float(np.mean(scores[begin:stop]))
            entities.append({"entity_group": kind, "score": score, "word": text[start:end], "start": start, "end": end})
        return entities

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        words = [self._words(text) for (text,) in texts]
        sequences = [window for windows, _ in words for window in windows]
        by_window = iter(self.run(sequences, lambda logits, row: softmax(self.runtime.array(logits[[*row.places]]))))
        self.note_sizes((sum(len(window.ids) for window in windows), False) for windows, _ in words)
        results = []
        for (text,), (windows, places) in zip(texts, words, strict=True):
            found = list(itertools.islice(by_window, len(windows)))
            if not all(np.isfinite(window).all() for window in found):  # It would be read as the first tag.
                raise NotFinite(f"{self.description.path} gives NaN. {DIVERGED}")
            numbers = [number for window in found for number in window.argmax(1).tolist()]
            scores = [score for window in found for score in window.max(1).tolist()]
            results.append(self._entities(text, places, numbers, scores))
        return results

    def rows(self, result: Any) -> list[list[Any]]:
        return [[entity["word"], entity["entity_group"], f"{entity['score']:.4f}"] for entity in result]
