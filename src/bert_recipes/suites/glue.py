"""Translates a GLUE recipe, ours or the original MosaicBERT's, into the shipped GLUE suite on one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_recipes.config.environment import environment_values
from bert_recipes.config.load import interpolate, read_values
from bert_recipes.config.merging import merge
from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.config.validation import parse
from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.options import Seed, all_keys
from bert_recipes.suites.jobs import Suite, notices_once
from bert_recipes.suites.suite import Model, SuiteJob, suite_jobs
from bert_recipes.suites.suite_file import (
    HUB_KEYS,
    SHIPPED_SUITES,
    Section,
    SuiteFile,
    TaskKeys,
    read_suite_file,
    take_keys,
    tidy_folder,
)

_ORIGINAL_NAMES = {"starting_checkpoint_load_path": "load_path", "save_finetune_checkpoint_folder": "save_folder"}
_PER_JOB = ("seed", "run_name", "task")


@dataclass
class _GlueKeys:
    """The top-level keys that are not handed to the jobs."""

    tasks: dict[str, Any]
    base_run_name: str = "glue"
    save_folder: str | None = None
    parallel: bool = True
    default_seed: Seed | None = None
    save_finetune_checkpoint_prefix: str | None = None
    local_pretrain_checkpoint_folder: str | None = None


def _read(name: str, overrides: Sequence[str]) -> tuple[_GlueKeys, Section, list[Any]]:
    """Returns the recipe's GLUE keys, the keys that hold for all tasks, and the values from the environment."""
    is_short = "/" not in name and "." not in name
    values, overridden = read_values(f"finetuning/glue/{name}" if is_short else name, overrides)
    if not isinstance(values.get("tasks"), dict):
        raise UserError(f"{name} lists no tasks, so it is no GLUE recipe. Try finetuning/glue/mosaic-bert-base.")
    dropped = {task for task, settings in values["tasks"].items() if settings is None and f"tasks.{task}" in overridden}
    private_values = [*environment_values(values).values()]
    values = interpolate(
        values, {*all_keys(LabelledRecipe), *all_keys(TaskKeys), *all_keys(_GlueKeys), *_ORIGINAL_NAMES}
    )
    for old, new in _ORIGINAL_NAMES.items():
        if (value := values.pop(old, None)) and (new not in overridden or old in overridden):
            values[new] = value
    keys: _GlueKeys = take_keys(_GlueKeys, values)
    keys.tasks = {task: settings or {} for task, settings in keys.tasks.items() if task not in dropped}
    if keys.local_pretrain_checkpoint_folder:
        notice("local_pretrain_checkpoint_folder has no effect: each job reads the checkpoint for itself.")
    if key := next((key for key in _PER_JOB if key in values), None):
        raise UserError(f"{key} differs from job to job, so it cannot be set. For seeds, set tasks.NAME.seeds=[...].")
    return keys, values, private_values


def _task_settings(task: str, published: Section, shared: Section, keys: _GlueKeys) -> Section:
    """Returns a task's keys: the recipe's for the task go over its top level, and both over the published ones."""
    stated = parse(dict[str, Any], keys.tasks.get(task, {}), f"tasks.{task}")
    stated = merge(stated.pop("trainer_kwargs", None) or {}, stated)
    if keys.default_seed is not None and task in keys.tasks:  # As in the original, for a task that lists none.
        stated.setdefault("seeds", [keys.default_seed])
    if (shared | stated).get("train_file"):
        published = {key: value for key, value in published.items() if key not in HUB_KEYS}
    return merge(merge(published, shared), stated)


@notices_once()
def load_glue(name: str, overrides: Sequence[str], only: Sequence[str] = ()) -> Suite[SuiteJob]:
    keys, shared, private_values = _read(name, overrides)
    glue = read_suite_file(str(SHIPPED_SUITES["glue"]))
    if unknown := [task for task in (*keys.tasks, *only) if task not in glue.tasks]:
        raise UserError(f"GLUE has no task '{unknown[0]}'. {suggest(unknown[0], glue.tasks, 'tasks')}")
    if not (chosen := only or [*keys.tasks]):
        raise UserError("No task is left to run. Name one under tasks.")
    tasks = glue.tasks | {
        task: _task_settings(task, merge(glue.shared, glue.tasks[task]), shared, keys) for task in chosen
    }
    folder = keys.save_folder or f"{keys.save_finetune_checkpoint_prefix or 'runs'}/{keys.base_run_name}"
    file = SuiteFile(keys.base_run_name, tidy_folder(folder), keys.parallel, {}, tasks, {}, private_values)
    jobs = suite_jobs(name, file, [Model(keys.base_run_name)], chosen)
    if unscored := [job.task for job in jobs if not job.metrics]:
        raise UserError(f"tasks.{unscored[0]}.metrics is empty, so the task would have no score. Name one or more.")
    return Suite("glue", "GLUE", file.folder, keys.parallel, jobs)
