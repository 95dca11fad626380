"""A recipe and a grid of values, as a job for each point of the grid."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from bert_recipes.config.load import read_values, to_recipe, with_origins
from bert_recipes.config.settings import with_earlier_defaults
from bert_recipes.errors import UserError
from bert_recipes.options import to_plain
from bert_recipes.runlog import RECIPE
from bert_recipes.stores.location import Location
from bert_recipes.suites.jobs import (
    Job,
    Suite,
    check_folders_differ,
    folder_name,
    notices_once,
    without_zero_checkpoints,
)

_PER_JOB = ("save_folder", "run_name")
# This matches a quoted text, or else one character. A quote inside a word, as in `it's`, opens nothing.
_TOKEN = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(eq=False, kw_only=True)
class SweptJob(Job):
    values: dict[str, Any]  # The swept keys, with this job's values as YAML reads them.
    typed: dict[str, str]  # The same values, as the user typed them.

    @property
    def setting(self) -> str:
        """The job's name without its seed."""
        return " ".join(f"{key}={value}" for key, value in self.typed.items() if key != "seed") or "all seeds"


def split_values(text: str) -> list[str]:
    """Splits at each comma that is outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _grid(arguments: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the values of each swept key, and the plain overrides."""
    grid, fixed = {}, []
    keys = [argument.partition("=")[0] for argument in arguments]
    for key, argument in zip(keys, arguments, strict=True):
        values = split_values(argument.partition("=")[2])
        if keys.count(key) > 1:
            raise UserError(f"{key} is given twice. Give all its values at once, as in {key}=A,B.")
        if len(values) == 1:
            fixed.append(argument)
        elif not all(values):
            raise UserError(
                f"'{argument}' has an empty value. Write the values with no spaces between them, and null for none. "
                f"""A text with a comma needs quotes that reach the command, as in "{key}='a,b'"."""
            )
        elif key in _PER_JOB:
            raise UserError(f"{key} cannot be swept, as each job gets one of its own. Give one value.")
        else:
            grid[key] = values
    if not grid:
        raise UserError("No key has several values. Give some, as in optimizer.lr=1e-3,3e-3.")
    return grid, fixed


def _value_at(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values


def _job(recipe_name: str, fixed: Sequence[str], typed: dict[str, str]) -> SweptJob:
    swept = [f"{key}={value}" for key, value in typed.items()]
    values, overridden = read_values(recipe_name, [*fixed, *swept])
    if "tasks" in values:
        raise UserError(f"{recipe_name} lists tasks, but a sweep takes one run's recipe. Use `suite` or `glue` for it.")
    point = {key: _value_at(values, key) for key in typed}
    values, keeps_checkpoints = without_zero_checkpoints(values)
    recipe = with_origins(to_recipe(values, overridden), recipe_name)
    return SweptJob(name=" ".join(swept), recipe=recipe, keeps_checkpoints=keeps_checkpoints, values=point, typed=typed)


def _check_recipes_differ(jobs: Sequence[SweptJob]) -> None:
    seen: dict[str, SweptJob] = {}
    for job in jobs:
        if (other := seen.setdefault(json.dumps(to_plain(job.recipe), default=str), job)) is not job:
            raise UserError(f"'{other.name}' and '{job.name}' are the same run. Leave one of them out.")


@notices_once()
def load_sweep(recipe_name: str, arguments: Sequence[str]) -> Suite[SweptJob]:
    grid, fixed = _grid(arguments)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    jobs = [_job(recipe_name, fixed, typed) for typed in points]
    _check_recipes_differ(jobs)
    first = jobs[0].recipe
    if not first.save_folder:
        raise UserError("A sweep keeps each job's scores in a folder. Pass save_folder=FOLDER.")
    # The recipe's own folder is left to `train`.
    folder = first.save_folder.rstrip("/") + ("" if "save_folder" in first.overridden else "-sweep")
    title = f"Sweep of {first.run_name}"
    for job in jobs:
        # The name depends neither on the order of the keys nor on how a number is spelt, so a wider sweep finds it.
        name = folder_name("+".join(f"{key}={value}" for key, value in sorted(job.values.items())))
        job.recipe = replace(job.recipe, save_folder=f"{folder}/{name}", run_name=f"{job.recipe.run_name}-{name}")
        job.recipe = replace(job.recipe, private_keys=job.recipe.private_keys | {*_PER_JOB})  # They spell the values.
        job.recipe = with_earlier_defaults(
            job.recipe, yaml.safe_load(Location.of(job.folder).read_text(RECIPE) or "{}")
        )
    check_folders_differ(jobs)
    return Suite("sweep", title, folder, True, jobs)
