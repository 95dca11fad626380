"""AdamW with decoupled decay, and what all built-in optimizers share with it: parameter groups and named state."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

Group = dict[str, Any]
Scales = Mapping[Tensor, float]  # The multiple of the learning rate, for the parameters that have their own.


@runtime_checkable
class Resumable(Protocol):
    """A built-in optimizer, whose state a checkpoint holds under the names of the parameters."""

    state: Any

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]: ...


def decay_groups(
    parameters: Iterable[Tensor], lr: float, weight_decay: float, decay_vectors: bool, lr_scales: Scales | None = None
) -> list[Group]:
    """Groups the parameters by their decay and their rate. Biases and the weights of norms have one dimension.

    The groups at the plain rate come first, since the log shows the first group's.
    """
    members: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in parameters:
        decay = weight_decay if decay_vectors or parameter.ndim > 1 else 0.0
        members.setdefault(((lr_scales or {}).get(parameter, 1.0), decay), []).append(parameter)
    ordered = sorted(members, key=lambda key: key[0] != 1)
    return [{"params": members[scale, decay], "lr": lr * scale, "weight_decay": decay} for scale, decay in ordered]


class FusedDecoupledAdamW(torch.optim.AdamW):
    """Computes the update of Composer's `DecoupledAdamW` with PyTorch's fused kernel.

    It shrinks weights by `weight_decay * lr / peak lr` a step, where `torch.optim.AdamW` uses `weight_decay * lr`.
    """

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
