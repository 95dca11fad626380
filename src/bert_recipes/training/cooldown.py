"""The folder of a cooldown: a short branch that ends a copy of a run. The run itself is only read.

The branch is an ordinary run, with `cooldown` in its recipe. `rescheduling.py` has its steps and its rate.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.folder import LATEST, RunFolder, name_versions, open_checkpoint, step_of
from bert_recipes.checkpoints.reader import Checkpoint, Damaged, read_checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.config.files import read_yaml
from bert_recipes.config.load import to_recipe, to_yaml
from bert_recipes.config.overrides import DATASET_KEYS
from bert_recipes.console import held_notices, notice
from bert_recipes.errors import UserError
from bert_recipes.options import flatten
from bert_recipes.runlog import METRICS, RECIPE, lines_up_to
from bert_recipes.supervision.endings import FAILURE_FILE

START = "start.pt"  # The branch's own copy of the checkpoint, since a live run prunes its files.
_DEFAULT_FOLDER = re.compile(r"cooldown-\d+(-v\d+)?")
_LISTINGS = 5  # A live run may prune all that one listing has named, before any of it is opened.


@contextlib.contextmanager
def cooldown_folder(source: str, out: str | None) -> Iterator[RunFolder]:
    """Yields the branch's folder to train in. `source` is a run's folder, or one of its checkpoints.

    A new branch that is refused before it has saved a step is taken away again.
    """
    folder, is_new = _prepare(source, out)
    try:
        yield folder
    except UserError:
        if is_new and not folder.checkpoints():
            for name in (RECIPE, METRICS, START, ".lock"):
                folder.remove(name)
            with contextlib.suppress(OSError):
                folder.local.rmdir()
        raise
    folder.remove(START)


def branch_keys(folder: RunFolder, recipe: Path, typed: Sequence[str]) -> dict[str, Any]:
    """Returns the overrides that train a branch, beside the keys that the user has typed.

    The folder may have been moved. Its recipe also states what the loaders have inherited, which would now overrule.
    """
    has_start = START in folder.storage.names()
    keys: dict[str, Any] = {"save_folder": folder.location, "stop_at": None}
    keys |= {"load_path": f"{folder.location}/{START}"} if has_start else {"load_path": None, "load_mode": "auto"}
    stored = flatten(read_yaml(recipe))
    for top in DATASET_KEYS.keys() & typed:
        inner = (key for key in stored if "_loader.dataset." in key and key.endswith(f".{DATASET_KEYS[top]}"))
        keys |= {key: None for key in inner if stored[key] == stored[top] and key not in typed}
    return keys


def _prepare(source: str, out: str | None) -> tuple[RunFolder, bool]:
    """Returns the branch's folder, which has its recipe, and whether it is new."""
    parent, _, name = source.rpartition("/")
    run = RunFolder((parent or ".") if source.endswith(".pt") else source)
    named = name if source.endswith(".pt") and name != LATEST else None
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = _copy_checkpoint(run, named, RunFolder(scratch))
        if not named and (unfinished := _unfinished_branch(run, checkpoint, out)):
            notice(f"The cooldown in {unfinished.location} goes on. For a new one beside it, pass another --out.")
            return unfinished, False
        record = _check_source(checkpoint)
        folder = RunFolder(out) if out else _default_folder(run, checkpoint)
        if _is_branch_of(folder, checkpoint):
            return folder, False
        if _is_taken(folder):
            raise UserError(f"{folder.location} already holds other files. Pass another --out, or leave it out.")
        log = lines_up_to(run.read_text(METRICS), checkpoint.step)
        with folder.claimed():
            folder.copy_in(f"{scratch}/{START}", START)
            folder.write_text(METRICS, "".join(json.dumps(line) + "\n" for line in log))
            folder.write_text(RECIPE, _recipe(record, checkpoint.step, folder))
    return folder, True


