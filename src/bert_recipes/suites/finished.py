"""Records a finished job's fingerprint, and decides from that record whether a later command may skip the job."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.config.automatic import EARLIER_VALUES
from bert_recipes.config.schema import FinetuningRecipe
from bert_recipes.config.settings import deciding_settings, differing_keys
from bert_recipes.errors import UserError
from bert_recipes.options import flatten, to_plain
from bert_recipes.runlog import METRICS, RESULTS
from bert_recipes.suites.jobs import Job
from bert_recipes.tasks.search.beir import beir_files, is_beir
from bert_recipes.training import fingerprint
from bert_recipes.training.fingerprint import ACTED_ON, CONTENT, SOURCE, Parts

FORMAT_VERSION = 2  # Version 1 has no `format_version`, and is the job's keys with `start`.
WAY_OUT = "Restore that, set another save_folder, or delete that job's folder to run it anew."
_DONE = "job.json"
_START = "start"  # In version 1: the identity of the first weights, or the record of the job that trained them.
_MODEL = "model that it starts from"
_PROBED_FILES = ("probes.text", "probes.pairs", "probes.probe", "probes.file")


def results_of(job: Job) -> dict[str, Any]:
    """Returns the job's results.json. It is empty for a task that writes none."""
    return json.loads(RunFolder(job.folder).read_text(RESULTS) or "{}")


def _stored(job: Job) -> dict[str, Any] | None:
    """Returns the record of a job that has finished, and still has its scores."""
    folder = RunFolder(job.folder)
    if not (text := folder.read_text(_DONE)):
        return None
    try:
        record = json.loads(text)
        version = record.get("format_version", 1)
        if version <= FORMAT_VERSION and ("fingerprint" if version > 1 else _START) not in record:
            raise ValueError
    except (ValueError, AttributeError, TypeError):
        raise UserError(f"{job.folder}/{_DONE} is no record of a job. Move it, or set another save_folder.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{job.folder}/{_DONE} has format_version {version}. Upgrade bert-recipes to read it.")
    return record if folder.read_text(RESULTS if isinstance(job.recipe, FinetuningRecipe) else METRICS) else None


def _probe_parts(job: Job) -> Parts:
    """Returns the parts for the probes. They change no weight, but a job's scores include theirs."""
    found = flatten(to_plain(job.recipe.probes) or {}, "probes.") or {"probes": False}
    for key in _PROBED_FILES:
        if found.get(key) and (content := fingerprint.hash_of_data(found[key], whole_folders=True)):
            del found[key]
            found[CONTENT + key] = content
    return found


def _changes(job: Job, earlier: Parts, now: Parts) -> list[str]:
    """Returns the names of the parts that differ."""
    changed = [name for name in differing_keys(job.recipe, earlier, now) if name != SOURCE]
    old, new = earlier.get(SOURCE), now[SOURCE]
    if job.after and isinstance(old, dict):
        return changed + [_MODEL] * any(name not in ACTED_ON for name in _changes(job.after, old, new))
    return changed + [_MODEL] * (old != new)


def _sha256(name: str) -> str | None:
    """Returns a file's hash as version 1 has it, or None if the file cannot be read."""
    digest = hashlib.sha256()
    try:
        for path in beir_files(name) if is_beir(name) else [Path(name).expanduser()]:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()


class JobRecords:
    """Compares the jobs with their records. `inputs` must first be filled for each of `to_read`."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._stored = {job: _stored(job) for job in jobs}
        self._sha256 = functools.cache(_sha256)
        self._opened = functools.cache(fingerprint.model_for_identity)
        self._spared: set[Job] = set()
        self.inputs: dict[Job, Parts] = {}

    def has_record(self, job: Job) -> bool:
        return self._stored[job] is not None

    def is_of_version_1(self, job: Job) -> bool:
        """Such a record has no hash of a corpus or a data set, which only the job's checkpoint can vouch for."""
        return _START in (self._stored[job] or {})

    @property
    def to_read(self) -> list[Job]:
        """The jobs whose fingerprints are needed: to compare, to record, or for a job that starts from them."""
        needed = {job for job in self._stored if not (self.is_of_version_1(job) and self.is_finished(job))}
        for job in reversed(self._stored):
            if job in needed and job.after:
                needed.add(job.after)
        return [job for job in self._stored if job in needed]

    def _fingerprint(self, job: Job) -> Parts:
        inputs = self.inputs[job]
        found = {**fingerprint.settings(to_plain(job.recipe), inputs), **inputs, **_probe_parts(job)}
        return json.loads(json.dumps({**found, SOURCE: self._fingerprint(job.after)} if job.after else found))

    def _changes_since_version_1(self, job: Job, record: Mapping[str, Any] | None = None) -> list[str]:
        stored = dict(record or self._stored[job] or {})
        start = stored.pop(_START)
        hashes = {name.removeprefix(CONTENT): stored.pop(name) for name in [*stored] if name.startswith(CONTENT)}
        as_it_was = replace(job.recipe, load_path=None, automatic=frozenset())  # No key was `auto` then.
        now = deciding_settings(to_plain(as_it_was))
        changed = differing_keys(job.recipe, deciding_settings(stored), now)
        left_to_recipe = {key for key in job.recipe.automatic if stored.get(key) in EARLIER_VALUES.get(key, ())}
        changed = [key for key in changed if key not in left_to_recipe]
        for key, old in hashes.items():
            if old and key not in changed:
                new = [self._sha256(str(name)) for name in ([now[key]] if isinstance(now[key], str) else now[key])]
                changed += [CONTENT + key] * (all(new) and old != new)
        if job.after:
            is_same = isinstance(start, dict) and {*self._changes_since_version_1(job.after, start)} <= {*ACTED_ON}
        elif path := job.recipe.load_path:
            is_same = (self._opened(path) or open_model(path)).matches(start)  # The second says why it cannot be read.
        else:
            is_same = start is None
        return changed + [_MODEL] * (not is_same)

    def is_finished(self, job: Job) -> bool:
        """Refuses a job that was finished with another fingerprint, since its scores would pass for the new one's."""
        if (record := self._stored[job]) is None:
            return False
        if self.is_of_version_1(job):
            changed = self._changes_since_version_1(job)
        else:
            changed = _changes(job, record["fingerprint"], self._fingerprint(job))
        if fixed := [name for name in changed if name not in ACTED_ON]:
            raise UserError(f"{job.folder} was finished with another {fingerprint.listed(fixed)}. {WAY_OUT}")
        return not changed

    def begin(self, job: Job) -> None:
        """Withdraws the record of a job that runs again, so that it cannot vouch for a run that fails."""
        folder = RunFolder(job.folder)
        if self.has_record(job) and folder.checkpoints():
            self._spared.add(job)  # An earlier command has kept this model, and this one only adds to it.
        elif self.has_record(job) and not folder.best():
            folder.clear_text(RESULTS)  # The job is trained again, for want of its model.
        folder.clear_text(_DONE)

    def finish(self, job: Job) -> None:
        folder = RunFolder(job.folder)
        folder.write_text(_DONE, json.dumps({"format_version": FORMAT_VERSION, "fingerprint": self._fingerprint(job)}))
        if not job.keeps_checkpoints and job not in self._spared:
            folder.remove_checkpoints()
