"""Checks jobs up to their first step, and reads their inputs. It runs in a process of its own, which may take a GPU."""

import json
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bert_recipes.config.load import load_recipe
from bert_recipes.config.schema import Recipe
from bert_recipes.errors import UserError
from bert_recipes.suites.finished import WAY_OUT

Check = Callable[[Recipe], Any]


def read_inputs(recipe: Recipe, builds_model: bool) -> dict[str, Any]:
    """Returns the hashes of what a job would read if it began now. They are the same for any seed."""
    from bert_recipes.training import fingerprint
    from bert_recipes.training.building import build_objective
    from bert_recipes.training.resolve import resolve
    from bert_recipes.training.start import choose_start

    plan = resolve(replace(recipe, seed=0), choose_start(replace(recipe, save_folder=None)))
    if plan.eval_loader is None:
        raise UserError("There is no evaluation data, so there would be no score to compare. Name some.")
    if builds_model:
        build_objective(replace(plan, is_rehearsal=True))
    return fingerprint.contents(plan)


def check_folder(recipe: Recipe) -> None:
    """Refuses to go on with a job that began in another way, since its score would be that of a mixture."""
    from bert_recipes.training import fingerprint
    from bert_recipes.training.resolve import resolve

    plan = resolve(recipe)
    if plan.start.folder and plan.start.folder.location != recipe.save_folder:
        raise UserError(f"{recipe.save_folder} holds another run. {WAY_OUT}")
    if changed := fingerprint.changes(plan):
        raise UserError(f"{recipe.save_folder} was begun with another {fingerprint.listed(changed)}. {WAY_OUT}")
    reached = plan.timeline.start
    if plan.start.restarted and recipe.stop_at and not plan.timeline.has_steps:
        stop = plan.timeline.absolute(recipe.stop_at)
        if reached.value(stop.unit) * (reached.step - 1) >= stop.value * reached.step:  # The step before reached it.
            raise UserError(
                f"{recipe.save_folder} is at step {reached.step:,}, past stop_at={recipe.stop_at}. {WAY_OUT}"
            )


def rehearse(checks: Sequence[tuple[str, list[str], Check]], verdict: Path) -> None:
    """Writes to `verdict` what the checks return, or the first mistake. Each has a job's name and its command."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    outcome: dict[str, Any] = {"returned": []}
    for name, (recipe, *overrides), check in checks:
        try:
            outcome["returned"].append(check(load_recipe(recipe, overrides)))
        except UserError as error:
            outcome = {"mistake": f"{name}: {error}"}
            break
    verdict.write_text(json.dumps(outcome))
