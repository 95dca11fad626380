"""Takes jobs up to their first step, so that a mistake in the last job's data or model shows before the first runs."""

import json
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bert_recipes.config.load import load_recipe
from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import Recipe
from bert_recipes.errors import UserError
from bert_recipes.suites.jobs import Job


def distinct(jobs: Sequence[Job]) -> list[Job]:
    """Returns one of each group of jobs that differ only in what cannot keep a run from starting."""
    groups: dict[str, Job] = {}
    for job in jobs:
        plain: dict[str, Any] = {**to_plain(job.recipe), "seed": None, "run_name": None, "save_folder": None}
        plain["optimizer"]["lr"] = None
        groups.setdefault(json.dumps(plain, default=str), job)
    return [*groups.values()]


def _rehearse(recipe: Recipe) -> None:
    from bert_recipes.tasks.catalog import build_task
    from bert_recipes.training.building import build_objective
    from bert_recipes.training.setup import make_setup
    from bert_recipes.training.summary import check_steps_left

    setup = make_setup(build_task(recipe))
    if setup.start.folder and setup.start.folder.location != recipe.save_folder:
        raise UserError(f"{recipe.save_folder} holds another run. Set another save_folder, or delete it.")
    if setup.eval_loader is None:
        raise UserError("There is no evaluation data, so there would be no score to compare. Name some.")
    check_steps_left(setup)
    build_objective(replace(setup, is_rehearsal=True))


def rehearse(commands: dict[str, list[str]], verdict: Path) -> None:
    """Runs in a process of its own, which gives the GPU back as it ends. The first mistake is written to `verdict`.

    `commands` has each job's recipe file and overrides, under the job's name.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for name, (recipe, *overrides) in commands.items():
        try:
            _rehearse(load_recipe(recipe, overrides))
        except UserError as error:
            verdict.write_text(f"{name}: {error}", "utf-8", "backslashreplace")
            return
