"""When checkpoints are written and which ones are kept. Only rank 0 does this, with no help from the others."""

import dataclasses
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from composer import Callback, Logger, State
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bert_recipes.checkpoints.folder import RunFolder, checkpoint_name, step_of
from bert_recipes.checkpoints.record import Record
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.options import Duration
from bert_recipes.runlog import METRICS
from bert_recipes.training.callbacks.health import Health
from bert_recipes.training.callbacks.step import Due
from bert_recipes.training.timeline import Timeline

_LONGEST_UPDATE_SECONDS = 10  # It is longer only when a rank has died in it.


def _on_host(content: Any) -> Any:
    """Copies a state to the host, with tied weights still tied.

    A copy launches no kernel. A kernel's first launch loads its code, which waits for any collective that is stuck.
    Also, tensors that were saved from XLA would need torch-xla to be read.
    """
    copies: dict[Any, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor.cpu()
        if (key := (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())) not in copies:
            copies[key] = tensor.cpu()
        return copies[key]

    return tree_map_only(Tensor, copy, content)


class Retention:
    """The checkpoints that this run wrote, oldest first. No other file is ever removed."""

    def __init__(
        self,
        folder: RunFolder,
        keep: int,
        decay_step: int | None = None,
        names: Sequence[str] = (),
        spared: Sequence[str] = (),
    ) -> None:
        self._folder = folder
        self._keep = keep
        self.decay_step = decay_step
        self.names = list(names)
        self.spared = list(spared)

    def last_before(self, step: int) -> str | None:
        return next((name for name in reversed(self.names) if step_of(name) < step), None)

    def prune(self, sound_step: int) -> None:
        """Deletes old checkpoints. Keeps the newest, the last before the decay, and the last before a normal loss."""
        if self._keep > 0:
            # A deletion reaches SageMaker's copy at once, so the newest that has arrived there stays.
            synced = [name for name in self.names if not self._folder.may_be_unsynced(name)]
            kept = {
                *self.names[-self._keep :],
                *self.spared,
                self.last_before(sound_step),
                self.last_before(self.decay_step + 1) if self.decay_step else None,
                *(synced[-1:] or self.names[:1]),
            }
            for name in [name for name in self.names if name not in kept]:
                self._folder.remove(name)
                self.names.remove(name)


@dataclasses.dataclass(eq=False)
class Saver(Callback):
    """Writes Composer's format, with our record beside it.

    Weights and moments change only between the end of the backward pass and the end of the step. At any other time
    they are those of the last completed step, and `rescue` can save them, even from another thread.
    """

    folder: RunFolder
    record: Record
    timeline: Timeline
    due: Due
    evaluation_due: Due
    keep_every: Duration | None
    retention: Retention
    health: Health
    replaces: list[str]  # The checkpoints that go once the first new one is safe.
    supersedes: list[str]  # Those that the run then no longer goes on from, since it has gone back behind them.
    overwrites: bool  # The folder may hold the notes of another run, which then go too.
    note_seconds: Callable[[float], None]
    stored_state: Callable[[State], dict[str, Any]]  # Returns what a checkpoint holds of Composer's state.
    component_states: Callable[[], dict[str, Any]]

    def __post_init__(self) -> None:
        self._taken = [] if self.overwrites else [*self.folder.superseded(), *self.supersedes]
        self.slowest_save = 0.0
        self.diverged = False
        self._updated: Any = None  # On a GPU: the event at which the last update is complete.
        self._side_stream: Any = None
        self._turn = threading.Condition()
        self._updating = False
        self._tried_step = self.timeline.start.step
        self._owed = False  # A checkpoint is due, and waits for a step with a finite loss.
        self._owes_milestone = False  # That checkpoint is never to be pruned.
        self._composer: tuple[State, Logger] | None = None

    def fit_start(self, state: State, logger: Logger) -> None:
        if state.device.name == "gpu":  # Not in the rescue, when a call to the driver may have to wait.
            self._side_stream = torch.cuda.Stream()

    def before_forward(self, state: State, logger: Logger) -> None:
        with self._turn:  # A rescue in another thread ends the training here, and has the cores to itself.
            pass

    def after_train_batch(self, state: State, logger: Logger) -> None:
        with self._turn:
            self._updating = True

    def batch_end(self, state: State, logger: Logger) -> None:
        """Saves before the evaluation, which may be long, so that nothing is lost if that is interrupted."""
        with self._turn:
            self._updating = False
            self._composer = (state, logger)
            self._updated = torch.cuda.current_stream().record_event() if state.device.name == "gpu" else None
            self._turn.notify_all()
            self.record.evaluation_due = self.evaluation_due(state)
            step = int(state.timestamp.batch)
            if self.keep_every and self.timeline.crosses(self.keep_every, step):
                self._owes_milestone = True
            self._owed = self._owed or self._owes_milestone or step == self.retention.decay_step or self.due(state)
            is_last = step == self.timeline.last_step
            began = time.monotonic()
            before = [*self.retention.names]
            self.retention.prune(self.health.sound_step)
            if self._owed and (is_last or not self.health.bad_steps):
                self._save(state, logger)
            if self.retention.names != before:
                self.note_seconds(time.monotonic() - began)
            if is_last:
                self._prune_for_the_last_time()

    def eval_end(self, state: State, logger: Logger) -> None:
        self.persist_log()

    def persist_log(self) -> None:
        with self._turn:
            self.folder.persist(METRICS)

    def save_early_end(self, state: State, logger: Logger) -> None:
        """Saves the step at which a callback has ended the run, so that a restart finds the run finished."""
        step = int(state.timestamp.batch)
        if step == 0:  # Nothing has been trained.
            return
        with self._turn:
            self.record.ended_early = True
            self.record.total_steps = step
            self.record.evaluation_due = False
            self._save(state, logger)
            self._prune_for_the_last_time()

    def _prune_for_the_last_time(self) -> None:
        in_doubt = self.health.bad_steps or self.health.high_steps
        self.retention.prune(self.health.sound_step if in_doubt else self._tried_step + 1)

    def _save(self, state: State, logger: Logger) -> None:
        began = time.monotonic()
        step = self._tried_step = int(state.timestamp.batch)
        self._owed = False
        content = _on_host(self.stored_state(state))
        if not all(weight.isfinite().all() for weight in content["model"].values()):
            raise UserError(
                f"The weights are not finite after step {step:,}, so they are not saved. {self.recovery_advice()}"
            )
        retention = self.retention
        earlier = [name for name in retention.names if step_of(name) != step]
        same_step = [name for name in retention.names if step_of(name) == step]  # An early end saves its step again.
        name = same_step[0] if same_step else checkpoint_name(int(state.timestamp.epoch), step, self._taken)
        if self._owes_milestone:
            retention.spared.append(name)
            self._owes_milestone = False
        record = dataclasses.replace(
            self.record,
            progress=self.timeline.at(step).to_plain(),
            health=dataclasses.asdict(self.health),
            checkpoints=[*earlier, name],
            components=_on_host(self.component_states()),
            spared=retention.spared,
        )
        # Only stock Composer reads `rng`. Here, randomness is a function of the step.
        rng = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
        self.folder.save(name, {"state": content, "rng": [rng]}, record)
        retention.names = [*earlier, name]
        if self.supersedes:
            self.folder.supersede(self.supersedes)
            self.supersedes.clear()
        elif self.overwrites:
            self.folder.forget_earlier_run()
            self.overwrites = False
        while self.replaces:
            if (old := self.replaces.pop()) != name:
                self.folder.remove(old)
        logger.upload_file(name, self.folder.local / name, overwrite=True)  # For wandb's log_artifacts.
        self.folder.free_scratch()
        self.slowest_save = max(self.slowest_save, time.monotonic() - began)
        say(f"saved {self.folder.location}/{name}")

    def spare_last_good(self) -> None:
        if (name := self.retention.last_before(self.health.sound_step)) and name not in self.retention.spared:
            self.retention.spared.append(name)

    def recovery_advice(self) -> str:
        fix = "a lower optimizer.lr, or algorithms.gradient_clipping.clipping_threshold=1"
        if name := self.retention.last_before(self.health.sound_step):
            return f"The last good checkpoint is {self.folder.location}/{name}. Go on with it as load_path and {fix}."
        return f"This run has no good checkpoint. Start it again in another save_folder with {fix}."

    def rescue(self, seconds: float, stepping: bool) -> str:
        """Saves the last completed step, if it is sound and still there. No step follows this."""
        if self.diverged:
            return ""
        self.folder.wait_out_outages(seconds)
        self._turn.acquire()
        self._turn.wait_for(lambda: not self._updating, _LONGEST_UPDATE_SECONDS if stepping else 0)
        if self._composer and not self._updating and int(self._composer[0].timestamp.batch) > self._tried_step:
            with self._beside_the_step():
                self._save(*self._composer)
        if not self.retention.names:
            return "No step has been saved."
        newest = self.retention.names[-1]
        if step_of(newest) == self._tried_step:
            self._prune_for_the_last_time()
        return f"Step {step_of(newest):,} is saved in {self.folder.location}/{newest}."

    def _beside_the_step(self) -> AbstractContextManager[Any]:
        """On a GPU, the step's own stream may be waiting for a rank that is gone."""
        if self._updated is None:
            return nullcontext()
        self._side_stream.wait_event(self._updated)
        return torch.cuda.stream(self._side_stream)
