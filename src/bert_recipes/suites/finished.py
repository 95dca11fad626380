"""Records what a job was finished with, and decides from that record whether a later command may skip it."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.config.schema import FinetuningRecipe, Recipe
from bert_recipes.config.settings import deciding_settings, is_harmless
from bert_recipes.errors import UserError
from bert_recipes.options import to_plain
from bert_recipes.runlog import METRICS, RESULTS
from bert_recipes.suites.jobs import Job
from bert_recipes.tasks.embedding.data import beir_files, is_beir

_DONE = "job.json"
_START = "start"  # It holds the identity of the first weights, or the settings of the job that trained them.
_CONTENT = "content of "  # This, and then the key of a file, holds the file's digest.
# A finished run can act on a change to these, so its job runs again.
_RUN_AGAIN = ("stop_at", "test_file", f"{_CONTENT}test_file")


def results_of(job: Job) -> dict[str, Any]:
    """Returns the job's results.json. It is empty for a task that writes none."""
    return json.loads(RunFolder(job.folder).read_text(RESULTS) or "{}")


def _recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that decide a job's scores. `_START` stands for its `load_path`."""
    return deciding_settings({name: value for name, value in to_plain(recipe).items() if name != "load_path"})


def _digest(name: str) -> str | None:
    """Returns None for a file that cannot be read here, which the job itself reports if it needs the file."""
    digest = hashlib.sha256()
    try:
        for path in beir_files(name) if is_beir(name) else [Path(name).expanduser()]:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()


def _changes(job: Job, earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Returns the keys that differ. A key that an earlier release lacked counts as having had its default."""
    recipe = job.recipe
    defaults = _recipe_settings(type(recipe)(recipe.max_duration, recipe.global_train_batch_size))
    changed = []
    for key in {**now, **earlier}:
        if is_harmless(key):  # An earlier release recorded some of these.
            continue
        old, new = earlier.get(key, defaults.get(key)), now.get(key)
        if key.startswith(_CONTENT):
            file_key = key.removeprefix(_CONTENT)
            is_changed = bool(old and new) and old != new and earlier[file_key] == now[file_key]
        elif key == _START and job.after and isinstance(old, dict):
            is_changed = bool({*_changes(job.after, old, now[key])} - {*_RUN_AGAIN})
        else:
            is_changed = old != new
        if is_changed:
            changed.append(key)
    return changed


class JobRecords:
    """Knows the present settings of the jobs. It opens their starting weights once, before any job has run."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._digest = functools.cache(_digest)
        starts = dict.fromkeys(job.recipe.load_path for job in jobs if not job.after)
        self._identities = {path: open_model(path).identity if path else None for path in starts}
        self._settings = {job: self._settings_of(job) for job in jobs}

    def _settings_of(self, job: Job) -> dict[str, Any]:
        settings = _recipe_settings(job.recipe)
        for key, value in [*settings.items()]:
            if key.endswith("_file") and value and isinstance(value, str | list):
                digests = [self._digest(str(name)) for name in ([value] if isinstance(value, str) else value)]
                settings[_CONTENT + key] = digests if all(digests) else None
        start = self._settings_of(job.after) if job.after else self._identities[job.recipe.load_path]
        return {**settings, _START: start}

    def is_finished(self, job: Job) -> bool:
        """Refuses a job that was finished with other settings, since its scores would pass for those of the new."""
        folder = RunFolder(job.folder)
        scores = RESULTS if isinstance(job.recipe, FinetuningRecipe) else METRICS
        if not (text := folder.read_text(_DONE)) or not folder.read_text(scores):
            return False
        changed = _changes(job, json.loads(text), self._settings[job])
        if fixed := [key for key in changed if key not in _RUN_AGAIN]:
            what = ", ".join("the model that it starts from" if key == _START else key for key in fixed)
            raise UserError(f"{job.folder} was finished with another {what}. Set another save_folder, or delete it.")
        return not changed

    def begin(self, job: Job) -> None:
        """Withdraws the record of a job that runs again, so that it cannot vouch for a run that fails."""
        RunFolder(job.folder).clear_text(_DONE)

    def finish(self, job: Job) -> None:
        folder = RunFolder(job.folder)
        folder.write_text(_DONE, json.dumps(self._settings[job]))
        if not job.keeps_checkpoints:
            folder.remove_checkpoints()
