"""Carries a source's trained output layer over to a classifier or a tagger whose labels are not just the source's."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from bert_recipes.console import say
from bert_recipes.labelled.labels import Labels, spelling
from bert_recipes.labelled.spans import parse_tag

_PLACEHOLDER = re.compile(r"(label|class)?[_ ]?[-+]?\d+(\.\d+)?", re.IGNORECASE)
_NO_AND_YES = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"), ("neg", "pos"))
_NEGATION = re.compile(r"(not|non|no|un|ir|in|dis)[-_]?")
_NAMES_SHOWN = 12


class Carried(NamedTuple):
    """What becomes of the source's outputs."""

    mixture: Tensor | None  # (new outputs, the source's): each new one as a sum of those. With None, none fits.
    summary: str  # For the user.


def output_layer(model: PreTrainedModel) -> str:
    """Returns the name of the layer that gives the logits, such as `classifier` or `classifier.out_proj`."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
    ][-1]


def _shown(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (" ..." if len(names) > _NAMES_SHOWN else "")


def _meaning(name: str, is_tag: bool) -> Hashable:
    """Returns the same for `POSITIVE` and `positive`, and for `B-PER` and `per_b`."""
    tag = parse_tag(name) if is_tag else None
    return (tag[0], spelling(tag[1])) if tag else spelling(name)


def _matches(known: Sequence[str], names: Sequence[str], is_tag: bool) -> dict[int, int]:
    """Returns the number of the source's output for each label that it has.

    Names such as `LABEL_0` or `1` say nothing of a class, so they match only where all labels are the same.
    """
    if sorted(known) == sorted(names):
        return {number: known.index(name) for number, name in enumerate(names)}
    theirs, ours = ([_meaning(name, is_tag) for name in side] for side in (known, names))
    matches = {}
    for number, (name, meaning) in enumerate(zip(names, ours, strict=True)):
        if _PLACEHOLDER.fullmatch(name):
            continue
        if name in known:
            matches[number] = known.index(name)
        elif theirs.count(meaning) == ours.count(meaning) == 1:
            matches[number] = theirs.index(meaning)
    return matches


def _by_name(known: Sequence[str], labels: Labels) -> Carried:
    """An added label starts as the mean of the kept ones, so that it does not win a softmax before it is trained."""
    matches = _matches(known, labels.names, labels.problem == "tagging")
    if len(matches) < (1 if labels.problem == "multi_label" else 2):  # In a softmax, one output alone means nothing.
        return Carried(None, f"new, as the source's is for {_shown(known)}")
    mixture = torch.zeros(len(labels.names), len(known))
    mixture[:, [*matches.values()]] = 1 / len(matches)
    mixture[[*matches]] = torch.eye(len(known))[[*matches.values()]]
    parts = {
        "kept for": [labels.names[number] for number in matches],
        "new for": [name for number, name in enumerate(labels.names) if number not in matches],
        "without the source's": [name for number, name in enumerate(known) if number not in matches.values()],
    }
    return Carried(mixture, "; ".join(f"{what} {_shown(names)}" for what, names in parts.items() if names))


def _is_yes(name: str, other: str, output: str) -> bool:
    """Returns whether `name` is the one of two classes that a high `output` stands for."""
    yes, no = spelling(name), spelling(other)
    is_negated = no.endswith(yes) and _NEGATION.fullmatch(no.removesuffix(yes))
    return bool((no, yes) in _NO_AND_YES or is_negated or (yes == spelling(output) and not _PLACEHOLDER.fullmatch(yes)))


def _from_one_output(output: str, labels: Labels) -> Carried:
    """Two classes get minus and plus half of the output, so that their softmax is its sigmoid."""
    names = labels.names
    if labels.problem == "regression":
        return Carried(torch.ones(1, 1), "the source's one output is kept")
    if labels.problem != "single_label" or len(names) != 2:
        return Carried(None, "new, as the source's has one output")
    are_yes = [_is_yes(names[0], names[1], output), _is_yes(names[1], names[0], output)]
    if sum(are_yes) != 1:
        return Carried(None, "new. To keep the source's one output, label the rows 0 and 1, or no and yes")
    mixture = torch.tensor([[0.5 if is_yes else -0.5] for is_yes in are_yes])
    return Carried(mixture, f"the source's one output is kept, as the score of {names[are_yes.index(True)]}")


def _carried(known: Sequence[str], labels: Labels) -> Carried:
    """Fits a source's outputs, whose names are `known`, to the labels."""
    if len(known) == 1:
        return _from_one_output(known[0], labels)
    if labels.problem == "regression":
        return Carried(None, "new, as the source's is for classes")
    return _by_name(known, labels)


def carry_head(weights: dict[str, Tensor], known: Sequence[str], model: PreTrainedModel, labels: Labels) -> bool:
    """Fits the output layer in a source's `weights` to the model's labels, or else takes it out. Returns if it fits.

    `known` are the names of the source's outputs. It is empty if the source has no head of this kind.
    """
    layer = output_layer(model)
    keys = [key for key in (f"{layer}.weight", f"{layer}.bias") if key in weights]
    mixture = None
    if keys and len(weights[keys[0]]) == len(known):
        mixture, summary = _carried(known, labels)
        say(f"head: {summary}")
    if mixture is None:
        for key in [key for key in weights if key in keys or key.startswith("classifier.")]:
            del weights[key]
        return False
    weights.update({key: mixture @ weights[key].float() for key in keys})
    return True


@torch.no_grad()
def rescale(model: PreTrainedModel, outputs: Tensor, wanted: Tensor) -> None:
    """Moves a model's one output to the scale of a regression's labels, unless it predicts them better than their mean.

    A reranker's logits run from -10 to 10, so their squared error on labels from 0 to 1 would wreck the encoder.
    The order of the outputs stays. `outputs` are the model's on some rows, and `wanted` those rows' labels.
    """
    if (outputs - wanted).square().mean() <= wanted.var(correction=0):
        return
    layer = cast(nn.Linear, model.get_submodule(output_layer(model)))
    factor = wanted.std() / outputs.std() if outputs.std() > wanted.std() > 0 else 1
    layer.weight *= factor
    if layer.bias is not None:
        layer.bias.copy_((layer.bias - outputs.mean()) * factor + wanted.mean())
    say(f"head: its output is multiplied by {factor:.3g} and shifted, to the scale of the labels")


def constant_logits(labels: Labels, answers: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[Any]:
    """Returns the outputs with the lowest training loss, of a model that ignores its input. A count is at least 1."""
    if labels.problem == "regression":
        return answers.mean(0)
    factors = 1 if weights is None else weights
    if labels.problem == "multi_label":
        return np.log(factors * answers.sum(0).clip(min=1) / (len(answers) - answers.sum(0)).clip(min=1))
    logits = np.log(factors * np.bincount(answers, minlength=len(labels.names)).clip(min=1))
    return logits - logits.mean()
