"""The three ways to train: in the caller's process, as one rank, and by launching this machine's ranks.

A launched rank runs this module as a program.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from bert_recipes.api.outcomes import RankFailed, Run, Stopped, as_place, exit_on_errors
from bert_recipes.config.checks import check_batches_divide, check_recipe_paths
from bert_recipes.config.load import load_recipe
from bert_recipes.config.schema import Recipe
from bert_recipes.console import is_local_leader, notice
from bert_recipes.durable import set_mirror
from bert_recipes.errors import UserError
from bert_recipes.sagemaker.container import CheckpointSync
from bert_recipes.supervision.endings import FAILURE_FILE, STOP_SIGNALS
from bert_recipes.supervision.launcher import Node, supervise
from bert_recipes.supervision.watch import InProcessWatch, Watch


def _train(recipe: Recipe, watch: Watch | InProcessWatch, copies_to_export: int = 0) -> Run:
    """Imports the training stack, and runs the recipe. Every run starts here."""
    was_collecting = gc.isenabled()
    gc.disable()  # Collecting is a ninth of this import's time, and finds nothing.
    try:
        from bert_recipes.training.run import run_recipe
    finally:
        if was_collecting:
            gc.enable()
    watch.take_signals()
    outcome = run_recipe(recipe, watch, copies_to_export)

    metrics = {"step": outcome.last_step, **outcome.scores, "train_loss": outcome.train_loss}
    if outcome.folder is None:
        return Run(None, None, metrics)
    location, name = outcome.folder.location, outcome.checkpoint_name
    return Run(as_place(location), as_place(f"{location}/{name}") if name else None, metrics)


def train_in_process(name: str, overrides: Sequence[str | dict[str, Any]]) -> Run:
    """Trains on one device, in a process that goes on afterwards, such as a notebook's."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("train() runs one process, but WORLD_SIZE is above 1. For several, use `bert-recipes train`.")
    with InProcessWatch(grace_period=0) as watch:
        recipe = load_recipe(name, overrides)
        check_recipe_paths(recipe)
        watch.grace_period = float(recipe.grace_period.value)

        import torch

        watch.cleanup.callback(torch.set_flush_denormal, False)  # The run switches it on for the whole thread.
        if (gpus := count_gpus(recipe)) > 1:
            notice(f"train() uses one of the {gpus} GPUs. `bert-recipes train` uses all of them.")
        return _train(recipe, watch)


def _check_early(recipe: Recipe, local_ranks: int, world_size: int) -> None:
    """Refuses what needs no torch. Several nodes check their paths once they have met, so that none is left waiting."""
    check_batches_divide(recipe, world_size)
    if local_ranks == world_size:
        check_recipe_paths(recipe)


def train_as_rank(arguments: Sequence[str], copies_to_export: int = 0) -> Run:
    """Trains in a process that does nothing else, and exits on any failure. `arguments` is `RECIPE key=value...`."""
    with exit_on_errors():
        recipe = load_recipe(arguments[0], arguments[1:])
        _check_early(recipe, *(int(os.environ.get(name, "1")) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE")))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Loader workers are forked, and are the parallelism.
    with Watch(float(recipe.grace_period.value)) as watch:
        return _train(recipe, watch, copies_to_export)


def count_gpus(recipe: Recipe) -> int:
    """Returns how many of this machine's GPUs the recipe can use."""
    if recipe.device in ("cpu", "tpu"):
        return 0
    import torch

    return torch.cuda.device_count()


@contextlib.contextmanager
def restored_signal_handlers() -> Iterator[None]:
    """Gives the stop signals their earlier handlers back when the block ends."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _write_failure(location: str, text: str) -> None:
    from bert_recipes.checkpoints.folder import RunFolder

    RunFolder(location).write_text(FAILURE_FILE, text)


def launch(recipe: Recipe, arguments: Sequence[str], node: Node, host: Literal["local", "sagemaker"] = "local") -> Run:
    """Runs this machine's ranks to their end. Each loads `recipe` again, from `arguments`."""
    _check_early(recipe, node.ranks, node.world_size)
    with tempfile.NamedTemporaryFile() as result, restored_signal_handlers():
        command = [sys.executable, "-m", __name__, result.name, host, *arguments]
        if ending := supervise(command, node, float(recipe.grace_period.value), _write_failure)[0]:
            raise Stopped(ending.status) if ending.is_stop else RankFailed(ending)
        return pickle.load(result)


def _run_launched_rank(result: str, host: str, *arguments: str) -> None:
    if host == "sagemaker":
        set_mirror(CheckpointSync())
    # On SageMaker, the disk must also hold the export and the archive that is made of it.
    run = train_as_rank(arguments, copies_to_export=2 if host == "sagemaker" else 0)
    if is_local_leader():
        Path(result).write_bytes(pickle.dumps(run))


if __name__ == "__main__":
    _run_launched_rank(*sys.argv[1:])
