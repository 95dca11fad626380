"""Where each step's time goes on this rank, and the garbage collection that would otherwise make ranks late."""

import gc
import time
from typing import Any

import torch
from composer import Callback, Logger, State
from torch.optim import Optimizer

from bert_recipes.data.loader import BatchLoader
from bert_recipes.training.callbacks.stragglers import Split, Stragglers
from bert_recipes.training.hardware.flops import Flops
from bert_recipes.training.objective import Objective

_STEPS_BETWEEN_FULL_COLLECTIONS = 100


class StepTimer(Callback):
    """Splits each step's time into its parts. The checkpoint and the evaluation before a step count with it.

    On a GPU the marks are CUDA events. They are read once Composer has fetched the loss, so they add no waiting.
    """

    def __init__(
        self, loader: BatchLoader, objective: Objective, optimizer: Optimizer, flops: Flops, peak: float
    ) -> None:
        self._loader = loader
        self._flops = flops
        self._peak = peak
        self._config = objective.encoder.config
        self._on_gpu = objective.encoder.device.type == "cuda"
        self._stragglers = Stragglers()
        self._marks: dict[str, Any] = {}
        self._began = self._evaluation_began = 0.0
        self._checkpoint = self._evaluation = self._probes = 0.0
        self.values: dict[str, Any] = {}
        # This gradient is the last that a backward pass makes. What follows it is the wait for the other ranks'.
        table = objective.model.get_input_embeddings().weight
        first = table if table.requires_grad else next(iter(objective.trained_parameters().values()))
        first.register_post_accumulate_grad_hook(lambda _: self._mark("computed"))
        optimizer.register_step_post_hook(lambda *_: self._mark("updated"))

    def _mark(self, name: str) -> None:
        if self._on_gpu:
            self._marks[name] = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        else:
            self._marks[name] = time.perf_counter()

    def _between(self, first: str, second: str) -> float:
        start, end = self._marks[first], self._marks[second]
        return start.elapsed_time(end) / 1000 if self._on_gpu else end - start

    def note_checkpoint(self, seconds: float) -> None:
        self._checkpoint += seconds

    def note_probes(self, seconds: float) -> None:
        """Composer counts these seconds with the next step, which must not pass for a slow one."""
        self._probes += seconds

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._began = self._began or time.perf_counter()  # It comes twice where an epoch ends.

    def before_forward(self, state: State, logger: Logger) -> None:
        if "started" not in self._marks:
            self._mark("started")

    def after_backward(self, state: State, logger: Logger) -> None:
        if "computed" not in self._marks:  # This batch's loss did not reach the hooked parameter.
            self._mark("computed")
        self._mark("reduced")
        self._mark("updated")  # For a step that loss scaling skips.

    def eval_start(self, state: State, logger: Logger) -> None:
        self._evaluation_began = time.perf_counter()

    def eval_end(self, state: State, logger: Logger) -> None:
        self._evaluation += time.perf_counter() - self._evaluation_began

    def batch_end(self, state: State, logger: Logger) -> None:
        batch = state.batch
        seconds = time.perf_counter() - self._began
        data = self._loader.waited
        compute = self._between("started", "computed")
        optimizer = self._between("reduced", "updated")
        split = Split(data, compute, optimizer, self._checkpoint, len(batch.input_ids))
        tokens = int(state.timestamp.token) - int(state.previous_timestamp.token)
        slots = (int(state.timestamp.sample) - int(state.previous_timestamp.sample)) * self._loader.dataset.max_seq_len
        composer_seconds = max(state.timestamp.batch_wct.total_seconds() - self._probes, 0)
        unscored = batch.unscored_tokens(self._config.vocab_size)
        self.values = {
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": self._flops.of(batch.lengths, batch.target_count, unscored) / seconds / self._peak,
            "padding_share": 1 - tokens / slots,
            "data_seconds": data,
            "compute_seconds": compute,
            "wait_seconds": max(seconds - data - compute - optimizer, 0),
            "optimizer_seconds": optimizer,
            "checkpoint_seconds": self._checkpoint,
            "evaluation_seconds": self._evaluation,
            **self._stragglers.judge(int(state.timestamp.batch), composer_seconds, split),
        }
        self._began = self._checkpoint = self._evaluation = self._probes = self._loader.waited = 0.0
        self._marks.clear()


class GarbageCollector(Callback):
    """Left to itself, each rank would collect at another step, and all would wait each time.

    Composer's own callback for this would go through all of the imported modules' objects at each full collection.
    """

    _was_enabled = False

    def fit_start(self, state: State, logger: Logger) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()
        gc.freeze()

    def batch_start(self, state: State, logger: Logger) -> None:
        gc.collect(1 if int(state.timestamp.batch) % _STEPS_BETWEEN_FULL_COLLECTIONS else 2)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        gc.collect(0)

    def close(self, state: State, logger: Logger) -> None:
        if self._was_enabled:
            gc.unfreeze()
            gc.enable()
