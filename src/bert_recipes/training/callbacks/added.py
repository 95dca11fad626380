"""Runs the callbacks that a recipe adds, and keeps the state of all its added components for checkpoints."""

import copy
from collections.abc import Sequence
from typing import Any

from composer import Callback, Event, Logger, State

from bert_recipes import distributed
from bert_recipes.checkpoints.reader import can_be_read_back
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.training.components import Added
from bert_recipes.training.plan import Plan

# Composer looks at whether training has been stopped right after these.
_BEFORE_A_CHECK = (Event.FIT_START, Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.EVAL_STANDALONE_END)
_PLAIN_VALUES = "Return only tensors, numbers, texts, lists and dicts from its state_dict()."


class AddedCallbacks(Callback):
    """A checkpoint may be written at any time, also during the next step. It always holds the components' states as
    they were at its step's `batch_end`. A resume therefore repeats the events between that and the next step.
    """

    def __init__(self, plan: Plan, components: Sequence[Added]) -> None:
        self._plan = plan
        self._components = components
        self._callbacks: list[Callback] = [added.instance for added in components if added.section == "callbacks"]
        self._states: dict[str, Any] = {}
        self._restored: list[Callback] = []
        self.failure: Exception | None = None

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        try:
            for callback in self._callbacks:
                callback.run_event(event, state, logger)
            if event == Event.BATCH_END:
                self._take_states(state)
        except Exception as error:
            if event != Event.BATCH_END:
                raise
            self.failure = error  # `RaiseFailure` raises it, once the step can be saved.
        if event == Event.BEFORE_LOAD:
            self._restore()
            self._take_states(state)
        if event == Event.FIT_START:
            self._repeat_events(state, logger)
        if event in _BEFORE_A_CHECK:
            self._agree_on_stopping(state)

    def _take_states(self, state: State) -> None:
        states = {added: added.instance.state_dict() for added in self._components}
        self._states = {a.key: {"class": a.target, "state": copy.deepcopy(kept)} for a, kept in states.items() if kept}
        is_early = int(state.timestamp.batch) <= self._plan.timeline.start.step + 1
        if is_early and (unfit := self._unfit_keys()):
            raise UserError(f"The state of {unfit[0]} holds Python objects, which a checkpoint cannot. {_PLAIN_VALUES}")

    def _unfit_keys(self) -> list[str]:
        return [key for key, stored in self._states.items() if not can_be_read_back(stored)]

    def states(self) -> dict[str, Any]:
        """Returns what goes into a checkpoint. One that could not be opened again would lose the whole run."""
        unfit = self._unfit_keys()
        for key in unfit:
            notice(f"The state of {key} holds Python objects, so it is not saved. {_PLAIN_VALUES}")
        return {key: stored for key, stored in self._states.items() if key not in unfit}

    def _restore(self) -> None:
        checkpoint = self._plan.start.resumed
        stored = checkpoint.record.components if checkpoint and checkpoint.record else {}
        for added in self._components:
            if added.key not in stored:
                continue
            if (earlier := stored[added.key]["class"]) != added.target:
                notice(f"{added.key} was {earlier} and is now {added.target}, so its saved state is not used.")
                continue
            added.instance.load_state_dict(stored[added.key]["state"])
            if added.section == "callbacks":
                self._restored.append(added.instance)

    def _repeat_events(self, state: State, logger: Logger) -> None:
        """The evaluation, if one was due, has already been repeated."""
        has_epoch_ended = self._plan.train_loader.cursor.offset == 0
        events = [Event.BATCH_CHECKPOINT, *((Event.EPOCH_END, Event.EPOCH_CHECKPOINT) if has_epoch_ended else ())]
        for event in events:
            for callback in self._restored:
                callback.run_event(event, state, logger)

    def _agree_on_stopping(self, state: State) -> None:
        """`state.stop_training()` on one rank stops them all."""
        is_asked = int(state.max_duration) < self._plan.timeline.last_step
        if distributed.maximum(int(is_asked)):
            state.stop_training()

    def close(self, state: State, logger: Logger) -> None:
        for callback in self._callbacks:
            callback.close(state, logger)

    def post_close(self) -> None:
        for callback in self._callbacks:
            callback.post_close()


class RaiseFailure(Callback):
    """Ends the run with what an added callback raised at `batch_end`."""

    def __init__(self, added: AddedCallbacks) -> None:
        self._added = added

    def batch_end(self, state: State, logger: Logger) -> None:
        if self._added.failure:
            raise self._added.failure
