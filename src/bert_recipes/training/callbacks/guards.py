"""Callbacks that end a run early, or warn of it: on divergence, and when a stop has been asked for."""

import math
from collections.abc import Collection

import torch
from composer import Callback, Logger, State
from composer.algorithms.gradient_clipping import apply_gradient_clipping
from composer.core import Precision

from bert_recipes import distributed
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.optim.options import GradientClipping
from bert_recipes.options import to_plain
from bert_recipes.supervision.endings import Stopped
from bert_recipes.supervision.watch import BaseWatch
from bert_recipes.training.callbacks.health import BAD_STEPS_ALLOWED, HIGH_STEPS_BEFORE_WARNING, Health
from bert_recipes.training.callbacks.saving import Saver


class GradientGuard(Callback):
    """Measures the gradient, clips it, and drops one that is not finite."""

    def __init__(self, clipping: GradientClipping | None) -> None:
        self._clipping = clipping
        self.norm = 0.0
        self.loss_scale: float | None = None  # Under fp16 only.

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm)

    @property
    def has_overflowed(self) -> bool:
        """Loss scaling finds the largest scale by overflowing now and then. At a scale of 1, it is not the cause."""
        return not self.is_finite and self.loss_scale is not None and self.loss_scale > 1

    @property
    def values(self) -> dict[str, float]:
        scaling = {} if self.loss_scale is None else {"loss_scale": self.loss_scale, "skipped": not self.is_finite}
        return {"grad_norm": self.norm, **scaling}

    def after_train_batch(self, state: State, logger: Logger) -> None:
        gradients = [parameter.grad for parameter in state.model.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if self._clipping:  # Not as Composer's algorithm, which would act before the norm is taken.
            apply_gradient_clipping(state.model, **to_plain(self._clipping), fsdp_enabled=False)
        if state.precision == Precision.AMP_FP16:  # Both in one read, since each read waits for the device.
            self.norm, self.loss_scale = torch.stack([norm, state.scaler.scale(torch.ones_like(norm))]).tolist()
        else:
            self.norm = float(norm)
        if not self.is_finite:
            state.model.zero_grad(set_to_none=True)  # The optimizer then leaves weights and moments as they are.


class DivergenceGuard(Callback):
    """Ends a run whose loss stays infinite, and warns of one whose loss stays high. Rank 0 judges for all ranks."""

    def __init__(
        self, health: Health, gradient: GradientGuard, saver: Saver | None, last_step: int, new_levels: Collection[int]
    ) -> None:
        """`new_levels` are the steps at which the objective or the data changes, and with it the loss's level."""
        self._health = health
        self._new_levels = new_levels
        self._gradient = gradient
        self._saver = saver
        self._last_step = last_step
        self._overflows = 0  # In a row.

    def _recovery_advice(self) -> str:
        return (
            self._saver.recovery_advice() if self._saver else "Lower optimizer.lr, or add algorithms.gradient_clipping."
        )

    def _report_overflow(self, step: int) -> None:
        if step == self._last_step == self._overflows:
            if self._saver:
                self._saver.diverged = True
            raise UserError(
                "The gradient overflowed fp16 at every step, so no weight was trained. "
                "Raise max_duration, so that the loss scale has time to settle, or pass precision=fp32."
            )
        notice(
            f"The gradient overflowed fp16 at step {step:,}, so that update is skipped, and the loss scale of "
            f"{self._gradient.loss_scale:,.0f} is halved. That is usual in the first steps, and once in 2,000 later."
        )

    def batch_end(self, state: State, logger: Logger) -> None:
        if distributed.rank():
            return
        health = self._health
        step = int(state.timestamp.batch)
        if step in self._new_levels:
            health.forget_level()
        was_high = health.high_steps
        loss = state.total_loss_dict["loss/train/total"]
        health.observe(step, loss, self._gradient.is_finite or self._gradient.has_overflowed)
        self._overflows = self._overflows + 1 if self._gradient.has_overflowed else 0
        if self._overflows and not health.bad_steps:
            self._report_overflow(step)
        if health.bad_steps > (1 if step == self._last_step else BAD_STEPS_ALLOWED):
            if self._saver:
                self._saver.diverged = True
            raise UserError(
                f"The run has diverged: the loss or its gradient is not finite from step "
                f"{step - health.bad_steps + 1:,} to step {step:,}. {self._recovery_advice()}"
            )
        if health.bad_steps == 1:
            notice(f"The loss or its gradient is not finite at step {step:,}, so that update is skipped.")
        if was_high < health.high_steps == HIGH_STEPS_BEFORE_WARNING:
            if self._saver:
                self._saver.spare_last_good()
            notice(
                f"The loss has risen from {health.lowest:.2f} to {loss:.2f} since step "
                f"{health.sound_step:,}, and stays there. The run goes on, but may have collapsed. "
                f"Its last good checkpoint is spared from pruning. {self._recovery_advice()}"
            )


class Stopper(Callback):
    """Ends the run on all ranks at the same point, once any of them has had a signal."""

    def __init__(self, watch: BaseWatch, last_step: int) -> None:
        self._watch = watch
        self._last_step = last_step

    def _stop_if_asked(self) -> None:
        if number := distributed.maximum(self._watch.signal):
            raise Stopped(number)

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch < self._last_step:
            self._stop_if_asked()

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        self._stop_if_asked()
