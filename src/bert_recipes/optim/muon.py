"""Applies Muon (Jordan et al., 2024) to the blocks' matrices, and AdamW to everything else.

Every rank computes the same update from the same averaged gradient, so nothing is sharded or exchanged.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bert_recipes.optim.adamw import FusedDecoupledAdamW
from bert_recipes.optim.groups import Scales, decay_groups

MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # These are the coefficients of the Newton-Schulz polynomial.
_ADAMW_RMS = 0.2  # Updates are scaled to this typical size of AdamW's, so that both can share one learning rate.
# These weights are several matrices stacked, and each is orthogonalised by itself.
_STACKED = {"Wqkv.weight": 3, "gated_layers.weight": 2, "mlp.Wi.weight": 2}
# Matrices of one shape are orthogonalised together, up to this many elements. A GPU is fastest with few calls, and a
# CPU with stacks that fit in its cache.
_ELEMENTS_PER_STACK = {"cuda": 1 << 27}
_ELEMENTS_PER_STACK_ELSEWHERE = 1 << 20


def orthogonalise(matrices: Tensor, in_bf16: bool = False) -> Tensor:
    """Returns `matrices`, of shape (count, rows, columns), with every singular value moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    if in_bf16 or (x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


def _wide(tensor: Tensor, count: int) -> Tensor:
    """Returns a view of a weight as (count, rows, columns), transposed if it has more rows than columns."""
    matrices = tensor.unflatten(0, (count, -1))
    return matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices


def _is_block_matrix(name: str, parameter: Tensor) -> bool:
    is_in_numbered_block = re.search(r"\.\d+\.", name) is not None
    return parameter.ndim == 2 and is_in_numbered_block and "embedding" not in name


class Muon(torch.optim.Optimizer):
    """`weight_decay` has the same meaning as in `FusedDecoupledAdamW`. `betas` and `eps` apply to the AdamW part.

    A GPU that has bf16 orthogonalises in it. With `in_bf16`, any device does.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decay_vectors: bool = True,
        in_bf16: bool = False,
        lr_scales: Scales | None = None,
        momentum: float = MOMENTUM,
    ) -> None:
        self._momentum = momentum
        self._in_bf16 = in_bf16
        # This maps each weight that Muon updates to the number of matrices that are stacked in it.
        self._stacked: dict[Tensor, int] = {
            parameter: next((count for end, count in _STACKED.items() if name.endswith(end)), 1)
            for name, parameter in model.named_parameters()
            if _is_block_matrix(name, parameter)
        }
        others = [parameter for parameter in model.parameters() if parameter not in self._stacked]
        self._adamw = FusedDecoupledAdamW(others, lr, betas, eps, weight_decay, decay_vectors, lr_scales)
        matrices = decay_groups(self._stacked, lr, weight_decay, True, lr_scales)
        for group in matrices:
            group["weight_decay"] /= group["lr"]
        # The inner optimizer shares its groups and the state with this one, so schedules and checkpoints see both.
        super().__init__([*self._adamw.param_groups, *matrices], {})
        self._adamw.state = self.state

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("momentum",) if parameter in self._stacked else self._adamw.moment_names(parameter)

    def report_per_parameter_metrics(self, param: Tensor, name: str, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds the norms of the momentum and the parameter, for Composer's `optimizer_monitor`."""
        if param not in self._stacked:
            return self._adamw.report_per_parameter_metrics(param, name, metrics)
        norms = {"moment": self.state[param]["momentum"].norm(), "param": param.detach().norm()}
        return metrics | {f"l2_norm/{kind}/{name}": norm for kind, norm in norms.items()}

    def _stacks(self, weights: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yields the weights that have a gradient, in groups whose matrices have one shape."""
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in weights:
            if weight.grad is not None:
                by_shape.setdefault(_wide(weight, self._stacked[weight]).shape[1:], []).append(weight)
        for alike in by_shape.values():
            most = _ELEMENTS_PER_STACK.get(alike[0].device.type, _ELEMENTS_PER_STACK_ELSEWHERE)
            size = max(most // max(weight.numel() for weight in alike), 1)
            yield from (alike[first : first + size] for first in range(0, len(alike), size))

    @torch.no_grad()
    def _update(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        grads: list[Any] = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        counts = [self._stacked[weight] for weight in weights]
        torch._foreach_lerp_(momenta, grads, 1 - self._momentum)
        nesterov = [*map(_wide, torch._foreach_lerp(grads, momenta, self._momentum), counts)]
        updates = orthogonalise(torch.cat(nesterov) if len(weights) > 1 else nesterov[0], self._in_bf16)
        scale = _ADAMW_RMS * updates.shape[2] ** 0.5
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        for weight, count, update in zip(weights, counts, updates.split(counts), strict=True):
            _wide(weight, count).add_(update, alpha=-lr * scale)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = self._adamw.step(closure)
        for group in self.param_groups[len(self._adamw.param_groups) :]:  # These hold Muon's matrices.
            for weights in self._stacks(group["params"]):
                self._update(weights, group["lr"], group["weight_decay"])
        return loss
