"""The task that a recipe names, and the predictor for a trained model.

A task's module imports Composer, streaming and torchmetrics only where it trains, so that `predict` starts quickly.
"""

from bert_recipes.config.components import TASKS, import_class, task_component
from bert_recipes.config.options import check_options, construct, require_subclass
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError, suggest
from bert_recipes.inference.predictor import Embedder, Predictor
from bert_recipes.training.task import Task


def _task_class(target: str, key: str) -> type[Task]:
    cls = import_class(target, key)
    require_subclass(cls, Task, "bert_recipes.extend.Task", key)
    return cls


def built_in_tasks() -> list[type[Task]]:
    return [_task_class(target, "task") for target in TASKS.values()]


def build_task(recipe: Recipe) -> Task:
    component = task_component(recipe.task)
    cls = _task_class(str(component._target_), "task")
    task: Task = construct(cls, "task", **check_options(cls, component.others, "task"))
    task.recipe = recipe
    task.check_recipe()
    return task


def _custom_predictor(trained: Trained, target: str) -> type[Predictor]:
    cls = _task_class(target, "--task")
    if cls.predictor is None:
        raise UserError(f"{target} has no predictor. Give it one, as in docs/extending.md.")
    if cls.head != trained.head.name:
        raise UserError(f"{target} needs a {cls.head} head, which {trained.source.path} lacks. Fine-tune it first.")
    return cls.predictor


def predictor_for(trained: Trained, wanted: str | None = None) -> type[Predictor]:
    """`wanted` is a built-in kind of prediction, or a task's class as `package.Class`. It comes from the user alone."""
    if wanted and "." in wanted:
        return _custom_predictor(trained, wanted)
    by_head = {task.head: task.predictor for task in built_in_tasks() if task.predictor}
    known = [predictor.task for predictor in by_head.values()]
    if wanted and wanted not in known:
        raise UserError(
            f"--task is {wanted}, but must be {', '.join(known)} or a class. {suggest(wanted, known, 'ones')}"
        )
    own = by_head.get(trained.head.name)
    usable = {predictor.task: predictor for predictor in (own, Embedder) if predictor}
    name = wanted or (own.task if own else trained.head.name)
    if name not in usable:
        can = " or ".join(usable)
        raise UserError(f"{trained.source.path} has no head for --task {name}. It can {can}. For more, fine-tune it.")
    if not wanted and (target := trained.metadata.get("task")):
        notice(
            f"{target} trained this model, which is read as for --task {name}. To use that class, pass it as --task."
        )
    return usable[name]
