"""Scores the baselines of a classifier or a tagger, with the model's own scorer."""

from dataclasses import dataclass

import numpy as np

from bert_recipes.console import say
from bert_recipes.evaluation.baselines.labels import fit_linear, majority
from bert_recipes.evaluation.baselines.linear import Cells, LinearModel
from bert_recipes.evaluation.scorer import Comparison
from bert_recipes.labelled.labels import Labels
from bert_recipes.tasks.classification.metrics import LabelScorer


@dataclass
class LabelBaselines:
    """The training rows. The linear model is fitted to them once, when it is first needed."""

    cells: Cells
    labels: Labels
    _linear: LinearModel | None = None

    def _fitted(self, most_characters: int) -> LinearModel:
        if self._linear is None:
            self._linear = fit_linear(self.cells, self.labels, most_characters)
            if (count := self._linear.row_count) < len(self.cells):
                say(f"baselines: the linear model learns from a sample of {count:,} of the {len(self.cells):,} rows")
        return self._linear

    def compare(self, scorer: LabelScorer, cells: Cells, most_characters: int) -> dict[str, Comparison]:
        """Without training texts, there is only the commonest answer."""
        names, seen = scorer.labels.names, np.ones(scorer.prediction_count, bool)
        predictions = {"majority": majority(self.labels, names, len(seen))}
        if self.cells:
            predictions["linear"] = self._fitted(most_characters).predict(cells, names)
        return {name: scorer.compare(own, seen) for name, own in predictions.items()}
