"""What happens around each step: its learning rate and randomness before it, and checkpoints after it."""

import dataclasses
from collections.abc import Callable

import torch
from composer import Callback, Logger, State
from composer.utils import dist, reproducibility

from bert_recipes.checkpoints.folder import METRICS, RunFolder
from bert_recipes.checkpoints.reader import Record
from bert_recipes.config.durations import Duration
from bert_recipes.console import say
from bert_recipes.data.masking import scramble
from bert_recipes.training.timeline import Timeline

Due = Callable[[State], bool]


def every(interval: Duration, timeline: Timeline) -> Due:
    """Whether the step that just ended completes an interval or is the last. An interval of 0 leaves only the last."""

    def due(state: State) -> bool:
        step = int(state.timestamp.batch)
        if step == timeline.last_step or not interval.value:
            return step == timeline.last_step
        if interval.unit != "sec":
            return timeline.crosses(interval, step)
        # Composer takes these from rank 0, so all ranks agree.
        before, after = (t.total_wct.total_seconds() for t in (state.previous_timestamp, state.timestamp))
        return after // interval.value > before // interval.value

    return due


class StepSetup(Callback):
    """Makes the learning rate and the dropout functions of the step, so that a resume has nothing to restore."""

    def __init__(self, timeline: Timeline, seed: int) -> None:
        self._timeline, self._seed = timeline, seed

    def batch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch) + 1
        for group in state.optimizers[0].param_groups:
            group["lr"] = self._timeline.learning_rate(step)
        seed = int(scramble(self._seed, step, dist.get_global_rank())[0])
        torch.default_generator.manual_seed(seed)
        if state.device.name == "gpu":
            torch.cuda.manual_seed(seed)


class Saver(Callback):
    """Writes Composer's format, with our record beside it. `replaces` go once the first new checkpoint is safe."""

    def __init__(
        self, folder: RunFolder, record: Record, timeline: Timeline, due: Due, keep: int, replaces: list[str]
    ) -> None:
        self._folder, self._record, self._timeline, self._due = folder, record, timeline, due
        self._keep, self._replaces = keep, replaces

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if not self._due(state):
            return
        content = {"state": state.state_dict(), "rng": reproducibility.get_rng_state()}
        if dist.get_global_rank() == 0:
            step = int(state.timestamp.batch)
            name = f"ep{int(state.timestamp.epoch)}-ba{step}-rank0.pt"
            self._folder.upload(METRICS)
            progress = self._timeline.at(step).to_plain()
            self._folder.save(name, content, dataclasses.replace(self._record, progress=progress))
            if "://" not in self._folder.location:
                self._folder.remove([old for old in self._replaces if old != name])
            self._replaces = []
            logger.upload_file(name, self._folder.local / name, overwrite=True)  # For wandb's log_artifacts.
            self._folder.prune(self._keep)
            say(f"saved {self._folder.location}/{name}")
        dist.barrier()
