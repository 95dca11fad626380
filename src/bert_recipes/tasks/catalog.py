"""The built-in tasks, and the predictor for a trained model.

A task's module imports Composer, streaming and torchmetrics only where it trains, so that `predict` starts quickly.
"""

from bert_recipes.config.components import TASKS
from bert_recipes.console import notice
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError, suggest
from bert_recipes.inference.predictor import Predictor
from bert_recipes.tasks.embedding.predictor import Embedder
from bert_recipes.training.plan import Task, task_class


def built_in_tasks() -> list[type[Task]]:
    return [task_class(target, "task") for target in TASKS.values()]


def _custom_predictor(trained: Trained, target: str) -> type[Predictor]:
    cls = task_class(target, "--task")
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
    of_head = by_head.get(trained.head.name)
    usable = {predictor.task: predictor for predictor in (of_head, Embedder) if predictor}
    name = wanted or (of_head.task if of_head else trained.head.name)
    if name not in usable:
        can = " or ".join(usable)
        raise UserError(f"{trained.source.path} has no head for --task {name}. It can {can}. For more, fine-tune it.")
    if not wanted and (target := trained.metadata.get("task")):
        notice(
            f"{target} trained this model, which is read as for --task {name}. To use that class, pass it as --task."
        )
    return usable[name]
