"""Where a run starts and where it writes: afresh, from its own checkpoint, or from `load_path`.

`choose_start` has the rules, and tests/training/test_start_rules.py has them as a table.
"""

import contextlib
import dataclasses
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from bert_recipes.checkpoints.folder import BEST, RunFolder, open_checkpoint, step_of
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.record import Origin, Record
from bert_recipes.checkpoints.sources import open_model, refuse_causal_stage
from bert_recipes.config.checks import check_has_source
from bert_recipes.config.schema import FinetuningRecipe, PretrainingRecipe, Recipe
from bert_recipes.config.settings import changed_settings
from bert_recipes.data.order import Cursor
from bert_recipes.errors import UserError
from bert_recipes.options import TARGET, class_name
from bert_recipes.paths import NoSuchModel, is_hub_id, no_such_load_path
from bert_recipes.runlog import METRICS, RECIPE, RESULTS
from bert_recipes.stores import is_remote
from bert_recipes.training.longer import before_decay
from bert_recipes.training.timeline import Progress

Mode = Literal["fresh", "weights", "new_phase", "resume"]
NEW_RUN = "To start a new run, set another save_folder."


@dataclass(frozen=True)
class Start:
    """`weights` keeps only the checkpoint's weights, `new_phase` its optimizer's state too, and `resume` all."""

    folder: RunFolder | None
    mode: Mode = "fresh"
    checkpoint: Checkpoint | None = None
    restarted: bool = False  # The checkpoint is in `folder`, whose run goes on.
    phase: int = 1
    origins: tuple[Origin, ...] = ()
    superseded: Checkpoint | None = None  # The newest in `folder`, if a longer run goes on from an earlier one.
    abandoned_best: Record | None = None  # That of a run which was killed before its first checkpoint.

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint whose run goes on, in its own folder or from `load_path`."""
        return self.checkpoint if self.mode == "resume" else None

    @property
    def own_record(self) -> Record | None:
        """What this same run stored before it was interrupted."""
        return self.checkpoint.record if self.restarted and self.checkpoint else None


def choose_start(recipe: Recipe) -> Start:
    """Decides where a run of any task starts. It reads folders and checkpoints, and neither writes nor prints."""
    folder = RunFolder(recipe.save_folder) if recipe.save_folder else None
    if isinstance(recipe, PretrainingRecipe):
        start = _pretraining_start(recipe, folder)
    elif isinstance(recipe, FinetuningRecipe):
        start = _finetuning_start(recipe, folder)
    else:
        raise UserError("The task's `keys` must be PretrainingRecipe or FinetuningRecipe, or add to one of them.")
    if start.folder and not start.restarted:
        _check_nothing_is_lost(recipe, start.folder, may_hold_best=start.abandoned_best is not None)
    return start


def _check_nothing_is_lost(recipe: Recipe, folder: RunFolder, may_hold_best: bool) -> None:
    """Refuses to begin in a folder with another run's outcome, or with someone's own file under one of our names."""
    names = {*folder.storage.names()}
    if "config.json" in names:
        raise UserError(f"{folder.location} has a config.json, so it would be read as a model folder. {NEW_RUN}")
    if recipe.overwrites and not folder.storage.is_remote:
        return
    held = [BEST] if BEST in names and not may_hold_best else []
    # An earlier attempt has written the log, empty at first, and then the recipe.
    unpaired = [] if names >= {METRICS, RECIPE} else [METRICS, RECIPE]
    held += [name for name in (RESULTS, *unpaired) if name in names and folder.read_text(name)]
    if held:
        replace = "" if folder.storage.is_remote else " To replace that, pass autoresume=false save_overwrite=true."
        raise UserError(
            f"{folder.location} already holds {' and '.join(held)}, and no run to resume.{replace} {NEW_RUN}"
        )


def _pretraining_start(recipe: PretrainingRecipe, folder: RunFolder | None) -> Start:
    if recipe.load_path:
        return _from_load_path(recipe, recipe.load_path, folder)
    if folder is None or not folder.traces():
        return Start(folder)
    if not recipe.autoresume:
        _check_overwrite(recipe, folder)
        return Start(folder)
    newest = folder.newest()
    assert newest
    _refuse_finetuned(newest)
    if _trained_length(newest) not in (None, recipe.training_length):
        raise UserError(
            f"{folder.location} holds a run at max_seq_len {_trained_length(newest)}, not {recipe.training_length}. "
            f"To continue it at the new length, add load_path={newest.path}. {NEW_RUN}"
        )
    return _restart_pretraining(recipe, folder, newest)


def _restart_pretraining(recipe: PretrainingRecipe, folder: RunFolder, newest: Checkpoint, *origins: Origin) -> Start:
    start = _restart(folder, newest, *origins)
    is_named = step_of((recipe.load_path or "").rpartition("/")[2]) == newest.step
    earlier = None if is_named else before_decay(recipe, folder, newest)
    if earlier is None:
        return start
    newest.release_tensors()
    return dataclasses.replace(start, checkpoint=earlier, superseded=newest)


def _refuse_finetuned(checkpoint: Checkpoint | None) -> None:
    if checkpoint and checkpoint.record and checkpoint.record.is_finetuning:
        raise UserError(
            f"{checkpoint.path} is from fine-tuning, and has no masked-LM head to pre-train with. "
            f"Start from the checkpoint that it came from. {NEW_RUN}"
        )


def _absolute(location: str) -> str:
    return location if is_remote(location) else str(Path(location).absolute())


def _from_load_path(recipe: PretrainingRecipe, load_path: str, folder: RunFolder | None) -> Start:
    source, path = open_checkpoint(load_path), _absolute(load_path)
    if source is None and is_hub_id(load_path):
        with contextlib.suppress(NoSuchModel):  # It may be a folder that is gone, and that the run no longer needs.
            source, path = open_model(load_path), load_path
    _refuse_finetuned(source)
    mode = _mode(recipe, source) if source else "fresh"
    origin = Origin(path, source.identity, mode) if source else None
    # A folder that holds another run is left alone: go down until one is empty, or holds this very run.
    passed: list[Checkpoint] = []
    while folder and (newest := folder.newest()):
        is_source = source is not None and source.identity == newest.identity
        begins_anew = is_source and recipe.load_mode in ("new_phase", "weights")
        if _trained_length(newest) == recipe.training_length and not begins_anew:
            if _began_from(newest, path, source, origin):
                if recipe.autoresume:
                    return _restart_pretraining(recipe, folder, newest)
                _check_overwrite(recipe, folder)
                if not is_source:
                    break
            if is_source and origin and origin.mode == "resume":
                return _restart_pretraining(recipe, folder, newest, origin)
        passed.append(newest)
        newest.release_tensors()
        folder = folder.child(f"phase{_phase(newest) + 1}-{recipe.training_length}")
    if source is None or origin is None:
        raise no_such_load_path(load_path)
    if passed and folder and not folder.traces() and not any(_is_same_run(source, other) for other in passed):
        raise UserError(
            f"{recipe.save_folder} holds another run, which did not begin from {load_path}. {NEW_RUN} "
            "A run_name of its own gives it one."
        )
    same_phase = mode == "resume" and _trained_length(source) in (None, recipe.training_length)
    return Start(folder, mode, source, phase=_phase(source) + (not same_phase), origins=(origin,))


def _is_same_run(one: Checkpoint, other: Checkpoint) -> bool:
    if one.record and other.record and one.record.run_id == other.record.run_id:
        return True
    folder = other.path.rpartition("/")[0]
    return one.identity == other.identity or _absolute(one.path).startswith(f"{_absolute(folder)}/")


def _began_from(newest: Checkpoint, path: str, source: Checkpoint | None, origin: Origin | None) -> bool:
    """Returns whether the run that wrote `newest` came from this `load_path`. `origin` is None if that is gone."""
    earlier = newest.record.origins if newest.record else []
    for began in earlier:
        if source and origin and source.matches(began.identity):
            if origin.mode != began.mode:
                raise UserError(
                    f"The run that wrote {newest.path} began with load_mode={began.mode}, not {origin.mode}. "
                    f"Pass load_mode={began.mode} to continue it. {NEW_RUN}"
                )
            return True
    same_path = any(began.path == path for began in earlier)
    if same_path and source and source.identity != newest.identity:
        raise UserError(
            f"The run that wrote {newest.path} began from {path}, which is now another checkpoint. To continue that "
            f"run, pass load_path=null load_mode=auto save_folder={newest.path.rpartition('/')[0]}. {NEW_RUN}"
        )
    return same_path


def _finetuning_start(recipe: FinetuningRecipe, folder: RunFolder | None) -> Start:
    abandoned = None
    if folder and folder.traces():
        newest = folder.newest()
        assert newest
        if recipe.autoresume or not (newest.record and newest.record.is_finetuning):
            _check_same_finetuning(recipe, newest)
            return _restart(folder, newest)
        _check_overwrite(recipe, folder)
    elif folder and recipe.autoresume and not folder.read_text(RESULTS) and (best := folder.best()):
        _check_same_finetuning(recipe, best)  # `resolve` compares the data.
        abandoned = best.record
    check_has_source(recipe)
    if not recipe.load_path:
        return Start(folder, abandoned_best=abandoned)
    source = open_model(recipe.load_path)
    if not recipe.random_init:
        refuse_causal_stage(source)
    source.state.pop("optimizers", None)
    path = recipe.load_path if is_hub_id(recipe.load_path) else _absolute(recipe.load_path)
    return Start(
        folder, "weights", source, origins=(Origin(path, source.identity, "weights"),), abandoned_best=abandoned
    )


def _check_same_finetuning(recipe: FinetuningRecipe, newest: Checkpoint) -> None:
    record = newest.record
    if not (record and record.is_finetuning):
        raise UserError(f"save_folder holds a pre-training run, with {newest.path}. {NEW_RUN}")
    earlier = {**record.recipe, "task": record.class_name("task")}
    now = {**vars(recipe), "task": class_name(recipe.task)}
    if changed := [key for key in ("task", "max_seq_len", "seed", "random_init") if earlier[key] != now[key]]:
        key = changed[0]
        raise UserError(f"The run that wrote {newest.path} has {key}={earlier[key]}. Restore that. {NEW_RUN}")
    began = record.origins[0] if record.origins else None
    if began and recipe.load_path:
        named_alike = began.path in (recipe.load_path, _absolute(recipe.load_path))
        try:
            is_same = open_model(began.path if named_alike else recipe.load_path).matches(began.identity)
        except NoSuchModel:  # It need not outlast the first checkpoint.
            is_same = named_alike
    else:
        is_same = not began and not recipe.load_path
    if not is_same:
        source = f"the weights that {began.path} then had" if began else "random weights"
        raise UserError(f"The run that wrote {newest.path} began from {source}, not from this load_path. {NEW_RUN}")


def _restart(folder: RunFolder, newest: Checkpoint, *origins: Origin) -> Start:
    earlier = newest.record.origins if newest.record else []
    return Start(folder, "resume", newest, restarted=True, phase=_phase(newest), origins=(*earlier, *origins))


def _check_overwrite(recipe: Recipe, folder: RunFolder) -> None:
    if is_remote(folder.location):
        raise UserError(f"{folder.location} already holds checkpoints. Pass autoresume=true to continue. {NEW_RUN}")
    if not recipe.save_overwrite:
        raise UserError(
            f"{folder.location} already holds checkpoints. Pass autoresume=true to continue from them, "
            f"or save_overwrite=true to replace them. {NEW_RUN}"
        )


def _phase(checkpoint: Checkpoint) -> int:
    return checkpoint.record.phase if checkpoint.record else 1


def _trained_length(checkpoint: Checkpoint) -> int | None:
    if checkpoint.record:
        return checkpoint.record.length
    # The original pads every sample to the full length, and Composer counts the padding.
    tokens, samples = (int(checkpoint.timestamp.get(unit, 0)) for unit in ("token", "sample"))
    return tokens // samples if tokens and samples and tokens % samples == 0 else None


def _mode(recipe: PretrainingRecipe, source: Checkpoint) -> Mode:
    if not source.state.get("optimizers"):
        if recipe.load_mode in ("resume", "new_phase"):
            raise UserError(
                f"load_mode={recipe.load_mode} needs optimizer state, and {source.path} has only weights. "
                "Pass load_mode=weights."
            )
        return "weights"
    if recipe.load_mode != "auto":
        return recipe.load_mode
    if source.record:
        finished = source.record.is_finished
    elif recipe.max_duration.unit == "sec":
        finished = True
    else:  # Stock Composer does not store its max_duration, so this recipe's has to stand in.
        finished = _stored_progress(source).value(recipe.max_duration.unit) >= recipe.max_duration.value
    return "new_phase" if finished else "resume"


def _stored_progress(checkpoint: Checkpoint) -> Progress:
    if checkpoint.record:
        return Progress.from_plain(checkpoint.record.progress)
    step, samples, slots, epoch = (int(checkpoint.timestamp.get(u, 0)) for u in ("batch", "sample", "token", "epoch"))
    this_epoch = int(checkpoint.timestamp.get("sample_in_epoch", 0))
    part = Fraction(this_epoch * epoch, samples - this_epoch) if epoch and samples > this_epoch else 0
    return Progress(step, samples, slots, epoch + Fraction(part), Cursor(epoch))


def check_same_components(recipe: Recipe, start: Start) -> None:
    """Refuses to go on from a checkpoint's state with another optimizer, or to resume it with another task."""
    if start.checkpoint is None or start.mode == "weights":
        return
    record, path = start.checkpoint.record, start.checkpoint.path
    weights_alone = f"take the weights alone: load_path={path} load_mode=weights"
    trained = record.class_name("optimizer") if record else "decoupled_adamw"
    if trained != (wanted := class_name(recipe.optimizer)):
        raise UserError(
            f"{path} holds the state of {trained}, which {wanted} cannot use. "
            f"Pass optimizer.{TARGET if '.' in trained else 'name'}={trained}, or {weights_alone}."
        )
    if record and start.mode == "resume" and record.class_name("task") != class_name(recipe.task):
        raise UserError(
            f"{path} was trained on the task {record.class_name('task')}, not on {class_name(recipe.task)}. "
            f"Restore the task, or {weights_alone}."
        )


