"""Measures of the model that are taken during training, beside the evaluation."""

import time
from collections.abc import Sequence

from composer import Callback, Logger, State

from bert_recipes import distributed
from bert_recipes.encoders.interface import Encoder
from bert_recipes.runlog import METRICS, has_probes_at
from bert_recipes.training.callbacks.progress import Reporter
from bert_recipes.training.callbacks.saving import Saver
from bert_recipes.training.callbacks.step import every
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.plan import Plan, ScheduledProbe

_MOST_TOKENS = 512


class Prober(Callback):
    """Takes the task's probes at their intervals. Rank 0 does the work, and the others wait."""

    def __init__(
        self,
        plan: Plan,
        encoder: Encoder,
        timer: StepTimer,
        reporter: Reporter,
        saver: Saver | None,
    ) -> None:
        self._plan = plan
        self._probes = plan.probes
        self._encoder = encoder
        self._timer = timer
        self._reporter = reporter
        self._saver = saver
        self._probed_step = -1

    def batch_end(self, state: State, logger: Logger) -> None:
        due = [probe for probe in self._probes if every(probe.interval, self._plan.timeline)(state)]
        self._timer.note_probes(self._take(due, state, logger))

    def make_up(self, state: State, logger: Logger) -> None:
        """Takes the probes of the step that a run restarts from, if it was interrupted before it had done so."""
        folder, timeline = self._plan.start.folder, self._plan.timeline
        step = timeline.start.step
        if not (self._plan.start.restarted and folder):
            return
        if distributed.broadcast(distributed.rank() == 0 and has_probes_at(folder.read_text(METRICS), step)):
            return

        def was_due(probe: ScheduledProbe) -> bool:
            is_in_steps = probe.interval.value and probe.interval.unit != "sec"
            return step == timeline.last_step or bool(is_in_steps and timeline.crosses(probe.interval, step))

        self._take([*filter(was_due, self._probes)], state, logger)

    def take_at_early_end(self, state: State, logger: Logger) -> None:
        if self._probed_step != int(state.timestamp.batch):
            self._take(self._probes, state, logger)

    def _take(self, probes: Sequence[ScheduledProbe], state: State, logger: Logger) -> float:
        """Returns the seconds that it took, which are the same on all ranks."""
        if not probes:
            return 0.0
        began = time.perf_counter()
        step = self._probed_step = int(state.timestamp.batch)
        if distributed.rank() == 0:
            scores = {name: value for probe in probes for name, value in probe.score(self._encoder).items()}
            self._reporter.report_probes(step, scores, time.perf_counter() - began, logger)
            if self._saver:
                self._saver.persist_log()
        return distributed.broadcast(time.perf_counter() - began)


class AttentionLogits(Callback):
    """Logs the largest attention logit on an evaluation's first sequence. Its steady growth warns of a divergence."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        if distributed.rank() or state.eval_timestamp.batch > 0 or not state.batch.lengths:
            return
        ids = state.batch.input_ids[: min(state.batch.lengths[0], _MOST_TOKENS)]
        if (largest := self._encoder.largest_attention_logit(ids)) is not None:
            logger.log_metrics({"max_attention_logit": largest})
