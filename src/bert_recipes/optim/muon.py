"""Muon (Jordan et al., 2024) on the blocks' matrices, and AdamW on everything else.

Every rank computes the same update from the same averaged gradient, so nothing is sharded or exchanged.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bert_recipes.optim.adamw import FusedDecoupledAdamW

MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2  # About the size of an AdamW update. Scaled to it, Muon shares AdamW's learning rate.
# These weights are several matrices stacked, and each is orthogonalised by itself.
_STACKED = {"Wqkv.weight": 3, "gated_layers.weight": 2, "mlp.Wi.weight": 2}


def orthogonalise(matrices: Tensor) -> Tensor:
    """(count, rows, columns), with every singular value moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """`weight_decay` means what it does for `FusedDecoupledAdamW`. `betas` and `eps` are for the AdamW part."""

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decay_vectors: bool = True,
    ) -> None:
        self._stacked = {
            parameter: next((count for end, count in _STACKED.items() if name.endswith(end)), 1)
            for name, parameter in model.named_parameters()
            if parameter.ndim == 2 and re.search(r"\.\d+\.", name) and "embedding" not in name
        }
        others = [parameter for parameter in model.parameters() if parameter not in self._stacked]
        self._adamw = FusedDecoupledAdamW(others, lr, betas, eps, weight_decay, decay_vectors)
        matrices = {"params": list(self._stacked), "lr": lr, "weight_decay": weight_decay / lr}
        # The inner optimizer shares its groups and the state with this one, so schedules and checkpoints see both.
        super().__init__([*self._adamw.param_groups, matrices], {})
        self._adamw.state = self.state

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("momentum",) if parameter in self._stacked else self._adamw.moment_names(parameter)

    def report_per_parameter_metrics(self, param: Tensor, name: str, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Called by Composer's `optimizer_monitor`."""
        if param not in self._stacked:
            return self._adamw.report_per_parameter_metrics(param, name, metrics)
        norms = {"moment": self.state[param]["momentum"].norm(), "param": param.detach().norm()}
        return metrics | {f"l2_norm/{kind}/{name}": norm for kind, norm in norms.items()}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = self._adamw.step(closure)
        group = self.param_groups[-1]
        with torch.no_grad():
            for parameter, count in self._stacked.items():
                if (grad := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                nesterov = grad.lerp(state["momentum"].lerp_(grad, 1 - MOMENTUM), MOMENTUM).unflatten(0, (count, -1))
                scale = _ADAMW_RMS * max(nesterov.shape[1:]) ** 0.5
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(orthogonalise(nesterov).flatten(0, 1), alpha=-group["lr"] * scale)
        return loss
