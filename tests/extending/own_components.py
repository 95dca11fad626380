"""Components that misbehave, or that watch the run."""

import torch
from composer import Algorithm, Callback, Event
from composer.loggers import LoggerDestination

from bert_recipes.tasks.mlm import MaskedLM, MaskedLMObjective


class Options(Callback):
    def __init__(self, needed: str, every: int = 1):
        if every < 0:
            raise ValueError("every is negative")


class KeepsAnObject(Callback):
    def state_dict(self):
        return {"kept": Options("x")}


class FailsAt(Callback):
    def __init__(self, step: int):
        self.step = step

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.step:
            raise KeyError("my own bug")


class StopsAt(FailsAt):
    def batch_end(self, state, logger):
        if state.timestamp.batch == self.step and torch.distributed.get_rank() == 1:
            state.stop_training()


class LogsOddly(Callback):
    def batch_end(self, state, logger):
        logger.log_metrics({"loss": -1.0, "eval_loss": -2.0, "word": "text", "tensor": torch.tensor(3.0)})

    def eval_end(self, state, logger):
        logger.log_metrics({"in_evaluation": 4.0})


class Collects(LoggerDestination):
    losses = []  # noqa: RUF012

    def log_metrics(self, metrics, step=None):
        if "loss/train/total" in metrics:
            self.losses.append(metrics["loss/train/total"])


class ShrinksLoss(Algorithm):
    """Its effect depends on how often it has run."""

    calls = 0

    def match(self, event, state):
        return event == Event.AFTER_LOSS

    def apply(self, event, state, logger):
        self.calls += 1
        state.loss = state.loss / self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class AddsALayer(Algorithm):
    def match(self, event, state):
        return event == Event.INIT

    def apply(self, event, state, logger):
        state.model.model.extra = torch.nn.Linear(2, 2)


class WithRoles(MaskedLM):
    def __init__(self, role: str, part: str):
        self.roles = {role: (part,)}

    def objective(self, setup, encoder):
        objective = type("Mine", (MaskedLMObjective,), self.roles)(encoder)
        objective.teacher = torch.nn.Linear(2, 2)
        return objective
