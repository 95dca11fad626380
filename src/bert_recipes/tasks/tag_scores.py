"""Scores a tagger by what it returns from a raw text: an entity is right only if its characters are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.spans import spans
from bert_recipes.tasks.classification.metrics import (
    ClassCounts,
    Classes,
    Events,
    LabelComparison,
    LabelScorer,
    Weights,
    confusion,
    rates,
)


class Entity(NamedTuple):
    kind: str
    row: int
    start: int
    end: int


def entities_in(names: Sequence[str], tags: NDArray[Any], rows: NDArray[Any], places: NDArray[Any]) -> set[Entity]:
    """Takes each word's tag, its sentence's number, and where it starts and ends."""
    starts = {*np.flatnonzero(np.diff(rows, prepend=-1)).tolist()}
    return {
        Entity(kind, int(rows[first]), int(places[first, 0]), int(places[stop - 1, 1]))
        for kind, first, stop in spans([names[int(tag)] for tag in tags.tolist()], starts)
    }


class Entities(LabelComparison):
    """The scores of seqeval. `entities` are the found and the true ones. By default they are those of the tags."""

    metric_names = ("f1", "precision", "recall", "accuracy")

    def __init__(
        self,
        names: Sequence[str],
        predicted: NDArray[Any],
        true: NDArray[Any],
        unit_of: NDArray[Any],
        entities: Sequence[set[Entity]] = (),
    ) -> None:
        super().__init__(names, predicted, true, unit_of)
        places = np.arange(len(true))[:, None] + [0, 1]
        self._found, self._wanted = entities or (entities_in(names, own, unit_of, places) for own in (predicted, true))
        kinds = sorted({entity.kind for entity in self._found | self._wanted})

        def events(entities: set[Entity]) -> Events:
            pairs = [(entity.row, kinds.index(entity.kind)) for entity in entities]
            sentences, classes = np.array(pairs, np.int64).reshape(-1, 2).T
            return sentences, classes

        self._counts = ClassCounts(kinds, *map(events, (self._found & self._wanted, self._found, self._wanted)))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        of_entities = rates(self._counts.by_class(weights).sum(1))
        return {**{name: float(rate) for name, rate in of_entities.items()}, "accuracy": self._accuracy(weights)}

    def breakdown(self) -> dict[str, Any]:
        """In the matrix, `O` stands for there being no entity with just those characters."""
        names = [*self._counts.names, "O"]
        found, true = (
            {(start, end): names.index(kind) for kind, _, start, end in side} for side in (self._found, self._wanted)
        )
        places = sorted({*found, *true})
        sides = ([side.get(place, len(names) - 1) for place in places] for side in (found, true))
        return {"per_class": self._counts.per_class(self.units), "confusion": confusion(names, *sides)}


class TagScorer(LabelScorer):
    """A prediction is the tag of one of the tagger's own words, which are `cells`. The scores are of the file's."""

    def __init__(self, sequences: Sequence[Encoded], labels: Labels, cells: Cells) -> None:
        super().__init__(sequences, labels, Entities if labels.are_entities else Classes)
        assert labels.file_words
        self.cells, self._words = cells, labels.file_words
        self._unit_of = self._words.found_rows
        self.counts = {"samples": len(np.unique(self._unit_of))}

    def _entities(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> tuple[set[Entity], set[Entity]]:
        names, words = self.labels.names, self._words
        is_seen = seen[words.found_at]
        rows = np.unique(words.rows[is_seen])
        seen = seen & np.isin(words.found_rows, rows)
        return (
            entities_in(names, predictions[seen], rows.searchsorted(words.found_rows[seen]), words.found_places[seen]),
            entities_in(names, words.tags[is_seen], rows.searchsorted(words.rows[is_seen]), words.places[is_seen]),
        )

    def out_of_reach(self) -> list[Entity]:
        """Returns the entities that not even the right tags would give."""
        found, wanted = self._entities(self.labels.targets, np.ones(self.prediction_count, bool))
        return sorted(wanted - found, key=lambda entity: entity.start) if self.labels.are_entities else []

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> LabelComparison:
        names, words = self.labels.names, self._words
        is_seen = seen[words.found_at]
        _, unit_of = np.unique(words.rows[is_seen], return_inverse=True)
        predicted, true = predictions[words.found_at][is_seen], words.tags[is_seen]
        if not self.labels.are_entities:
            return Classes(names, predicted, true, unit_of)
        # A word that is B-PER in the file may be S-PER or I-PER among the tagger's.
        predicted = np.where(predicted == self.labels.targets[words.found_at][is_seen], true, -1)
        return Entities(names, predicted, true, unit_of, self._entities(predictions, seen))
