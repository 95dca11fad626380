"""What changes in the course of pre-training: a causal first stage, a masking rate that moves, and the softmax."""

from dataclasses import dataclass

from bert_recipes.data.batch import Stage

_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly from 0 to 1, however few they are.


@dataclass(frozen=True)
class Curriculum:
    total_steps: int = 0
    causal_steps: int = 0
    mask_rates: tuple[float, float] | None = None  # Those of the first masked step and of the last.
    sampled_softmax_steps: int = 0

    def _mask_rate(self, step: int) -> float | None:
        if self.mask_rates is None or step <= self.causal_steps:
            return None
        first, last = self.mask_rates
        progress = min((step - self.causal_steps - 1) / max(self.total_steps - self.causal_steps - 1, 1), 1)
        return first + (last - first) * progress

    def stage(self, step: int) -> Stage:
        """The first step is step 1."""
        return Stage(step <= self.causal_steps, self._mask_rate(step), step <= self.sampled_softmax_steps)

    def stage_of_trial(self, number: int) -> Stage:
        """Returns the stage for a step that is only timed. Trials 1, 2, 3 and so on are spread over the whole run."""
        return self.stage(1 + int(number * _GOLDEN_RATIO % 1 * self.total_steps))
