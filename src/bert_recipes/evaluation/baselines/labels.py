"""The baselines of classification, regression and tagging: the commonest answer, and the fit of a linear model."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.evaluation.baselines.features import TfIdf
from bert_recipes.evaluation.baselines.linear import Cells, LinearModel, decided, features_of, read_cells, reordered
from bert_recipes.evaluation.baselines.sparse import Sparse, with_bias
from bert_recipes.labelled.labels import Labels

Loss = Callable[[Tensor, slice], Tensor]  # The sum for some rows, from their outputs.

_OUTPUTS_AT_ONCE = 1 << 20
MOST_CHARACTERS = 1_500_000  # A larger file is sampled, so that the fit takes seconds.
_USUAL_WEIGHTS, _MOST_WEIGHTS = 1_500_000, 8_000_000
_FEWEST_COLUMNS = 40_000
_MOST_STEPS = 60
_PENALTIES = {"single_label": 0.2, "multi_label": 0.2, "regression": 2.0, "tagging": 0.1}


def majority(labels: Labels, names: Sequence[str], count: int) -> NDArray[Any]:
    """Returns `count` times the commonest class, the labels that most rows have, or the mean, numbered by `names`."""
    if labels.problem == "regression":
        return np.full((count, 1), labels.targets.mean())
    if labels.problem == "multi_label":
        usual = labels.targets.mean(0) - 0.5
    else:
        usual = np.bincount(labels.targets, minlength=len(labels.names))
    return decided(reordered(usual[None], labels.names, names), labels.problem).repeat(count, 0)


def _loss(problem: str, answers: NDArray[Any], classes: int) -> Loss:
    """Rare classes weigh more, as macro-F1 asks. Tags do not, since that would find too many entities."""
    targets = torch.from_numpy(answers)
    if problem == "regression":
        return lambda outputs, rows: (outputs - targets[rows]).square().sum()
    if problem == "multi_label":
        positive = targets.sum(0)
        odds = (len(targets) - positive).clamp(min=1) / positive.clamp(min=1)
        return lambda outputs, rows: F.binary_cross_entropy_with_logits(
            outputs, targets[rows], reduction="sum", pos_weight=odds
        )
    counts = torch.bincount(targets, minlength=classes).clamp(min=1)
    weights = None if problem == "tagging" else len(targets) / classes / counts
    return lambda outputs, rows: F.cross_entropy(outputs, targets[rows], weights, reduction="sum")


def _multiplier(
    count: int, rows: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]
) -> Callable[[Tensor], Tensor]:
    """Returns the function that multiplies the matrix with these cells by a dense one."""
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(count))
    indices, offsets, factors = map(torch.from_numpy, (columns[order], starts, values[order]))
    return lambda dense: F.embedding_bag(indices, dense, offsets, mode="sum", per_sample_weights=factors)


def _fitted(
    features: Sparse, outputs: int, loss: Loss, penalty: float
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Minimises a convex loss plus `penalty` / 2 times the squared weights, by L-BFGS from zero. It has no seed.

    It returns the columns that are used, and their weights.
    """
    columns, uses = np.unique(features.columns, return_counts=True)
    most = min(max(_USUAL_WEIGHTS // max(outputs, 8), _FEWEST_COLUMNS), _MOST_WEIGHTS // outputs)
    columns = np.sort(columns[np.argsort(-uses, kind="stable")[:most]])
    rows, places, values = with_bias(features, columns)
    size = len(columns) + 1
    forward, backward = _multiplier(features.count, rows, places, values), _multiplier(size, places, rows, values)
    # L-BFGS needs far fewer steps if frequent and rare features have about the same curvature.
    scale = torch.from_numpy(np.bincount(places, values**2, size) * 0.1 + penalty).float().rsqrt()[:, None]
    scaled = torch.zeros(size, outputs)
    optimizer = torch.optim.LBFGS(
        [scaled], max_iter=_MOST_STEPS, tolerance_grad=1e-3, history_size=5, line_search_fn="strong_wolfe"
    )

    def loss_and_gradient() -> float:
        weights = scaled * scale
        errors, total, step = forward(weights), 0.0, max(_OUTPUTS_AT_ONCE // outputs, 1)
        for start in range(0, len(errors), step):  # Each part's outputs give way to their gradient.
            part = slice(start, start + step)
            own = loss(predicted := errors[part].clone().requires_grad_(), part)
            errors[part], total = torch.autograd.grad(own, predicted)[0], total + own.item()
        weights[-1] = 0  # The bias is free.
        scaled.grad = backward(errors).add_(weights, alpha=penalty).mul_(scale)
        return total + penalty / 2 * weights.square().sum().item()

    optimizer.step(loss_and_gradient)
    return columns, (scaled * scale).numpy()


def fit_linear(cells: Cells, labels: Labels, most_characters: int = MOST_CHARACTERS) -> LinearModel:
    """Fits logistic or ridge regression to TF-IDF, or for tagging to each word's window."""
    problem, rows = labels.problem, read_cells(cells, labels.problem)
    order = np.random.RandomState(0).permutation(len(rows))
    characters = np.cumsum([sum(map(len, rows[number])) for number in order])
    is_taken = np.isin(np.arange(len(rows)), order[: np.searchsorted(characters, most_characters) + 1])
    sizes = [len(row) if problem == "tagging" else 1 for row in rows]
    rows, answers = [*itertools.compress(rows, is_taken)], labels.targets[np.repeat(is_taken, sizes)]

    tf_idf = None if problem == "tagging" else TfIdf.of([text for row in rows for text in row])
    may_follow = None
    if labels.are_entities:
        before = np.roll(answers, 1)
        before[np.cumsum([0, *filter(None, map(len, rows))])[:-1]] = -1
        may_follow = np.zeros((len(labels.names) + 1, len(labels.names)), bool)
        may_follow[before, answers] = True
    outputs = 1 if problem == "regression" else len(labels.names)
    fit = _fitted(features_of(rows, tf_idf), outputs, _loss(problem, answers, outputs), _PENALTIES[problem])
    return LinearModel(problem, labels.names, len(rows), *fit, tf_idf, may_follow)
