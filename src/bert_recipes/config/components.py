"""Which class a recipe means by a built-in name or by a `_target_`.

This module is the only one that imports a target, and only the user's recipe or flags ever give it one.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe, Recipe
from bert_recipes.errors import UserError, first_line, nearest, suggest
from bert_recipes.options import TARGET, Component, all_keys, unknown_key

TASKS = {
    "mlm": "bert_recipes.tasks.mlm.MaskedLM",
    "classification": "bert_recipes.tasks.classification.task.Classification",
    "token_classification": "bert_recipes.tasks.tagging.Tagging",
    "distillation": "bert_recipes.tasks.distillation.Distillation",
    "layer_distillation": "bert_recipes.tasks.layer_distillation.LayerDistillation",
    "question_answering": "bert_recipes.tasks.question_answering.task.QuestionAnswering",
    "embedding": "bert_recipes.tasks.embedding.task.Embedding",
    "reranking": "bert_recipes.tasks.reranking.Reranking",
    "summarization": "bert_recipes.tasks.summarization.Summarization",
    "distilled_classification": "bert_recipes.tasks.distilled.task.DistilledClassification",
    "distilled_token_classification": "bert_recipes.tasks.distilled.task.DistilledTagging",
    "frozen_classification": "bert_recipes.tasks.frozen.FrozenClassification",
    "frozen_token_classification": "bert_recipes.tasks.frozen.FrozenTagging",
}
# Each task names its own `keys`. They are repeated here so that a misspelt key is reported without importing torch.
KEYS_OF_TASKS: dict[str, type[Recipe]] = {
    "mlm": PretrainingRecipe,
    "classification": LabelledRecipe,
    "token_classification": LabelledRecipe,
    "distillation": PretrainingRecipe,
    "layer_distillation": PretrainingRecipe,
    "question_answering": LabelledRecipe,
    "embedding": LabelledRecipe,
    "reranking": LabelledRecipe,
    "summarization": LabelledRecipe,
    "distilled_classification": LabelledRecipe,
    "distilled_token_classification": LabelledRecipe,
    "frozen_classification": LabelledRecipe,
    "frozen_token_classification": LabelledRecipe,
}

# More of Composer's components, beside those whose options the schema spells out.
NAMED = {
    "callbacks": {
        "early_stopper": "composer.callbacks.EarlyStopper",
        "threshold_stopper": "composer.callbacks.ThresholdStopper",
        "nan_monitor": "composer.callbacks.NaNMonitor",
        "system_metrics_monitor": "composer.callbacks.SystemMetricsMonitor",
    },
    "loggers": {"mlflow": "composer.loggers.MLFlowLogger"},
    "algorithms": {  # These are named so that they are refused with their reason.
        "ema": "composer.algorithms.EMA",
        "swa": "composer.algorithms.SWA",
        "sam": "composer.algorithms.SAM",
        "layer_freezing": "composer.algorithms.LayerFreezing",
        "seq_length_warmup": "composer.algorithms.SeqLengthWarmup",
    },
}


def task_component(task: str | Component) -> Component:
    """Returns the task with its `_target_` filled in. `task: NAME` is short for `task: {name: NAME}`."""
    task = Component(name=task) if isinstance(task, str) else task
    if task._target_:
        return task
    if task.name is None and task.others:
        raise UserError(
            f"task.{next(iter(task.others))} is set, but the task has no name. Set task.name or task.{TARGET} too."
        )
    if (name := str(task.name).lower().replace("-", "_")) not in TASKS:
        hint = f"Did you mean '{match}'?" if (match := nearest(name, TASKS)) else f"Or give a class as task.{TARGET}."
        raise UserError(f"task is {task.name!r}, but must be {' or '.join(TASKS)}. {hint}")
    return Component(name, TASKS[name], others=task.others)


def added_components(recipe: Recipe) -> dict[str, Component]:
    """Returns the callbacks, loggers and algorithms that the schema does not spell out, by their dotted keys."""
    added = {}
    for section_name, named in NAMED.items():
        section = getattr(recipe, section_name)
        for name, options in section.others.items():
            key, has_target = f"{section_name}.{name}", isinstance(options, dict) and TARGET in options
            if name not in named and not has_target:
                error = unknown_key(f"{section_name}.", name, [*all_keys(type(section)), *named])
                raise UserError(f"{error} A class of your own needs {key}.{TARGET}=package.Class.")
            if options is None:
                continue
            if not isinstance(options, dict):
                raise UserError(f"{key} is {options!r}, but must be a section of keys, as in {key}.KEY=VALUE.")
            options = dict(options)
            added[key] = Component(None, str(options.pop(TARGET) if has_target else named[name]), others=options)
    return added


def _import_module(name: str) -> ModuleType:
    """Also looks in the current folder. `python -m` does that by itself, but an installed command does not."""
    top = name.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        spec = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
        if spec:
            module = sys.modules[top] = importlib.util.module_from_spec(spec)
            try:
                if spec.loader:  # A folder without an __init__.py has none.
                    spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[top]
                raise
    return importlib.import_module(name)


def import_class(target: str, key: str) -> type:
    """`key` is the component's dotted name in the recipe, or the flag that named it."""
    module_name, _, name = target.rpartition(".")
    stated = f"{key} is {target}" if key.startswith("--") else f"{key}.{TARGET} is {target}"
    if not module_name or not all(part.isidentifier() for part in target.split(".")):
        raise UserError(f"{stated}, but must name a module and a class in it, as in my_package.MyClass.")
    try:
        module = _import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"{stated}, which cannot be imported: {first_line(error)}. "
            "Install it, start the command in the folder that holds it, or add that folder to PYTHONPATH."
        ) from None
    if not hasattr(module, name):
        classes = [key for key, value in vars(module).items() if isinstance(value, type) and not key.startswith("_")]
        raise UserError(f"{stated}, but {module_name} has no {name}. {suggest(name, classes, 'classes')[:300]}")
    found = getattr(module, name)
    if not isinstance(found, type):
        raise UserError(f"{stated}, which is not a class. Name a class.")
    return found


def construct(cls: type, key: str, /, *arguments: Any, **options: Any) -> Any:
    """Calls the class. Its own complaint about an option is the user's mistake, and gets no traceback."""
    try:
        return cls(*arguments, **options)
    except ImportError as error:
        missing = first_line(error.__cause__ or error)
        raise UserError(f"{key} needs a package that is not installed ({missing}). Install it.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{cls.__name__} refuses the options of {key}: {first_line(error)}. Change them.") from error


def require_subclass(cls: type, base: type, public_name: str, key: str) -> None:
    if not issubclass(cls, base):
        raise UserError(f"{key} names {cls.__name__}, which is not a {public_name}. Make it a subclass of that.")


def target_of(cls: type, key: str) -> str:
    """Returns the name that a class is imported by. The run records that name, and a restart looks it up again."""
    # The shortest name is the public one: torch.optim.RAdam, and not torch.optim.radam.RAdam.
    parts = cls.__module__.split(".")
    for count in range(1, len(parts) + 1):
        module = ".".join(parts[:count])
        if getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return f"{module}.{cls.__name__}"
    raise UserError(
        f"{key} is the class {cls.__qualname__}, which cannot be found by its name. "
        "Define it at the top level of a module or a notebook, and pass its latest definition."
    )
