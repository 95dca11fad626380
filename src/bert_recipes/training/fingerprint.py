"""What decides a run's result, and whether a stored result may stand for this plan's.

A fingerprint has named parts, so that a refusal can say what has changed. A part is a recipe's key with its value,
or an input with the hash of its content. A key that only says where an input is has no part.
"""

import contextlib
import hashlib
import json
import re
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.identity import hash_of_files
from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe, Recipe
from bert_recipes.config.settings import deciding_settings, differing_keys, was_shipped_architecture
from bert_recipes.console import held_notices, notice
from bert_recipes.errors import UserError
from bert_recipes.options import Duration, as_list, flatten, key_fields, to_plain
from bert_recipes.paths import lacks_model
from bert_recipes.readers.options import TABLE_SETTINGS
from bert_recipes.stores import is_remote
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import NEW_RUN

Parts = dict[str, Any]

CONTENT = "content of "  # With a key after it, this names the part for the files or the model that the key names.
SOURCE = "starting weights"
_TRAINING_DATA, _EVALUATION_DATA = "training data", "evaluation data"
_PRECISION = "precision in use"
_PRETRAINED = "model.pretrained_model_name"
_TEACHER = "task.teacher"
_CONFIG = "model.model_config."

_DATA_LOCATION = re.compile(r"data_local|data_remote|dataset|corpora\.[^.]+|(corpora|\w+_loader)\..*\b(local|remote)")
_OTHER_LOCATIONS = ("tokenizer_name", "load_path", "load_mode")
# These say how files are read. What they do to the training and the evaluation data is in those parts.
_READING = ("encoding", "text_column", "text_pair_column", "label_column", "span_offsets", *TABLE_SETTINGS)
# A run with no step left can still act on a change to these: it goes on, or scores its test data.
ACTED_ON = ("stop_at", "test_file", f"{CONTENT}test_file", *_READING)
# A resume refuses a change to these, each for its reason.
_FIXED = {
    **dict.fromkeys(("unigram_bias", "cooccurrence_embeddings"), "It acts only before the first step"),
    **dict.fromkeys(("best_metric", "tag_kind"), "The best checkpoint so far was chosen by it"),
}
_STAGE_ENDS = ("causal_until", "sampled_softmax_until")

# A plan's models and files are read once. Its loader stands for it, as that outlasts `dataclasses.replace`.
_read_inputs: "weakref.WeakKeyDictionary[object, dict[str, Checkpoint | str | None]]" = weakref.WeakKeyDictionary()


def _files_of(path: Path, whole_folders: bool) -> list[Path]:
    if whole_folders and path.is_dir():
        if (path / "manifest.json").exists():  # A corpus's indexes have the hashes of its shards.
            return sorted(path.rglob("index.json"))
        return sorted(file for file in path.rglob("[!.]*") if file.is_file())
    beir = path if path.is_dir() else path.parent.parent if path.parent.name == "qrels" else None
    return [*sorted(beir.glob("*.jsonl*")), *(sorted(path.glob("qrels/*.tsv")) or [path])] if beir else [path]


def hash_of_data(names: str | list[str], whole_folders: bool = False) -> str | None:
    """Returns a hash of files and BEIR folders. It is None if one cannot be read, which its reader will report."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        paths = [Path(str(name)).expanduser() for name in as_list(names)]
        files = [file for path in paths for file in _files_of(path, whole_folders)]
        return hash_of_files(files) if all(file.is_file() for file in files) else None  # A pipe can be read only once.
    return None


def model_for_identity(location: str) -> Checkpoint | None:
    """Opens a model for its identity alone. One that cannot be opened is reported by whatever needs it."""
    with contextlib.suppress(UserError), held_notices():
        checkpoint = open_model(location)
        checkpoint.release_tensors()
        return checkpoint
    return None


def _names_a_model(key: str, value: object) -> bool:
    """Returns whether a key is one of the task's own, and names a model, as a teacher's does."""
    section = key.partition(".")[0]
    is_own = section == "task" or section not in {*key_fields(PretrainingRecipe), *key_fields(LabelledRecipe)}
    if not (is_own and isinstance(value, str) and value) or key in ("task", "task.name", "task._target_"):
        return False
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # Any text may stand here.
        is_other_file = not value.endswith(".pt") and Path(value).expanduser().is_file()
        return key == _TEACHER or not (is_remote(value) or is_other_file or lacks_model(value))
    return False


def _pretrained(plan: Plan) -> Checkpoint | str | None:
    """Returns the model of `pretrained_model_name`, or the hash of a folder's config where only that is read."""
    name = str(plan.recipe.model.pretrained_model_name)
    return model_for_identity(name) if plan.recipe.model.use_pretrained else hash_of_data(f"{name}/config.json")


