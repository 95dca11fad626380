"""The recipe's `class_weights`, as a weight for each of the model's outputs."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bert_recipes.console import say
from bert_recipes.errors import UserError, suggest
from bert_recipes.labelled.labels import Labels

_WEIGHTS_SHOWN = 30


def class_weights(
    stated: Literal["balanced"] | dict[str, float], labels: Labels, answers: NDArray[Any]
) -> NDArray[np.float32]:
    """`answers` are the training data's. In a multi-label problem, a weight counts for a label's positive rows."""
    if labels.problem == "regression":
        raise UserError("class_weights has no effect on a regression. Leave it out.")
    is_multi = labels.problem == "multi_label"
    counts = answers.sum(0) if is_multi else np.bincount(answers, minlength=len(labels.names))
    if stated == "balanced":
        weights = (np.maximum(len(answers) - counts, 1) if is_multi else 1) / np.maximum(counts, 1)
    elif unknown := [name for name in stated if name not in labels.names]:
        hint = suggest(unknown[0], labels.names, "labels")[:300]
        raise UserError(f"class_weights names '{unknown[0]}', which is no label. {hint}")
    else:
        weights = np.array([stated.get(name, 1.0) for name in labels.names])
    if not is_multi:  # The weights average 1 over the data, and not over a microbatch, whose size must not matter.
        weights = weights * counts.sum() / (weights * counts).sum()
    shown = [f"{name} {weight:.3g}" for name, weight in zip(labels.names, weights, strict=True)]
    say(f"class weights: {', '.join(shown[:_WEIGHTS_SHOWN])}{' ...' if len(shown) > _WEIGHTS_SHOWN else ''}")
    return weights.astype(np.float32)
