"""Where each step's time goes, and which rank made a step slow. The others see its delay only as a wait."""

import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from composer import Callback, Logger, State
from torch.optim import Optimizer

from bert_recipes import distributed
from bert_recipes.console import notice
from bert_recipes.data.loader import BatchLoader
from bert_recipes.training.hardware.flops import Flops
from bert_recipes.training.objective import Objective

_SPIKE = 1.5  # Times the median step.
_LEAST_SECONDS = 0.1
_NOTABLE_SECONDS = 0.5  # A shorter delay is only logged.
_LEAST_SHARE = 0.25  # Of the step.
_FIRST_STEPS = 5  # These have no median to stand out from.
_STEPS_BETWEEN_CHECKS = 50  # A rank that is always slow makes no spike.
_PARTS = ("data", "compute", "optimizer", "checkpoint")


class Split(NamedTuple):
    """One rank's own seconds in a step, and its tokens."""

    data: float
    compute: float
    optimizer: float
    checkpoint: float
    tokens: float


def _cause(late: Split, usual: Split) -> tuple[str, float, str]:
    """Returns the part of the step with the largest delay, that delay, and an explanation."""
    part = max(_PARTS, key=lambda part: getattr(late, part) - getattr(usual, part))
    delay = getattr(late, part) - getattr(usual, part)
    tokens = f"{late.tokens:,.0f} tokens against {usual.tokens:,.0f}"
    if part == "compute" and late.tokens > 1.2 * usual.tokens:
        return "longer_batch", delay, f"its batch was longer ({tokens}). Shards converted with --pack are more even"
    words = {
        "data": "it waited for its data loader. Check its disk or network, and train_loader.num_workers",
        "compute": f"it computed more slowly ({tokens}). Check for throttling or another process on its device",
        "optimizer": "its optimizer step was slow. Check for throttling or another process on its device",
        "checkpoint": "it wrote or removed a checkpoint",
    }
    return part, delay, words[part]


def _median(splits: Iterable[Split]) -> Split:
    return Split(*map(statistics.median, zip(*splits, strict=True)))


class Stragglers:
    """Ranks compare their times only at a spike, and now and then. All see a spike alike, since Composer hands every
    rank the step time of rank 0.
    """

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=31)
        self._splits: deque[Split] = deque(maxlen=31)
        self._steps = self._found = 0

    def judge(self, step: int, seconds: float, split: Split) -> dict[str, Any]:
        """Returns what to add to the step's line in the log."""
        self._steps += 1
        if self._steps == 1:  # It pays for starting up.
            return {}
        usual = statistics.median(self._seconds or [seconds])
        is_spike = seconds > max(_SPIKE * usual, usual + _LEAST_SECONDS)
        verdict = {}
        if is_spike or self._steps <= _FIRST_STEPS or step % _STEPS_BETWEEN_CHECKS == 0:
            verdict = self._compare(step, seconds, usual if is_spike else None, distributed.all_gather(split))
        self._seconds.append(seconds)
        self._splits.append(split)
        return verdict

    def _compare(self, step: int, seconds: float, usual: float | None, splits: list[Split]) -> dict[str, Any]:
        busy = [sum(split[: len(_PARTS)]) for split in splits]
        rank = busy.index(max(busy))
        least = max(_LEAST_SECONDS, _LEAST_SHARE * seconds)
        others = [split for other, split in enumerate(splits) if other != rank]
        cause, delay, words = _cause(splits[rank], _median(others or splits))
        is_one_rank = delay > least
        if not is_one_rank and usual:
            cause, delay, words = _cause(splits[rank], _median(self._splits))
            is_one_rank = not others
        if delay <= least:
            if not usual:
                return {}
            cause = "other"
            is_one_rank = False
            words = "the time went outside the loader, the model and the optimizer"
            words += ". Check the loggers and the machine's load" + ", and the network between the ranks" * bool(others)
        is_normal = cause == "checkpoint" or (cause == "longer_batch" and not others)
        is_notable = not is_normal and (seconds - usual if usual else delay) >= _NOTABLE_SECONDS
        self._found += is_notable
        if is_notable and (self._found <= 4 or self._found.bit_count() == 1):
            who = f"Rank {rank} was {delay:.2f} s late" if is_one_rank else "No one rank was late"
            why = f"{who}: {words}" if others else words[0].upper() + words[1:]
            against = f", against a usual {usual:.2f} s" if usual else ""
            count = f" That makes {self._found:,} slow steps; metrics.jsonl has all." if self._found > 4 else ""
            notice(f"Step {step:,} took {seconds:.2f} s{against}. {why}.{count}")
        if not is_one_rank:
            return {"late_cause": cause}
        # A process that runs alone is nobody's straggler. The report tells that from the lack of `late_among`.
        return {"late_cause": cause, "late_rank": rank, **({"late_among": len(splits)} if others else {})}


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
            "padding_share": max(1 - tokens / slots, 0.0),  # A sample of several windows has more tokens than slots.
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
