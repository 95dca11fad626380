"""A GLUE recipe, ours or the original's, as a fine-tuning recipe for each task and seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.config.files import GLUE_TASKS, read_yaml
from bert_recipes.config.load import interpolate, read_values
from bert_recipes.config.merging import merge
from bert_recipes.config.parsing import all_keys, parse
from bert_recipes.config.schema import LabelledRecipe, Seed
from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.suites.glue_data import data_keys
from bert_recipes.suites.jobs import Job, Recipes, Suite

_ORIGINAL_NAMES = {"starting_checkpoint_load_path": "load_path", "save_finetune_checkpoint_folder": "save_folder"}
_PER_JOB = ("seed", "run_name", "task")


@dataclass
class _Own:
    """The keys that are no fine-tuning recipe's."""

    tasks: dict[str, Any]
    base_run_name: str = "glue"
    parallel: bool = True
    data_local: str | None = None
    default_seed: Seed | None = None
    save_finetune_checkpoint_prefix: str | None = None
    local_pretrain_checkpoint_folder: str | None = None


@dataclass
class _Task:
    seeds: list[Seed]
    metrics: list[str]
    after: str | None = None
    evaluations: list[str] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class GlueJob(Job):
    task: str
    metrics: list[str]


def _take(kind: Any, values: dict[str, Any], key: str = "") -> Any:
    return parse(kind, {name: values.pop(name) for name in [*all_keys(kind)] if name in values}, key)


def _read(name: str, overrides: Sequence[str]) -> tuple[_Own, dict[str, Any]]:
    values, overridden = read_values(
        f"finetuning/glue/{name}" if "/" not in name and "." not in name else name, overrides
    )
    if not isinstance(values.get("tasks"), dict):
        raise UserError(f"{name} lists no tasks, so it is no GLUE recipe. Try finetuning/glue/mosaic-bert-base.")
    dropped = {task for task, settings in values["tasks"].items() if settings is None and f"tasks.{task}" in overridden}
    values = interpolate(values, {*all_keys(LabelledRecipe), *all_keys(_Own), *_ORIGINAL_NAMES})
    for old, new in _ORIGINAL_NAMES.items():
        if (value := values.pop(old, None)) and (new not in overridden or old in overridden):
            values[new] = value
    own = _take(_Own, values)
    own.tasks = {task: settings or {} for task, settings in own.tasks.items() if task not in dropped}
    if own.local_pretrain_checkpoint_folder:
        notice("local_pretrain_checkpoint_folder has no effect: each job reads the checkpoint for itself.")
    base = own.save_finetune_checkpoint_prefix or "runs"
    values["save_folder"] = str(values.get("save_folder") or f"{base}/{own.base_run_name}").rstrip("/")
    if key := next((key for key in _PER_JOB if key in values), None):
        raise UserError(f"{key} differs from job to job, so it cannot be set. For seeds, set tasks.NAME.seeds=[...].")
    return own, values


def load_suite(name: str, overrides: Sequence[str], only: Sequence[str] = ()) -> Suite[GlueJob]:
    own, shared = _read(name, overrides)
    published = read_yaml(GLUE_TASKS)
    if unknown := [task for task in (*own.tasks, *only) if task not in published]:
        raise UserError(f"GLUE has no task '{unknown[0]}'. {suggest(unknown[0], published, 'tasks')}")
    if not (chosen := [task for task in published if task in (only or own.tasks)]):
        raise UserError("No task is left to run. Name one under tasks.")
    defaults = {**read_values("finetuning/classification")[0], "save_interval": "2000ba"}
    jobs: list[GlueJob] = []
    recipes = Recipes()
    for task in chosen:
        stated = parse(dict[str, Any], own.tasks.get(task, {}), f"tasks.{task}")
        stated = merge(stated.pop("trainer_kwargs", None) or {}, stated)
        if own.default_seed is not None and task in own.tasks:  # As in the original, for a task that lists none.
            stated.setdefault("seeds", [own.default_seed])
        values = merge(merge(merge(defaults, published[task]), shared), stated)
        row = _take(_Task, values, f"tasks.{task}")
        if not row.seeds or len({*row.seeds}) < len(row.seeds):
            raise UserError(f"tasks.{task}.seeds is {row.seeds}. Give one seed or more, each once.")
        values = data_keys(task, row.evaluations, own.data_local, values)
        after = next((job for job in jobs if job.task == row.after), None)
        if after:
            values.update(load_path=f"{after.recipe.save_folder}/latest-rank0.pt", random_init=False)
            values["model"] = {**values["model"], "pretrained_checkpoint": None}
        elif row.after:
            notice(f"{task} starts from the pre-trained model, since {row.after} is not among the tasks.")
        is_a_start = any(other.get("after") == task for other in published.values())
        keep = values["save_num_checkpoints_to_keep"] or int(is_a_start)
        for seed in row.seeds:
            named = {"seed": seed, "run_name": f"{own.base_run_name}-{task}-{seed}"}
            saving = {
                "save_folder": f"{shared['save_folder']}/{task}-seed{seed}",
                "save_num_checkpoints_to_keep": keep or 1,
            }
            job = GlueJob(
                name=f"{task}, seed {seed}",
                recipe=recipes.checked({**values, **named, **saving}),
                after=after,
                keeps_checkpoints=keep != 0,
                fate=task,  # A task's other seeds would fail as its first did.
                may_stop_early=False,
                task=task,
                metrics=row.metrics,
            )
            jobs.append(job)
    return Suite("GLUE", shared["save_folder"], own.parallel, jobs)
