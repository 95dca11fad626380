"""Provides LAMB as NVIDIA's BERT uses it, which is the variant that timm implements.

The whole gradient is first scaled down to a norm of 1. Moments are bias-corrected. The trust ratio is not clamped,
and parameters without weight decay are exempt from it.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.optim import Lamb as TimmLamb
from torch import Tensor

from bert_recipes.optim.adamw import Group


class Lamb(TimmLamb):
    """Keeps the step count with each parameter's moments, where checkpoints look for it, and not with the group."""

    def __init__(self, groups: list[Group], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, lr=lr, betas=betas, eps=eps, max_grad_norm=1.0)

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def report_per_parameter_metrics(self, param: Tensor, name: str, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds the norms of the first moment and the parameter, for Composer's `optimizer_monitor`."""
        norms = {"moment": self.state[param]["exp_avg"].norm(), "param": param.detach().norm()}
        return metrics | {f"l2_norm/{kind}/{name}": norm for kind, norm in norms.items()}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if stepping := [p for group in self.param_groups for p in group["params"] if p.grad is not None]:
            done = max(float(self.state[parameter].get("step", 0)) for parameter in stepping)
            # timm reads the step count from the group, so it is put there for the length of the call.
            for group in self.param_groups:
                group["step"] = torch.tensor(done)
            super().step()
            for group in self.param_groups:
                del group["step"]
            for parameter in stepping:
                self.state[parameter]["step"] = torch.tensor(done + 1)
        return loss
