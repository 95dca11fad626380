"""The user's own suite, as a fine-tuning job for each model, task and seed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import keys_of, read_values
from bert_recipes.config.merging import merge
from bert_recipes.config.parsing import all_keys, flatten, parse
from bert_recipes.config.schema import Count, FinetuningRecipe, Seed
from bert_recipes.errors import UserError, nearest, suggest
from bert_recipes.suites.jobs import Job, Recipes, Suite, check_folders_differ, folder_name, without_zero_checkpoints
from bert_recipes.suites.suite_file import Section, SuiteFile, read_suite_file

RANDOM = "random"
_SEED_COUNT = 3
_GENERAL_RECIPE = "finetuning/classification"  # A task that has no shipped recipe takes its settings from this.
_PER_JOB = ("load_path", "run_name", "save_folder", "model.pretrained_checkpoint", "model.use_pretrained")
# A model that had its own value for one of these would be judged on something else than the others.
_SAME_FOR_ALL = ("task", "recipe", "best_metric", "eval_file", "test_file", "eval_split", "eval_fraction", "dataset")


@dataclass(frozen=True)
class Model:
    name: str  # This is what the user typed, or the model's name in the file.
    source: str
    is_random: bool
    settings: Section


@dataclass(eq=False, kw_only=True)
class ComparedJob(Job):
    model: Model
    task: str


def _tidied(source: str) -> str:
    return source.rstrip("/") if "://" in source else os.path.normpath(source)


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
    if isinstance(stated, str) and "," in stated:
        stated = [part.strip() for part in stated.split(",")]
    if not isinstance(stated, list):
        count = parse(Count | None, stated, "seeds") or _SEED_COUNT
        if count > 20:  # That is far more likely to be one seed, such as 42.
            raise UserError(f"seeds is {count}, which would be {count} runs. List the seeds, as in seeds: [{count}].")
        return [*range(1, count + 1)]
    seeds: list[int] = parse(list[Seed], stated, "seeds")
    if not seeds or len({*seeds}) < len(seeds):
        raise UserError(f"seeds is {seeds}. Give one seed or more, each once.")
    return seeds


def _shipped_for(task: Any) -> str | None:
    name = f"finetuning/{str(task).lower().replace('_', '-')}"
    return name if name in shipped_recipes() else None


def _base_recipe(stated: Section) -> Section:
    """Takes `recipe` out of `stated`, and returns that recipe's values. The default is the task's shipped recipe."""
    recipe, task = parse(str | None, stated.pop("recipe", None), "recipe"), stated.get("task")
    if isinstance(task, str) and not recipe:  # It names a file.
        recipe = stated.pop("task")
    if recipe:
        return read_values(recipe if Path(recipe).is_file() else _shipped_for(recipe) or recipe)[0]
    return read_values(_shipped_for(task.get("name") if isinstance(task, dict) else task) or _GENERAL_RECIPE)[0]


def _task_values(stated: Section) -> Section:
    """Returns a job's values but for its model, seed and folder. A start that its recipe names is left out."""
    set_keys = {key for key, value in flatten(stated).items() if value}
    if key := next((key for key in _PER_JOB if key in set_keys), None):
        raise UserError(f"{key} differs from job to job, so it cannot be set here. Name the models after the file.")
    values = merge(_base_recipe(stated), {"random_init": False})
    values = merge(merge(values, stated), {"model": {"pretrained_checkpoint": None, "use_pretrained": False}})
    kind = keys_of(values)
    if not issubclass(kind, FinetuningRecipe):
        raise UserError("Its recipe does not fine-tune. Name a fine-tuning recipe, or use `bert-recipes sweep`.")
    for key in stated.keys() - {*all_keys(kind)}:
        if match := nearest(key, ("seeds", "recipe")):
            raise UserError(f"Unknown key '{key}'. Did you mean '{match}'?")
    return values


def _jobs(file: SuiteFile, task: str, model: Model, recipes: Recipes) -> list[ComparedJob]:
    stated = merge(merge(file.shared, file.tasks[task]), model.settings)
    seeds = _seeds(stated.pop("seeds", None))
    values, keeps_checkpoints = without_zero_checkpoints(_task_values(stated))
    values.update(load_path=model.source, random_init=model.is_random or values["random_init"])
    overridden = frozenset({"load_path", *flatten(stated)})
    jobs = []
    for seed in seeds:
        place = f"{folder_name(model.name)}/{folder_name(task)}-seed{seed}"
        run_name = f"{folder_name(file.name)}-{place.replace('/', '-')}"
        own = {"seed": seed, "run_name": run_name, "save_folder": f"{file.folder}/{place}"}
        recipe = recipes.checked(values | own, overridden)
        name = f"{task}, {model.name}, seed {seed}"
        jobs.append(ComparedJob(name=name, recipe=recipe, keeps_checkpoints=keeps_checkpoints, model=model, task=task))
    return jobs


def load_comparison(
    path: str, typed_models: Sequence[str], overrides: Sequence[str] = (), only: Sequence[str] = ()
) -> Suite[ComparedJob]:
    file = read_suite_file(path, overrides)
    if unknown := [task for task in only if task not in file.tasks]:
        raise UserError(f"{path} has no task '{unknown[0]}'. {suggest(unknown[0], file.tasks, 'tasks')}")
    models, recipes = _models(file, typed_models), Recipes()
    jobs = []
    for task in (task for task in file.tasks if task in (only or file.tasks)):
        try:
            jobs += [job for model in models for job in _jobs(file, task, model, recipes)]
        except UserError as error:
            raise UserError(f"{path}, task {task}: {error}") from None
    check_folders_differ(jobs)
    return Suite(file.name, file.folder, file.parallel, jobs)
