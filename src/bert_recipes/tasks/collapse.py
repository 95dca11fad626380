"""Whether a model's predictions have collapsed: they are all the same, or nearly so, where the right answers are not.

Predictions are judged against the answers, so a good model on very imbalanced data does not count.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEARLY_ALL = 0.9
_HARDLY_ANY = 0.1
_FEWEST_EXCEPTIONS = 3  # A good model may miss one or two.
_LEAST_SPREAD = 0.05  # Of the true numbers' standard deviation.
_LEAST_DISTANCE = 0.005  # Between unit vectors. It is ten times fp16's rounding.


def is_collapsed(predicted: NDArray[Any], true: NDArray[Any]) -> bool:
    """Returns whether nearly all rows get one answer, and hardly any of the exceptions to it are found.

    Both sides have a class for each row or word, or else a flag for each row and label.
    """
    answers, counts = np.unique(predicted, axis=0, return_counts=True)
    is_exception = true != answers[counts.argmax()]
    if counts.max() < _NEARLY_ALL * len(predicted) or is_exception.sum() < _FEWEST_EXCEPTIONS:
        return False
    return bool((predicted == true)[is_exception].mean() < _HARDLY_ANY)


def is_collapsed_regression(predicted: NDArray[Any], true: NDArray[Any]) -> bool:
    """Returns whether the predicted numbers hardly vary beside the true ones, or are not finite."""
    if len(true) < _FEWEST_EXCEPTIONS:
        return False
    return not (np.isfinite(predicted).all() and predicted.std() >= _LEAST_SPREAD * true.std())


def is_collapsed_embedding(vectors: NDArray[Any]) -> bool:
    """Returns whether all texts' vectors point the same way, or are not finite."""
    if len(vectors) < _FEWEST_EXCEPTIONS:
        return False
    if not np.isfinite(vectors).all():
        return True
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return bool(directions.var(0).sum() ** 0.5 < _LEAST_DISTANCE)


def collapse_warning(symptom: str, can_weight_classes: bool = False) -> str:
    """Returns what a run says of its collapsed model. `symptom` is what the model does, as in "tags nothing"."""
    weights = ", with class_weights=balanced" if can_weight_classes else ""
    return (
        f"The model has collapsed: it {symptom} for all or nearly all of the evaluation data, so it is of no use. "
        f"Train again in another save_folder: with a longer max_duration{weights}, or with three times the "
        "optimizer.lr (a third of it, if the training loss jumped). If none of that helps, check the labels."
    )
