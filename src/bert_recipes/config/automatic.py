"""The keys that a fine-tuning recipe may set to `auto`. `training/defaults.py` chooses their values.

Until then the recipe holds a usual value for each, and names the keys in `Recipe.automatic`.
"""

import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from bert_recipes.config.components import import_class
from bert_recipes.config.schema import FinetuningRecipe, Recipe
from bert_recipes.options import TARGET, Duration, key_fields, to_plain, updated

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)

EARLY_STOPPER = "callbacks.early_stopper"
# They come with a Muon that was chosen. At a higher rate, the tokens of the training rows drift away from all others.
MUON_SCALES = {"embedding_lr_scale": 1.0, "vector_lr_scale": 4.0}


class Usual(NamedTuple):
    """A task's published settings for BERT-base and a large data set, and the steps that a small one gets."""

    lr: float
    epochs: int
    least_steps: int


_USUAL = {
    "classification": Usual(3e-5, 3, 125),
    "token_classification": Usual(5e-5, 3, 300),
    "question_answering": Usual(3e-5, 2, 300),
    "embedding": Usual(3e-5, 3, 50),
    "reranking": Usual(3e-5, 1, 125),
}
_TASK_OF_CLASS = {
    "Tagging": "token_classification",
    "QuestionAnswering": "question_answering",
    "Embedding": "embedding",
    "Reranking": "reranking",
}
# The values that the shipped recipes of earlier releases had, whichever task a recipe that extends them has.
EARLIER_VALUES = {"optimizer.lr": (3e-5, 5e-5), "max_duration": ("3ep", "2ep")}


def usual_for(task: object) -> Usual:
    """Takes a task's name or class path. A user's own task counts as the one that it extends, or as classification."""
    name = str(task)
    if "." in name:
        bases = (base.__name__ for base in import_class(name, "task").__mro__)
        name = next((_TASK_OF_CLASS[base] for base in bases if base in _TASK_OF_CLASS), "")
    return _USUAL.get(name.lower().replace("-", "_").removeprefix("distilled_"), _USUAL["classification"])


def without_auto(stated: dict[str, Any], kind: type[Recipe]) -> tuple[dict[str, Any], frozenset[str]]:
    """Returns a recipe's values with a usual one in place of each `auto`, and the dotted keys of those."""
    if not issubclass(kind, FinetuningRecipe):
        return stated, frozenset()
    values, task = copy.deepcopy(stated), stated.get("task")
    usual = usual_for(task.get(TARGET) or task.get("name") if isinstance(task, dict) else task)
    stand_ins = {"optimizer.name": "decoupled_adamw", "optimizer.lr": usual.lr, "max_duration": f"{usual.epochs}ep"}
    automatic = set()
    for key, stand_in in {**stand_ins, "eval_interval": "1ep", "class_weights": None, EARLY_STOPPER: None}.items():
        parent, _, name = key.rpartition(".")
        section = values.get(parent) if parent else values
        if isinstance(section, dict) and section.get(name) == "auto":
            del section[name]
            section |= {} if stand_in is None else {name: stand_in}
            automatic |= {key} if (parent or name) in key_fields(kind) else set()
    return values, frozenset(automatic)


def settled(recipe: AnyRecipe, values: dict[str, Any]) -> AnyRecipe:
    """Returns the recipe with plain values for some of its automatic keys, which are then automatic no more."""
    changes = {key: value for key, value in values.items() if key != EARLY_STOPPER}
    changes |= {key: Duration.parse(values[key]) for key in ("max_duration", "eval_interval") if key in values}
    if values.get(EARLY_STOPPER) is not None:
        changes["callbacks.others"] = {**recipe.callbacks.others, "early_stopper": values[EARLY_STOPPER]}
    done = recipe.automatic & values.keys()
    return replace(updated(recipe, changes), automatic=recipe.automatic - done, chosen=recipe.chosen | done)


def _value(values: dict[str, Any], key: str) -> Any:
    section, _, name = key.rpartition(".")
    return ((values.get(section) or {}) if section else values).get(name)


def as_it_began(recipe: Recipe, stored_recipe: dict[str, Any], chosen_keys: list[str] | None) -> Recipe:
    """Gives a resumed run what was chosen for it. A key that was stated then, and is not now, is chosen anew.

    Earlier releases stored no `chosen_keys`, and gave each of these keys its usual value.
    """
    if chosen_keys is None:
        usual = to_plain(replace(recipe, automatic=frozenset()))
        earlier = {key: EARLIER_VALUES.get(key, [_value(usual, key)]) for key in recipe.automatic}
        chosen_keys = [key for key in earlier if _value(stored_recipe, key) in earlier[key]]
    values = {key: _value(stored_recipe, key) for key in recipe.automatic if key in chosen_keys}
    if "max_duration" not in recipe.automatic and str(recipe.max_duration) != stored_recipe["max_duration"]:
        values.pop(EARLY_STOPPER, None)  # It was chosen for another length.
    # The optimizer cannot change. A class of the user's own has no name, and the run is refused without that class.
    if "optimizer.name" in recipe.automatic and stored_recipe["optimizer"].get("name"):
        unstated = [name for name in MUON_SCALES if getattr(recipe.optimizer, name) is None]
        names = ["name", *(unstated if "optimizer.name" in chosen_keys else ())]
        values |= {f"optimizer.{name}": stored_recipe["optimizer"].get(name) for name in names}
    return settled(recipe, values)
