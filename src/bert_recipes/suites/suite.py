"""Turns a suite's file into a fine-tuning job for each model, task and seed."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import keys_of, read_values, to_recipe
from bert_recipes.config.merging import merge
from bert_recipes.config.schema import FinetuningRecipe
from bert_recipes.config.validation import parse
from bert_recipes.console import notice
from bert_recipes.errors import UserError, nearest, suggest
from bert_recipes.options import Count, Seed, all_keys, flatten
from bert_recipes.stores import is_remote
from bert_recipes.suites.jobs import (
    Job,
    Suite,
    check_folders_differ,
    folder_name,
    notices_once,
    without_zero_checkpoints,
)
from bert_recipes.suites.suite_file import Section, SuiteFile, TaskKeys, read_suite_file, take_keys, with_local_data

RANDOM = "random"
_SEED_COUNT = 3
_GENERAL_RECIPE = "finetuning/classification"  # A task that has no shipped recipe takes its settings from this.
_PER_JOB = ("seed", "run_name", "save_folder")
_OF_THE_START = ("load_path", "model.pretrained_checkpoint", "model.use_pretrained")
_NO_OTHER_START = {"model": {"pretrained_checkpoint": None, "use_pretrained": False}}
# A model that had another value for one of these would be judged on something else than the others.
_SAME_FOR_ALL = (
    *("task", "recipe", "best_metric", "metrics", "eval_file", "test_file", "eval_split", "eval_fraction"),
    *("dataset", "data_local", "after"),
)


@dataclass(frozen=True)
class Model:
    name: str  # This is what the user typed, or the model's name in the file.
    source: str | None = None  # It is None for the only model of a GLUE recipe, whose keys name the start.
    is_random: bool = False
    settings: Section = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class SuiteJob(Job):
    model: Model
    task: str
    metrics: list[str] | None  # If there are any, the job's score is their mean at its last step.


def _tidied(source: str) -> str:
    return source.rstrip("/") if is_remote(source) else os.path.normpath(source)


def _source_of(name: str, settings: Section) -> str:
    return parse(str, settings.get("load_path") or name, f"models.{name}.load_path")


def _listed(file: SuiteFile, typed: Sequence[str]) -> dict[str, Section]:
    """Returns the models of the command line, and then the file's others. One that both name has the file's keys."""
    names = {_tidied(_source_of(name, settings)): name for name, settings in reversed(file.models.items())}
    listed: dict[str, Section] = {}
    for text in typed:
        name = text if text in file.models else names.get(_tidied(text), _tidied(text))
        if name in listed:
            raise UserError(f"The model {text} is named twice. Name each once.")
        listed[name] = file.models.get(name, {"load_path": text})
    if not (listed or file.models):
        raise UserError("No model is named. Put checkpoints, runs' folders, model folders or hub ids after the file.")
    return listed | file.models


def _models(file: SuiteFile, typed: Sequence[str]) -> list[Model]:
    listed = _listed(file, typed)
    sources = {name: _source_of(name, settings) for name, settings in listed.items()}
    trained = {name: source for name, source in sources.items() if source.partition(":")[0] != RANDOM}
    models = []
    for name, source in sources.items():
        settings = {key: value for key, value in listed[name].items() if key != "load_path"}
        if key := next((key for key in _SAME_FOR_ALL if key in settings), None):
            raise UserError(f"models.{name} sets {key}, so its scores would not compare. Set that under tasks.")
        if name not in trained:
            if not (like := source.partition(":")[2] or next(iter(trained), "")):
                raise UserError(f"'{RANDOM}' takes the architecture of another model. Name one, or write random:MODEL.")
            source = trained.get(like, like)
            inherited = {key: value for key, value in listed.get(like, {}).items() if key != "load_path"}
            settings = merge(inherited, settings)
            name = f"{RANDOM}:{_tidied(like)}" if name.partition(":")[0] == RANDOM else name
        models.append(Model(name, source, name not in trained, settings))
    return models


def _seeds(stated: Any) -> list[int]:
    if not isinstance(stated, list):
        count = parse(Count | None, stated, "seeds") or _SEED_COUNT
        if count > 20:  # That is far more likely to be one seed, such as 42.
            raise UserError(f"seeds is {count}, which would be {count} runs. List the seeds, as in seeds: [{count}].")
        return [*range(1, count + 1)]
    seeds: list[int] = parse(list[Seed], stated, "seeds")
    if not seeds or len({*seeds}) < len(seeds):
        raise UserError(f"seeds is {seeds}. Give one seed or more, each once.")
    return seeds


def _base_recipe(recipe: str | None, task: Any) -> Section:
    """Returns the values of the recipe that a task names, or else of the shipped one for its kind of task."""
    name = task.get("name") if isinstance(task, dict) else task
    shipped = f"finetuning/{str(name).lower().replace('_', '-')}"
    return read_values(recipe or (shipped if shipped in shipped_recipes() else _GENERAL_RECIPE))[0]


def _task_values(stated: Section, recipe: str | None, model: Model) -> Section:
    """Returns the values that a task's jobs share, on one model. The model replaces a start that `recipe` names."""
    set_keys = {key for key, value in flatten(stated).items() if value}
    if key := next((key for key in (*_PER_JOB, *(_OF_THE_START if model.source else ())) if key in set_keys), None):
        fix = "Leave it out." if key in _PER_JOB else "Name the models after the file."
        raise UserError(f"{key} differs from job to job, so it cannot be set here. {fix}")
    values = merge(merge(_base_recipe(recipe, stated.get("task")), {"random_init": False}), stated)
    if model.source:
        values = _starting_from(values, model.source, model.is_random or values["random_init"])
    kind = keys_of(values)
    if not issubclass(kind, FinetuningRecipe):
        raise UserError("Its recipe does not fine-tune. Name a fine-tuning recipe, or use `bert-recipes sweep`.")
    for key in stated.keys() - {*all_keys(kind)}:
        if match := nearest(key, [*all_keys(TaskKeys)]):
            raise UserError(f"Unknown key '{key}'. Did you mean '{match}'?")
    return values


