"""The folder of a cooldown: a short branch that ends a copy of a run. The run itself is only read.

The branch is an ordinary run, with `cooldown` in its recipe. `rescheduling.py` has its steps and its rate.
"""

import contextlib
import itertools
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from bert_recipes.checkpoints.folder import LATEST, RunFolder, open_checkpoint, step_of
from bert_recipes.checkpoints.reader import Checkpoint, Damaged, read_checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.config.load import to_recipe, to_yaml
from bert_recipes.console import held_notices, notice
from bert_recipes.errors import UserError
from bert_recipes.runlog import METRICS, RECIPE, lines_up_to

START = "start.pt"  # The branch's own copy of the checkpoint, since a live run prunes its files.
_DEFAULT_FOLDER = re.compile(r"cooldown-\d+(-v\d+)?")
_LISTINGS = 5  # A live run may prune all that one listing has named, before any of it is opened.


def prepare_cooldown(source: str, out: str | None) -> RunFolder:
    """Returns the branch's folder, which has its recipe. `source` is a run's folder, or one of its checkpoints."""
    parent, _, name = source.rpartition("/")
    run = RunFolder((parent or ".") if source.endswith(".pt") else source)
    named = name if source.endswith(".pt") and name != LATEST else None
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = _copy_checkpoint(run, named, RunFolder(scratch))
        if not named and (unfinished := _unfinished_branch(run, checkpoint, out)):
            notice(f"The cooldown in {unfinished.location} goes on. For a new one beside it, pass another --out.")
            return unfinished
        record = _check_source(checkpoint)
        folder = RunFolder(out) if out else _default_folder(run, checkpoint)
        if _is_branch_of(folder, checkpoint):
            return folder
        if _is_taken(folder):
            raise UserError(f"{folder.location} already holds other files. Pass another --out, or leave it out.")
        log = lines_up_to(run.read_text(METRICS), checkpoint.step)
        with folder.claimed():
            folder.copy_in(f"{scratch}/{START}", START)
            folder.write_text(METRICS, "".join(json.dumps(line) + "\n" for line in log))
            folder.write_text(RECIPE, _recipe(record, checkpoint.step, folder))
    return folder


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
    return any(not name.startswith(".") for name in folder.storage.names())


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
    versions = itertools.chain([""], (f"-v{number}" for number in itertools.count(2)))
    folders = (run.child(f"cooldown-{source.step}{version}") for version in versions)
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
            if not (reached and reached.record and reached.record.is_finished):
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
