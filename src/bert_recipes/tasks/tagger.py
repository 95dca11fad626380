"""Predicts with a tagger: it finds the words of a raw text, and joins their tags into entities."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.data.inputs import Encoded, in_windows, without_bare_spaces
from bert_recipes.inference.predictor import Predictor, Text, softmax
from bert_recipes.labelled.spans import has_entities, spans
from bert_recipes.tokenization.word_breaks import missing_spaces, with_spaces


def marks_entities(metadata: ModelMetadata, names: Sequence[str]) -> bool:
    """Returns whether a trained tagger's tags mark entities. Its metadata says so where their names would mislead."""
    return metadata.get("entities", has_entities(names))


class Tagger(Predictor):
    """Gives each text its entities, or if the tags are no entity tags, each word's tag."""

    task = "tag"
    headers = ("words", "tag", "score")

    def _words(self, text: str) -> tuple[list[Encoded], list[tuple[int, int]]]:
        """Returns the sequences, and where each word starts and ends in `text`.

        In training a space stands between any two words, so a script without spaces gets them here too.
        """
        unit = self.description.metadata.get("unspaced")
        gaps = missing_spaces(text, by_character=unit == "characters")
        spaced = with_spaces(text, gaps)
        added = [place + number for number, place in enumerate(gaps)]
        (encoding,) = self.tokenizer.stock_encodings([spaced])
        tokens = zip(encoding.word_ids, encoding.ids, encoding.offsets, strict=True)
        pieces, places = [], []
        for _, group in itertools.groupby(tokens, key=lambda token: token[0]):
            _, ids, offsets = zip(*group, strict=True)
            start, end = (place - bisect.bisect_left(added, place) for place in (offsets[0][0], offsets[-1][1]))
            word = text[start:end].lstrip()
            piece = without_bare_spaces(self.tokenizer, word, np.array(ids)) if unit else np.array(ids)
            if word and len(piece):
                pieces.append(piece)
                places.append((end - len(word), end))
        return in_windows(self.tokenizer, pieces, self.longest), places

    def _entities(
        self, text: str, places: Sequence[tuple[int, int]], numbers: Sequence[int], scores: Sequence[float]
    ) -> list[dict[str, Any]]:
        """Takes each word's place in the text, the number of its tag, and that tag's probability."""
        names = self.description.labels
        tags = [names[number] for number in numbers]
        each_word = ((tag, index, index + 1) for index, tag in enumerate(tags))
        entities = []
        for kind, begin, stop in spans(tags) if marks_entities(self.description.metadata, names) else each_word:
            start, end = places[begin][0], places[stop - 1][1]
            score = float(np.mean(scores[begin:stop]))
            entities.append({"entity_group": kind, "score": score, "word": text[start:end], "start": start, "end": end})
        return entities

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        words = [self._words(text) for (text,) in texts]
        sequences = [window for windows, _ in words for window in windows]
        by_window = iter(self.run(sequences, lambda logits, row: softmax(self.runtime.array(logits[[*row.places]]))))
        results = []
        for (text,), (windows, places) in zip(texts, words, strict=True):
            found = list(itertools.islice(by_window, len(windows)))
            numbers = [number for window in found for number in window.argmax(1).tolist()]
            scores = [score for window in found for score in window.max(1).tolist()]
            results.append(self._entities(text, places, numbers, scores))
        return results

    def rows(self, result: Any) -> list[list[Any]]:
        return [[entity["word"], entity["entity_group"], f"{entity['score']:.4f}"] for entity in result]
