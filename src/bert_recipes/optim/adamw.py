"""Computes the update of Composer's `DecoupledAdamW` with PyTorch's fused kernel."""

from collections.abc import Iterable

import torch
from torch import Tensor

from bert_recipes.optim.groups import Scales, decay_groups


class FusedDecoupledAdamW(torch.optim.AdamW):
    """Shrinks weights by `weight_decay * lr / peak lr` a step, where `torch.optim.AdamW` uses `weight_decay * lr`."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decay_vectors: bool = True,
        lr_scales: Scales | None = None,
    ) -> None:
        groups = decay_groups(params, lr, weight_decay, decay_vectors, lr_scales)
        for group in groups:
            group["weight_decay"] /= group["lr"]
        is_xla = groups[0]["params"][0].device.type == "xla"  # XLA does its own fusing.
        super().__init__(groups, lr, betas, eps, fused=not is_xla)

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]:
        """Returns the keys of the optimizer state that a checkpoint must hold for `parameter`."""
        return "step", "exp_avg", "exp_avg_sq"

    def report_per_parameter_metrics(self, param: Tensor, name: str, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds the norms of the first moment, the parameter and its update, for Composer's `optimizer_monitor`."""
        group = next(group for group in self.param_groups if any(member is param for member in group["params"]))
        state = self.state[param]
        correction1, correction2 = (1 - beta ** state["step"] for beta in group["betas"])  # Adam's bias corrections
        direction = state["exp_avg"] / correction1 / ((state["exp_avg_sq"] / correction2).sqrt() + group["eps"])
        update = group["lr"] * (direction + group["weight_decay"] * param.detach())
        for kind, tensor in (("moment", state["exp_avg"]), ("param", param.detach()), ("update", update)):
            metrics[f"l2_norm/{kind}/{name}"] = torch.linalg.vector_norm(tensor)
        return metrics
