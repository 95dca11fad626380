"""The learning rate of each step. It depends only on the step, and on the last change of the schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

from composer import Time, Timestamp
from composer.optim import ComposerScheduler
from torch.optim.lr_scheduler import LRScheduler

from bert_recipes.config.components import construct, import_class
from bert_recipes.config.schema import Recipe
from bert_recipes.config.validation import check_options
from bert_recipes.errors import UserError, first_line
from bert_recipes.optim.options import CustomScheduler, Scheduler, decay_factor
from bert_recipes.options import Duration
from bert_recipes.training.timeline import Progress, Timeline

_CHECKED_STEPS = 100


@dataclass(frozen=True)
class Transition:
    """How the rate goes on after a run's schedule has changed. Checkpoints store it, so that resumes are exact."""

    step: int = 0  # The last step before the change.
    share: float = 0.0  # The rate there, as a share of the peak.
    steps: int = 0  # Over these steps, the rate moves from there to the new schedule's, or in a cooldown to its end.
    is_cooldown: bool = False
    warmup: tuple[str, str] | None = None  # The length and the unit of a warm-up that was over, and so stays as it was.


class Schedule:
    """A linear warm-up, and then a decay. Composer's schedulers, which have their own warm-up, are taken whole."""

    warmup: Duration

    def __init__(self, recipe: Recipe, timeline: Timeline, transition: Transition | None = None) -> None:
        self._recipe = recipe
        self._timeline = timeline
        self.transition = transition or Transition()
        self._share_of_peak: Callable[[Progress], float]
        settings = recipe.scheduler
        if isinstance(settings, Scheduler):
            self.warmup = settings.t_warmup
            self._share_of_peak = partial(self._warm_up_then, partial(decay_factor, settings))
        else:
            self._adopt(settings)
        if past := self.transition.warmup:
            self.warmup = Duration(Fraction(past[0]), past[1])
        if isinstance(settings, CustomScheduler):
            self._check(str(settings._target_))

    def learning_rate(self, step: int) -> float:
        """Returns the rate that `step` uses. The first step is step 1."""
        return self._recipe.optimizer.lr * self.share_after(self._timeline.at(step - 1))

    def share_after(self, now: Progress) -> float:
        """Returns the rate of the step that follows, as a share of the peak."""
        transition, settings = self.transition, self._recipe.scheduler
        done = (now.step - transition.step) / transition.steps if transition.steps else 1
        if transition.is_cooldown:
            last = settings.alpha_f if isinstance(settings, Scheduler) else 0
            return transition.share * (1 - (1 - last) * min(max(done, 0), 1))
        share = self._share_of_peak(now)
        return share if done >= 1 else transition.share + (share - transition.share) * max(done, 0)

    def _warm_up_then(self, decay: Callable[[float], float], now: Progress) -> float:
        warmup = self._timeline.absolute(self.warmup)
        warmed = now.value(warmup.unit)
        if warmed < warmup.value:
            return float(warmed / warmup.value)
        settings, whole = self._recipe.scheduler, self._recipe.max_duration
        done = now.value(whole.unit)
        # The decay begins at the warm-up's end, here in the unit of max_duration.
        begins = done * warmup.value / warmed if warmed else Fraction(0)
        if isinstance(settings, Scheduler) and settings.t_decay:
            begins = max(begins, whole.value - self._timeline.absolute(settings.t_decay).value)
        elif isinstance(settings, Scheduler) and settings.decay_from_start:
            begins = Fraction(0)
        if done >= whole.value:  # A longer run asks where its earlier schedule had ended.
            return float(decay(1.0))
        return float(decay(float((max(done, begins) - begins) / (whole.value - begins))))

    def _adopt(self, settings: CustomScheduler) -> None:
        cls = import_class(str(settings._target_), "scheduler")
        if issubclass(cls, LRScheduler) or not any("__call__" in vars(base) for base in cls.__mro__):
            reason = "keeps a state, which a resume would lose" if issubclass(cls, LRScheduler) else "cannot be called"
            raise UserError(
                f"scheduler names {cls.__name__}, which {reason}. Use one of composer.optim's schedulers, or a class "
                "whose __call__(progress) returns a share of the peak rate, as in docs/extending.md."
            )
        is_composers = ComposerScheduler in cls.__mro__
        options = dict(settings.others)
        if is_composers and settings.t_warmup:
            options["t_warmup"] = str(settings.t_warmup)
        shape: Callable[..., float] = construct(cls, "scheduler", **check_options(cls, options, "scheduler"))
        if is_composers:
            self.warmup = settings.t_warmup or Duration.parse("0ba")
            self._share_of_peak = partial(self._ask_composers, shape, self._timeline.total_steps)
        else:
            self.warmup = settings.t_warmup or Scheduler().t_warmup
            self._share_of_peak = partial(self._warm_up_then, shape)

    def _ask_composers(self, scheduler: Callable[[object], float], total_steps: int, now: Progress) -> float:
        """Composer's schedulers read only these three attributes of its `State`."""
        whole = self._recipe.max_duration
        state = SimpleNamespace(
            timestamp=Timestamp(epoch=int(now.epochs), batch=now.step, sample=now.samples, token=now.slots),
            max_duration=Time.from_timestring(f"{total_steps}ba" if whole.unit == "ep" else str(whole)),
            dataloader_len=self._timeline.steps_an_epoch,
        )
        return float(scheduler(state))

    def _check(self, target: str) -> None:
        """Tries steps from all over the run, so that a mistake does not wait for days to show."""
        steps = range(self._timeline.total_steps, self._timeline.start.step, -1)
        for step in steps[:: max(len(steps) // _CHECKED_STEPS, 1)]:
            try:
                rate = self.learning_rate(step)
            except (ValueError, TypeError, ArithmeticError) as error:
                raise UserError(f"{target} fails at step {step:,}: {first_line(error)}. Check its options.") from error
            if not 0 <= rate < math.inf:
                raise UserError(f"{target} gives a learning rate of {rate:g} at step {step:,}. Check its options.")
