"""Keeps the optimizer from the parameters that are frozen for a run's first steps."""

from composer import Callback, Logger, State
from torch import nn


class Freezer(Callback):
    """An optimizer neither moves nor decays a parameter that has no gradient."""

    def __init__(self, parameters: list[nn.Parameter], last_step: int) -> None:
        self._parameters = parameters
        self._last_step = last_step

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) + 1 <= self._last_step:
            for parameter in self._parameters:
                parameter.grad = None
