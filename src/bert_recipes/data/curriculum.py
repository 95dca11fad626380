"""What changes in the course of pre-training: a causal first stage, and then a masking rate that moves."""

from dataclasses import dataclass

from bert_recipes.data.batch import Stage


@dataclass(frozen=True)
class Curriculum:
    total_steps: int = 0
    causal_steps: int = 0
    mask_rates: tuple[float, float] | None = None  # Those of the first masked step and of the last.

    def stage(self, step: int) -> Stage:
        """The first step is step 1."""
        if step <= self.causal_steps:
            return Stage(is_causal=True)
        if self.mask_rates is None:
            return Stage()
        first, last = self.mask_rates
        progress = min((step - self.causal_steps - 1) / max(self.total_steps - self.causal_steps - 1, 1), 1)
        return Stage(mask_rate=first + (last - first) * progress)
