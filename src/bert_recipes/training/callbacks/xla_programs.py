"""Where XLA's lazy graph is cut into programs."""

import torch
from composer import Callback, Logger, State
from torch.optim import Optimizer


class XlaPrograms(Callback):
    """Ends the graph at the same points of every step. Composer does so only after a backward pass."""

    def __init__(self, optimizer: Optimizer) -> None:
        import torch_xla

        self._xla = torch_xla
        optimizer.register_step_post_hook(lambda *_: torch_xla.sync())

    def batch_start(self, state: State, logger: Logger) -> None:
        self._xla.manual_seed(torch.default_generator.initial_seed() >> 1)  # `StepSetup` has set the step's own seed.

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._xla.sync()

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._xla.sync()

    def batch_end(self, state: State, logger: Logger) -> None:
        from torch_xla.debug import metrics

        logger.log_metrics({"xla_compilations": (metrics.metric_data("CompileTime") or [0])[0]})