def _starting_from(values: Section, source: str, is_random: bool = False) -> Section:
    return merge(values, {**_NO_OTHER_START, "load_path": source, "random_init": is_random})


def _names(file: SuiteFile, task: str, model: Model, seed: int) -> tuple[str, str, str]:
    """Returns a job's name, its folder within the suite's, and its `run_name`. Reruns find their jobs by these."""
    if model.source is None:
        return f"{task}, seed {seed}", f"{task}-seed{seed}", f"{file.name}-{task}-{seed}"
    place = f"{folder_name(model.name)}/{folder_name(task)}-seed{seed}"
    return f"{task}, {model.name}, seed {seed}", place, f"{folder_name(file.name)}-{place.replace('/', '-')}"


def _predecessor(task: str, after: str | None, earlier: Sequence[SuiteJob], chosen: Sequence[str]) -> SuiteJob | None:
    """Returns the first job of the task `after` among the model's `earlier` jobs."""
    found = next((job for job in earlier if job.task == after), None)
    if after and not found:
        if after in chosen:
            raise UserError(f"after is {after}, which does not come before {task}. List it first.")
        notice(f"{task} starts from the pre-trained model, since {after} is not among the tasks.")
    return found


def _task_jobs(
    file: SuiteFile, task: str, model: Model, earlier: Sequence[SuiteJob], chosen: Sequence[str]
) -> list[SuiteJob]:
    """Returns a job for each seed of one task on one model."""
    stated = merge(merge(file.shared, file.tasks[task]), model.settings)
    keys: TaskKeys = take_keys(TaskKeys, stated)
    if keys.data_local and stated.get("train_file"):
        notice(f"data_local has no effect on {task}, which has a train_file.")
    elif keys.data_local:
        stated = with_local_data(stated, keys.data_local)
    values, keeps_checkpoints = without_zero_checkpoints(_task_values(stated, keys.recipe, model))
    if after := _predecessor(task, keys.after, earlier, chosen):
        values = _starting_from(values, f"{after.folder}/latest-rank0.pt")
    # Another task may start from this one, also in a later command if it is left out of this one.
    keeps_checkpoints |= any(settings.get("after") == task for settings in file.tasks.values())
    # A GLUE recipe's keys, like any recipe's, give way to the checkpoint. A suite's keys are insisted on.
    overridden = frozenset({"load_path", *flatten(stated)} if model.source else ())
    jobs = []
    for seed in _seeds(keys.seeds):
        name, place, run_name = _names(file, task, model, seed)
        per_job = {"seed": seed, "run_name": run_name, "save_folder": f"{file.folder}/{place}"}
        job = SuiteJob(
            name=name,
            recipe=to_recipe(values | per_job, overridden, [*file.private_values, run_name]),  # That has a path in it.
            after=after,
            keeps_checkpoints=keeps_checkpoints,
            may_stop_early=not keys.metrics,
            model=model,
            task=task,
            metrics=keys.metrics,
        )
        jobs.append(job)
    return jobs


def suite_jobs(path: str, file: SuiteFile, models: Sequence[Model], only: Sequence[str]) -> list[SuiteJob]:
    """Returns the jobs of the tasks in `only`, or of all, in the file's order. Messages name the file as `path`."""
    chosen = [task for task in file.tasks if task in (only or file.tasks)]
    jobs: list[SuiteJob] = []
    for task, model in itertools.product(chosen, models):
        try:
            jobs += _task_jobs(file, task, model, [job for job in jobs if job.model is model], chosen)
        except UserError as error:
            raise UserError(f"{path}, task {task}: {error}") from None
    check_folders_differ(jobs)
    return jobs


@notices_once()
def load_suite(
    path: str, typed_models: Sequence[str], overrides: Sequence[str] = (), only: Sequence[str] = ()
) -> Suite[SuiteJob]:
    file = read_suite_file(path, overrides)
    if unknown := [task for task in only if task not in file.tasks]:
        raise UserError(f"{path} has no task '{unknown[0]}'. {suggest(unknown[0], file.tasks, 'tasks')}")
    jobs = suite_jobs(path, file, _models(file, typed_models), only)
    return Suite("suite", file.name, file.folder, file.parallel, jobs)
