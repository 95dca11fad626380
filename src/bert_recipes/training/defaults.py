"""Chooses the fine-tuning keys that a recipe leaves at `auto`, from the source and the data, and says why.

A task's usual rate is for BERT-base. Published rates fall faster than the width grows, from about 3e-4 at 128 channels
to 2e-5 at 1,024. An update's size does not depend on the weights', so larger weights need a higher rate to move as far.
Small data sets need more steps than three epochs give them (Mosbach et al., 2021; Zhang et al., 2021).
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PretrainedConfig

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.sources import phases_of
from bert_recipes.config.automatic import EARLY_STOPPER, MUON_SCALES, AnyRecipe, settled, usual_for
from bert_recipes.config.components import TASKS, task_component
from bert_recipes.config.schema import Recipe
from bert_recipes.console import say
from bert_recipes.encoders.interface import block_of
from bert_recipes.encoders.sentence import sentence_head_of
from bert_recipes.options import class_name, flatten

_BASE_WIDTH = 768
_WIDTH_EXPONENT = 1.7
_USUAL_WEIGHT_SIZE = 0.05  # The RMS of the blocks' matrices is 0.04 in BERT, 0.05 in RoBERTa and 0.1 in ModernBERT.
_HIGHEST_RATE = 2e-3
_SHARE_FOR_AN_EMBEDDER = 0.25  # It is trained for this already. For MiniLM, that gives sentence-transformers' 2e-5.
_MOST_EPOCHS = 20
_EVALUATIONS = 5  # In a run that was made longer. On little data, one can take as long as an epoch.
_LEAST_IMBALANCE = 1.5
_LARGEST_CLASS_WEIGHT = 10.0  # A class that weighs more is predicted far too often.


class Choice(NamedTuple):
    values: dict[str, Any]
    reason: str


def _apply(recipe: AnyRecipe, *choices: Choice) -> AnyRecipe:
    for values, reason in choices:
        if values:
            say(f"chosen: {' '.join(f'{key}={value}' for key, value in flatten(values).items())} ({reason})")
            recipe = settled(recipe, values)
    return recipe


def _optimizer(recipe: Recipe, source: Checkpoint | None) -> Choice:
    """A model is fine-tuned best by the optimizer that pre-trained it (Liu et al., 2025)."""
    if not (source and any(phase.get("optimizer") == "muon" for phase in phases_of(source))):
        return Choice({"optimizer.name": "decoupled_adamw"}, "the source is not known to come from Muon")
    scales = {f"optimizer.{key}": scale for key, scale in MUON_SCALES.items() if getattr(recipe.optimizer, key) is None}
    return Choice({"optimizer.name": "muon", **scales}, "the source was trained with Muon")


def _weight_size(source: Checkpoint) -> float | None:
    """Returns the median RMS of the blocks' matrices."""
    matrices = [weight for name, weight in source.weights.items() if weight.ndim == 2 and block_of(name) is not None]
    return statistics.median(float(one.float().norm()) / one.numel() ** 0.5 for one in matrices) if matrices else None


def _has_one_output(source: Checkpoint) -> bool:
    return len((source.model_config or {}).get("id2label") or ()) == 1


def _rate(recipe: Recipe, source: Checkpoint | None, width: int) -> Choice:
    task = class_name(recipe.task)
    rate, reason = usual_for(task).lr * (_BASE_WIDTH / width) ** _WIDTH_EXPONENT, f"for a width of {width}"
    if source and (size := _weight_size(source)) and size > _USUAL_WEIGHT_SIZE:
        rate, reason = rate * size / _USUAL_WEIGHT_SIZE, f"{reason} and large weights, with an RMS of {size:.2g}"
    rate = min(rate, _HIGHEST_RATE)
    if task == "embedding" and source and not recipe.discards_weights and sentence_head_of(source):
        rate, reason = rate * _SHARE_FOR_AN_EMBEDDER, f"{reason}, and less since the source is an embedding model"
    if task == "reranking" and source and not recipe.discards_weights and _has_one_output(source):
        rate, reason = rate * _SHARE_FOR_AN_EMBEDDER, f"{reason}, and less since the source scores pairs already"
    return Choice({"optimizer.lr": float(f"{rate:.1g}")}, reason)


def usual_epochs(task: str, steps_an_epoch: int) -> int:
    usual = usual_for(task)
    return min(max(usual.epochs, math.ceil(usual.least_steps / steps_an_epoch)), _MOST_EPOCHS)


def _length(recipe: Recipe, steps_an_epoch: int) -> list[Choice]:
    """A run that is made longer is evaluated less often, and stops once half of its length has brought no gain."""
    usual = usual_for(class_name(recipe.task))
    epochs = usual_epochs(class_name(recipe.task), steps_an_epoch)
    aim = f"{usual.least_steps} steps, in {usual.epochs} to {_MOST_EPOCHS} epochs"
    choices = [
        Choice({"max_duration": f"{epochs}ep"}, f"an epoch has {steps_an_epoch:,} step(s), and the aim is {aim}")
    ]
    if epochs > _EVALUATIONS and EARLY_STOPPER in recipe.automatic:
        values = {"eval_interval": f"{1 / _EVALUATIONS}dur", EARLY_STOPPER: {"patience": f"{epochs // 2}ep"}}
        choices.append(Choice({key: values[key] for key in values if key in recipe.automatic}, "for so many epochs"))
    return choices


def with_defaults_chosen(
    recipe: Recipe, source: Checkpoint | None, config: PretrainedConfig, steps_an_epoch: int
) -> Recipe:
    """Returns the recipe with no automatic key left. Those that need no other value keep their usual one."""
    if "optimizer.name" in recipe.automatic:
        recipe = _apply(recipe, _optimizer(recipe, source))
    if "optimizer.lr" in recipe.automatic:
        recipe = _apply(recipe, _rate(recipe, source, config.hidden_size))
    if "max_duration" in recipe.automatic:
        recipe = _apply(recipe, *_length(recipe, steps_an_epoch))
    return replace(recipe, automatic=frozenset(), chosen=recipe.chosen | recipe.automatic)


def with_class_weights(recipe: AnyRecipe, names: Sequence[str], answers: NDArray[np.integer]) -> AnyRecipe:
    """Weights the classes of a single-label problem that are out of balance, as macro-F1 counts each alike."""
    is_wanted = "class_weights" in recipe.automatic and getattr(recipe, "best_metric", None) not in ("accuracy", "loss")
    if not is_wanted or task_component(recipe.task).name not in TASKS:  # Another's objective may not take them.
        return recipe
    counts = np.bincount(answers, minlength=len(names))
    shortfalls = counts.max() / np.where(counts, counts, counts.max())
    if (imbalance := shortfalls.max()) < _LEAST_IMBALANCE:
        return recipe
    reason = f"the commonest class has {imbalance:.1f} times the rows of the rarest"
    if imbalance <= _LARGEST_CLASS_WEIGHT:
        return _apply(recipe, Choice({"class_weights": "balanced"}, reason))
    say(f"chosen: class_weights up to {_LARGEST_CLASS_WEIGHT:g} times the commonest class's ({reason})")
    weights = shortfalls.clip(max=_LARGEST_CLASS_WEIGHT).round(2).tolist()
    return settled(recipe, {"class_weights": dict(zip(names, weights, strict=True))})
