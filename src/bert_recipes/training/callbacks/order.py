"""The order of a run's callbacks. At every event, Composer calls them from first to last."""

import dataclasses
from dataclasses import dataclass

from composer import Callback

from bert_recipes.training.callbacks.added import AddedCallbacks, RaiseFailure
from bert_recipes.training.callbacks.freezer import Freezer
from bert_recipes.training.callbacks.guards import DivergenceGuard, GradientGuard, Stopper
from bert_recipes.training.callbacks.muon_exchange import MuonExchange
from bert_recipes.training.callbacks.probes import Prober
from bert_recipes.training.callbacks.progress import Reporter
from bert_recipes.training.callbacks.results import Results
from bert_recipes.training.callbacks.saving import Saver
from bert_recipes.training.callbacks.step_setup import StepSetup
from bert_recipes.training.callbacks.timing import GarbageCollector, StepTimer
from bert_recipes.training.callbacks.xla_programs import XlaPrograms


@dataclass(frozen=True)
class Callbacks:
    """The order of these fields is the order of the callbacks."""

    garbage: GarbageCollector
    # It sets the learning rate and the seed, which later callbacks read.
    step_setup: StepSetup
    # It drops the frozen parameters' gradients, so that they do not count when the gradient is clipped.
    freezer: Freezer | None
    # It waits for the other ranks' gradients. If a rank is gone, the step stops here, before any weight has changed.
    gradient: GradientGuard
    xla: XlaPrograms | None
    # Composer's monitors and the recipe's own callbacks see the clipped gradient. What they log is reported, and
    # their state is saved, in the same step.
    monitors: list[Callback]
    added: AddedCallbacks | None
    # It needs the final gradient, and must have heard from the other ranks before the saver takes the update as begun.
    muon: MuonExchange | None
    # It saves the best checkpoint before the reporter's line marks the evaluation as done.
    results: Results | None
    timer: StepTimer
    # It writes the step's line before the step is saved, so no checkpoint is ahead of its log.
    reporter: Reporter
    # It keeps weights that have diverged from being saved.
    divergence: DivergenceGuard
    saver: Saver | None
    # These two end the run, and so come once the step is safe.
    failure: RaiseFailure | None
    stopper: Stopper | None
    # It may take long, so it comes after the save and the stop. A restart makes up for what it has missed.
    prober: Prober | None

    def in_order(self) -> list[Callback]:
        ordered: list[Callback] = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None:
                ordered += value if isinstance(value, list) else [value]
        return ordered
