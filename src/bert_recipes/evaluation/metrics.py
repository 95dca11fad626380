"""What an evaluation reports for each kind of problem."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import functional as scores

from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.spans import has_entities, spans

Score = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of predictions, targets, and which targets begin a sentence.
_Plain = Callable[[Tensor, Tensor], Tensor]


def _span_score(which: str, names: Sequence[str], predicted: Tensor, targets: Tensor, begins: Tensor) -> Tensor:
    starts = set(begins.nonzero().flatten().tolist())
    ours, true = ({*spans([names[int(tag)] for tag in tags.tolist()], starts)} for tags in (predicted, targets))
    union = [*ours | true, ("", 0, 0)]  # And one that neither has, so that there is something to score.
    flags = (torch.tensor([span in side for span in union]).int() for side in (ours, true))
    return {"f1": scores.f1_score, "precision": scores.precision, "recall": scores.recall}[which](*flags, task="binary")


def _plain_scores(labels: Labels) -> dict[str, _Plain]:
    count = len(labels.names)
    if labels.problem == "regression":
        return {
            "spearman": scores.spearman_corrcoef,
            "pearson": scores.pearson_corrcoef,
            "mse": scores.mean_squared_error,
        }
    if labels.problem == "multi_label":
        f1 = partial(scores.f1_score, task="multilabel", num_labels=count)
        exact = partial(scores.exact_match, task="multilabel", num_labels=count)
        return {"f1": partial(f1, average="micro"), "macro_f1": partial(f1, average="macro"), "accuracy": exact}
    macro = partial(scores.f1_score, task="multiclass", num_classes=count, average="macro")
    return {
        "accuracy": partial(scores.accuracy, task="multiclass", num_classes=count),
        "f1": partial(scores.f1_score, task="binary") if count == 2 else macro,
        "macro_f1": macro,
        "matthews": partial(scores.matthews_corrcoef, task="multiclass", num_classes=count),
    }


def _ignoring_sentences(score: _Plain, predicted: Tensor, targets: Tensor, begins: Tensor) -> Tensor:
    return score(*(part.squeeze(1) if part.ndim == 2 else part for part in (predicted.to(targets.dtype), targets)))


def scores_for(labels: Labels) -> dict[str, Score]:
    """Returns the scores by name. The first one picks the best checkpoint."""
    named: dict[str, Score] = {
        name: partial(_ignoring_sentences, score) for name, score in _plain_scores(labels).items()
    }
    if labels.problem == "tagging" and has_entities(labels.names):
        by_span = {name: partial(_span_score, name, labels.names) for name in ("f1", "precision", "recall")}
        return {**by_span, "accuracy": named["accuracy"]}
    return named


def distinct_predictions(predicted: Tensor, targets: Tensor, begins: Tensor) -> Tensor:
    return torch.tensor(len(predicted.round(decimals=4).unique(dim=0)))


class Collected(Metric):
    """Puts each prediction at its target's index, so that every row counts once and in order on any rank count."""

    predicted: Tensor
    seen: Tensor

    def __init__(self, score: Score, targets: Tensor, first: int, begins: Tensor) -> None:
        super().__init__()
        self._score = score
        self._first = first
        self._truth = (targets, begins)
        self.add_state("predicted", torch.zeros(targets.shape), dist_reduce_fx="sum")
        self.add_state("seen", torch.zeros(len(targets)), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, indices: Tensor) -> None:
        indices = indices - self._first
        own = (indices >= 0) & (indices < len(self.seen))
        self.predicted[indices[own]] = predictions[own].to(self.predicted.dtype)
        self.seen[indices[own]] = 1

    def compute(self) -> Tensor:
        seen = self.seen.cpu() > 0
        if seen.sum() < 1 + (self._truth[0].is_floating_point() and self._truth[0].shape[1] == 1):
            return torch.tensor(torch.nan)  # A correlation needs two rows.
        with warnings.catch_warnings():  # Of constant predictions, which get a notice of their own.
            warnings.simplefilter("ignore")
            return self._score(self.predicted.cpu()[seen], *(part[seen] for part in self._truth))


def metrics_for(labels: Labels, sheets: Sequence[Sequence[int]], first: int) -> dict[str, Metric]:
    """Returns the metrics of all evaluation sheets. Those of the second sheet end in `_2`, and so on.

    `sheets` has the number of targets in each sequence of each sheet. `first` is the index of the first of them all.
    """
    metrics: dict[str, Metric] = {}
    for number, counts in enumerate(sheets, 1):
        targets = torch.from_numpy(labels.targets[first : first + sum(counts)])
        begins = torch.zeros(len(targets), dtype=torch.bool)
        begins[np.cumsum([0, *counts[:-1]])] = True
        for name, score in scores_for(labels).items():
            metrics[name if number == 1 else f"{name}_{number}"] = Collected(score, targets, first, begins)
        metrics.setdefault("distinct_predictions", Collected(distinct_predictions, targets, first, begins))
        first += len(targets)
    return metrics
