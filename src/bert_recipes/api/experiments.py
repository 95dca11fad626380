"""The commands that make many runs and one table: `suite`, `sweep` and `glue`.

Each job runs in a process of its own. A script that calls them needs Python's `if __name__ == "__main__":`.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bert_recipes.api.options import as_overrides, override_text, path_texts
from bert_recipes.api.outcomes import Stopped
from bert_recipes.api.signatures import PathLike, command
from bert_recipes.console import say
from bert_recipes.errors import UserError

if TYPE_CHECKING:
    from bert_recipes.suites.jobs import Job, Suite


@command
def suite(file: PathLike, /, *models: PathLike, tasks: Sequence[str] = (), **keys: Any) -> dict[str, Any]:
    """Fine-tunes several models on your own tasks, and compares them in one table.

    The same command skips finished jobs.

    Args:
        file: A YAML file that lists the tasks, or `glue` for the shipped GLUE suite.
        models: Each is a checkpoint, a run's folder, a model folder, a hub id, or `random` for the first one's
            architecture with random weights. Or it is an override, such as seeds=5 or tasks.NAME.optimizer.lr=1e-4.
        tasks: Only these of the file's tasks.
        keys: Overrides of the file's keys.

    Returns:
        The content of results.json.
    """
    from bert_recipes.suites.suite import load_suite

    words = path_texts(models)
    overrides = [word for word in words if re.match(r"[^/=]*=", word)]
    sources = [word for word in words if word not in overrides]
    return _run(load_suite(os.fspath(file), sources, [*overrides, *as_overrides(keys)], tasks))


@command
def sweep(recipe: PathLike, /, *values: str, by: str | None = None, **keys: Any) -> dict[str, Any]:
    """Runs a recipe with each combination of some values, and ranks them.

    The same command skips finished jobs.

    Args:
        recipe: A pre-training or fine-tuning recipe: a YAML file, or a shipped one's name.
        values: The values to try. A key with one value, such as optimizer.betas=[0.9,0.98], is a plain override.
        by: Rank by this score, such as accuracy or probe/word_order.
        keys: Recipe keys. A list has the values to try, so a value that is a list goes inside another.

    Returns:
        The content of results.json.
    """
    from bert_recipes.suites.sweep import load_sweep

    tried = {key: value if isinstance(value, list) else [value] for key, value in keys.items()}
    words = [f"{key}={','.join(override_text(key, value) for value in choices)}" for key, choices in tried.items()]
    return _run(load_sweep(os.fspath(recipe), [*values, *words]), by)


@command
def glue(recipe: PathLike, /, *overrides: str, tasks: Sequence[str] = (), **keys: Any) -> dict[str, Any]:
    """Fine-tunes on the GLUE tasks, and prints the table.

    The same command skips finished jobs.

    Args:
        recipe: A GLUE recipe, such as yamls/finetuning/glue/mosaic-bert-base.yaml.
        overrides: Its keys, such as load_path=CHECKPOINT.
        tasks: Only these tasks, such as sst2,rte.
        keys: Its keys, as for `train`.

    Returns:
        The content of results.json.
    """
    from bert_recipes.suites.glue import load_glue

    return _run(load_glue(os.fspath(recipe), [*overrides, *as_overrides(keys)], " ".join(tasks).split()))


def _check_paths(suite: "Suite[Job]") -> None:
    """Checks the jobs that have not begun, but for those that start from another job's checkpoint."""
    from bert_recipes.config.checks import check_recipe_paths
    from bert_recipes.stores import is_remote

    for job in suite.jobs:
        may_have_begun = is_remote(job.folder) or Path(job.folder).exists()
        try:
            if job.after is None and not may_have_begun:
                check_recipe_paths(job.recipe)
        except UserError as error:
            raise UserError(f"{job.name}: {error}") from None


def _run(suite: "Suite[Job]", by: str | None = None) -> dict[str, Any]:
    """Runs the jobs, and writes and returns their results. A stop signal raises `Stopped`."""
    _check_paths(suite)

    from bert_recipes.api.ranks import train_as_rank
    from bert_recipes.suites.results import write_results
    from bert_recipes.suites.runner import Runner
    from bert_recipes.supervision.endings import GO_ON

    runner = Runner(suite, train_as_rank)
    runner.run()
    if runner.signal:
        say(f"Stopped. {GO_ON}")
        raise Stopped(128 + runner.signal)
    return write_results(suite, runner.finished, runner.failed, by)