def _inputs(plan: Plan) -> dict[str, Checkpoint | str | None]:
    """Returns by its key each model that the recipe names, and the hash of each file. What is absent is None."""
    if plan.train_loader not in _read_inputs:
        found: dict[str, Checkpoint | str | None] = {}
        for key, value in deciding_settings(to_plain(plan.recipe)).items():
            if _is_file_key(key) and value and isinstance(value, str | list):
                found[key] = hash_of_data(value)
            elif _names_a_model(key, value):
                found[key] = model_for_identity(value)
        began_there = (record := plan.start.own_record) and CONTENT + _PRETRAINED in record.fingerprint
        if plan.recipe.model.pretrained_model_name and (began_there or not plan.start.checkpoint):
            found[_PRETRAINED] = _pretrained(plan)
        _read_inputs[plan.train_loader] = found
    return _read_inputs[plan.train_loader]


def _is_file_key(key: str) -> bool:
    """A callback's file is left out, since it is more likely written than read."""
    return key.endswith("_file") and not key.startswith(("callbacks.", "algorithms."))


def contents(plan: Plan) -> Parts:
    """Returns the parts for the plan's inputs. One that is gone since the run began keeps the hash that it had."""
    evaluation = plan.eval_loader.dataset.fingerprint if plan.eval_loader else None
    found: Parts = {
        "tokenizer": plan.tokenizer.fingerprint,
        # Fine-tuning appends the evaluation data's.
        _TRAINING_DATA: plan.train_loader.dataset.fingerprint.removesuffix(evaluation or " ") or evaluation,
        _EVALUATION_DATA: evaluation,
        SOURCE: next((origin.identity for origin in plan.start.origins), None),
    }
    record, values = plan.start.own_record, flatten(to_plain(plan.recipe))
    for key, read in _inputs(plan).items():
        if read is None and record and flatten(record.recipe).get(key) == values[key]:
            read = record.fingerprint.get(CONTENT + key)
        if read:
            found[CONTENT + key] = read if isinstance(read, str) else read.identity
    return found


def settings(values: dict[str, Any], inputs: Mapping[str, Any]) -> Parts:
    """Returns the parts for a recipe's plain values. It leaves out the keys for which `inputs` has the content."""
    return {
        key: value
        for key, value in deciding_settings(values).items()
        if not (CONTENT + key in inputs or key in _OTHER_LOCATIONS or _DATA_LOCATION.fullmatch(key))
    }


def parts(plan: Plan) -> Parts:
    """Returns the plan's fingerprint. It stays the same through resumes, and when the data or a model is moved."""
    inputs = contents(plan)
    return {**settings(to_plain(plan.recipe), inputs), **inputs, _PRECISION: plan.hardware.precision}


def digest(plan: Plan) -> str:
    decided = {name: value for name, value in parts(plan).items() if name != "precision"}  # `auto` may be the same.
    return hashlib.sha256(json.dumps(decided, sort_keys=True, default=str).encode()).hexdigest()[:16]


def listed(names: list[str]) -> str:
    """Returns changed parts as a refusal names them. Data that a named key or file has changed is left out."""
    keys = [name for name in names if not (name.startswith(CONTENT) and name.removeprefix(CONTENT) in names)]
    return ", ".join([name for name in keys if name not in (_TRAINING_DATA, _EVALUATION_DATA)] or keys)


def _changed_models(plan: Plan, record: Record) -> list[str]:
    """Returns the keys that now name other models than the run has read. Earlier releases stored only a teacher."""
    stored = {CONTENT + _TEACHER: read_metadata(record.model_config).get("teacher"), **record.fingerprint}
    return [
        key
        for key, read in _inputs(plan).items()
        if read and (earlier := stored.get(CONTENT + key)) and not _is_file_key(key)
        if not (read.matches(earlier) if isinstance(read, Checkpoint) else read == earlier)
    ]


def _changed_settings(plan: Plan, record: Record) -> list[str]:
    recipe, inputs = plan.recipe, contents(plan)
    if not record.fingerprint:  # Then a moved file is told by the data, and a moved teacher by its identity.
        hashed = {"train_file", "eval_file", _TEACHER}
    else:
        hashed = {key for key in _inputs(plan) if CONTENT + key in inputs and CONTENT + key in record.fingerprint}
    new = settings(to_plain(recipe), {})
    changed = [key for key in differing_keys(recipe, settings(record.recipe, {}), new) if key not in hashed]

    def states_what_it_had(key: str) -> bool:
        if key == "precision":
            return record.precision == plan.hardware.precision
        if not record.fingerprint and new.get(key) is None and was_shipped_architecture(key):
            return True
        had = record.model_config.get(key.removeprefix(_CONFIG))
        return key.startswith(_CONFIG) and had is not None and new.get(key) == had

    return [key for key in changed if not states_what_it_had(key)]