def stays_ended(recipe: Recipe, start: Start) -> bool:
    """Returns whether a callback has ended this run, and nothing that could have decided so has changed since."""
    if not (start.checkpoint and start.own_record and start.own_record.ended_early):
        return False
    deciding = ("callbacks", "algorithms", "max_duration")
    return not any(key.startswith(deciding) for key in changed_keys(recipe, start.checkpoint))


def keeps_data_position(recipe: Recipe, start: Start) -> bool:
    record = start.resumed.record if start.resumed else None
    return record is not None and record.length == recipe.training_length


def starting_progress(recipe: Recipe, start: Start, data_fingerprint: str) -> Progress:
    checkpoint = start.checkpoint
    if start.abandoned_best and start.abandoned_best.data_fingerprint != data_fingerprint:
        raise UserError(f"{recipe.save_folder} holds the {BEST} of a run on other data or labels. {NEW_RUN}")
    if start.mode != "resume" or checkpoint is None:
        return Progress()
    progress = _stored_progress(checkpoint)
    if not keeps_data_position(recipe, start):
        return dataclasses.replace(progress, cursor=Cursor()) if checkpoint.record else progress
    return progress


def changed_keys(recipe: Recipe, checkpoint: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new value of each key that differs from the checkpoint's recipe."""
    return changed_settings(recipe, checkpoint.record.recipe) if checkpoint.record else {}