def _copy_checkpoint(run: RunFolder, named: str | None, scratch: RunFolder) -> Checkpoint:
    """Copies the named checkpoint, or else the newest whole one, and returns it."""
    for _ in range(_LISTINGS):
        for name in [named] if named else [*reversed(run.checkpoints()), LATEST]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                scratch.copy_in(f"{run.location}/{name}", START)
                try:
                    return read_checkpoint(Path(scratch.location, START), f"{run.location}/{name}")
                except Damaged as error:
                    if named or step_of(name) < 0:
                        raise
                    notice(f"{run.location}/{name} is corrupt ({error.reason}), so it is passed over.")
    raise UserError(
        f"{run.location}{f'/{named}' if named else ''} does not exist or holds no checkpoint yet. "
        "Give the folder of a pre-training run that has saved a step."
    )


def _check_source(checkpoint: Checkpoint) -> Record:
    if (record := checkpoint.record) is None:
        raise UserError(f"{checkpoint.path} was not written by this package, so it has no recipe to go on with.")
    if record.is_finetuning:
        raise UserError(f"{checkpoint.path} is from fine-tuning, whose best checkpoint can be used at any time.")
    if record.is_finished:
        raise UserError(f"{checkpoint.path} is from the end of its run, so it needs no cooldown. Use it as it is.")
    return record


def _is_taken(folder: RunFolder) -> bool:
    return any(not name.startswith(".") and name != FAILURE_FILE for name in folder.storage.names())


def _start_of(folder: RunFolder) -> Checkpoint | None:
    return open_checkpoint(f"{folder.location}/{START}") if START in folder.storage.names() else None


def _is_branch_of(folder: RunFolder, source: Checkpoint) -> bool:
    newest = folder.newest()
    if record := newest.record if newest else None:
        return bool(record.recipe.get("cooldown")) and source.matches(record.origins[0].identity)
    if (start := _start_of(folder)) and start.identity == source.identity and not folder.read_text(RECIPE):
        for name in (START, METRICS):  # Its preparation was killed.
            folder.remove(name)
        return False
    return start is not None and start.identity == source.identity


def _default_folder(run: RunFolder, source: Checkpoint) -> RunFolder:
    """A run that has gone back, or was overwritten, comes to the same step with another model."""
    folders = (run.child(f"cooldown-{source.step}{version}") for version in name_versions())
    return next(folder for folder in folders if _is_branch_of(folder, source) or not _is_taken(folder))


def _unfinished_branch(run: RunFolder, newest: Checkpoint, out: str | None) -> RunFolder | None:
    """Returns an interrupted cooldown of this run. The same command resumes it, though the run may have moved on."""
    children = sorted({name.partition("/")[0] for name in run.storage.names()})
    for folder in (
        [RunFolder(out)] if out else [run.child(name) for name in filter(_DEFAULT_FOLDER.fullmatch, children)]
    ):
        start = _start_of(folder) if folder.read_text(RECIPE) else None
        if start and start.record and newest.record and start.record.run_id == newest.record.run_id:
            reached = folder.newest()
            has_begun = reached and reached.record and not reached.record.is_finished
            if has_begun or (out and not reached):
                return folder
    return None


def _recipe(record: Record, step: int, folder: RunFolder) -> str:
    """Returns the run's own recipe, for the branch. With a name of its own, it logs apart from the run."""
    own = {
        "run_name": f"{record.recipe['run_name']}-cooldown-{step}",
        "save_folder": folder.location,
        "load_path": f"{folder.location}/{START}",
        "load_mode": "resume",
        "cooldown": "auto",
        "autoresume": True,
        "save_overwrite": False,
        "save_keep_every": None,
        "stop_at": None,
    }
    with held_notices():  # The branch prints them when it loads the file.
        recipe = to_recipe({**record.recipe, **own})
    return to_yaml(replace(recipe, private_keys=frozenset(record.private_keys)))