def _changed_data(plan: Plan, record: Record) -> list[str]:
    old, new = flatten(record.recipe), flatten(to_plain(plan.recipe))
    moved = [key for key in {**old, **new} if _DATA_LOCATION.fullmatch(key) and old.get(key) != new.get(key)]
    if not record.fingerprint:  # An earlier release stored the training data's hash alone.
        samples = plan.train_loader.dataset
        if record.data_fingerprint != getattr(samples, "earlier_fingerprint", samples.fingerprint):
            return moved
        return moved if all(key.startswith("eval_loader") for key in moved) else []
    stored, now = record.fingerprint, contents(plan)
    files = [CONTENT + key for key in _inputs(plan) if _is_file_key(key) and CONTENT + key in stored]
    data = [name for name in (_TRAINING_DATA, _EVALUATION_DATA) if stored.get(name) != now[name]]
    return [*data, *(moved if data else []), *(name for name in files if stored[name] != now.get(name))]


def _has_lost_its_source(recipe: Recipe, record: Record) -> bool:
    """Returns whether the run began from a `load_path` that is now left out. A typed `load_path=null` means the run."""
    began_elsewhere = bool(record.recipe.get("load_path") and record.origins and record.origins[0].mode != "resume")
    return began_elsewhere and not recipe.load_path and "load_path" not in recipe.overridden


def changes(plan: Plan) -> list[str]:
    """Returns the parts in which a restarted run differs from its checkpoint's, but for those in `ACTED_ON`."""
    if (record := plan.start.own_record) is None:
        return []
    changed = [*_changed_settings(plan, record), *_changed_data(plan, record)]
    changed += ["load_path"] * _has_lost_its_source(plan.recipe, record)
    return [name for name in changed if name not in ACTED_ON]


def _check_resume(plan: Plan, path: str, record: Record) -> None:
    """Refuses the changes that the steps that are left cannot follow, and names those that come too late to matter."""
    recipe, timeline = plan.recipe, plan.timeline
    old, new = flatten(record.recipe), flatten(to_plain(recipe))

    def is_over(end: str | None) -> bool:
        return end is None or timeline.first_step_at(Duration.parse(end)) <= timeline.start.step

    for key in _changed_settings(plan, record):
        is_by_upgrade = not record.fingerprint and key in recipe.shipped_sources
        if key in _FIXED and (old.get(key) or None) != (new.get(key) or None) and not is_by_upgrade:
            had = json.dumps(old.get(key)).strip('"')
            raise UserError(f"The run that wrote {path} has {key}={had}. {_FIXED[key]}, so restore that. {NEW_RUN}")
        if key in _STAGE_ENDS and is_over(old.get(key)) and is_over(new.get(key)):
            notice(f"The change to {key} has no effect, since the run is past that stage.")
        if key.startswith(_CONFIG) and new.get(key) is None:
            notice(f"{key} is now unset, so the run keeps its {old[key]}.")


def check_reuse(plan: Plan) -> None:
    """Refuses to go on from a run, or to give its result, where a change to its fingerprint could not be followed."""
    checkpoint, timeline = plan.start.resumed, plan.timeline
    if checkpoint is None or (record := checkpoint.record) is None:
        return
    if models := _changed_models(plan, record):
        key, what = models[0], "teacher" if models[0] == _TEACHER else "model"
        raise UserError(
            f"{flatten(to_plain(plan.recipe))[key]} is not the {what} that {checkpoint.path} was trained with. "
            f"Name that one in {key}. {NEW_RUN}"
        )
    if timeline.has_steps:
        return _check_resume(plan, checkpoint.path, record) if plan.start.restarted else None
    if changed := changes(plan):
        limit = "max_duration" if timeline.total_steps <= timeline.start.step else "stop_at"
        may_go_on = not any(name in _FIXED or name == _TRAINING_DATA for name in changed)
        fix = f"Restore that, or raise {limit} to train on" if may_go_on else "Restore that"
        raise UserError(
            f"The run that wrote {checkpoint.path} has no step left, so the change to {listed(changed)} would "
            f"have no effect. {fix}. {NEW_RUN}"
        )
