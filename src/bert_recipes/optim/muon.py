"""Applies Muon (Jordan et al., 2024) to the blocks' matrices, and AdamW to everything else.

Every rank holds all weights and momenta. The ranks of a machine share only the work of orthogonalising.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bert_recipes import distributed
from bert_recipes.optim.adamw import FusedDecoupledAdamW, Scales, decay_groups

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


def _working_dtype(matrices: Tensor, in_bf16: bool) -> torch.dtype:
    has_bf16 = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if in_bf16 or has_bf16 else matrices.dtype


def orthogonalise(matrices: Tensor, in_bf16: bool = False) -> Tensor:
    """Returns `matrices`, of shape (count, rows, columns), with every singular value moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)).to(_working_dtype(x, in_bf16))
    a, b, c = _QUINTIC
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _wide(tensor: Tensor, count: int) -> Tensor:
    """Returns a view of a weight as (count, rows, columns), transposed if it has more rows than columns."""
    matrices = tensor.unflatten(0, (count, -1))
    return matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices


def _is_block_matrix(name: str, parameter: Tensor) -> bool:
    is_in_numbered_block = re.search(r"\.\d+\.", name) is not None
    return parameter.ndim == 2 and is_in_numbered_block and "embedding" not in name


class _Update(NamedTuple):
    group: dict[str, Any]  # The optimizer's parameter group.
    weights: list[Tensor]
    matrices: Tensor  # Those of all the weights, orthogonalised: (count, rows, columns).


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
        self._prepared: list[_Update] | None = None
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

    def _stacks(self, weights: list[Tensor], ranks: int) -> Iterator[list[Tensor]]:
        """Yields the weights that have a gradient, in groups whose matrices have one shape."""
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in weights:
            if weight.grad is not None:
                by_shape.setdefault(_wide(weight, self._stacked[weight]).shape[1:], []).append(weight)
        for alike in by_shape.values():
            most = _ELEMENTS_PER_STACK.get(alike[0].device.type, _ELEMENTS_PER_STACK_ELSEWHERE)
            size = ranks * max(most // max(weight.numel() for weight in alike), 1)
            yield from (alike[first : first + size] for first in range(0, len(alike), size))

    def _momenta(self, weights: list[Tensor]) -> list[Tensor]:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        return [self.state[weight]["momentum"] for weight in weights]

    def _orthogonalised(self, weights: list[Tensor]) -> Tensor:
        """Returns the matrices of the weights' Nesterov momenta, orthogonalised. The momenta stay as they are."""
        grads: list[Any] = [weight.grad for weight in weights]
        momenta = torch._foreach_lerp(self._momenta(weights), grads, 1 - self._momentum)
        counts = [self._stacked[weight] for weight in weights]
        nesterov = [*map(_wide, torch._foreach_lerp(grads, momenta, self._momentum), counts)]
        # One weight is copied too, since the rounding of its norm depends on its layout.
        return orthogonalise(torch.cat(nesterov), self._in_bf16)

    def _shared(self, weights: list[Tensor], peers: distributed.Peers) -> Tensor:
        """Returns `_orthogonalised(weights)`, of which each rank computes a run of the weights."""
        bounds = [len(weights) * rank // peers.size for rank in range(peers.size + 1)]
        shares = [weights[first:last] for first, last in itertools.pairwise(bounds)]
        counts = [sum(self._stacked[weight] for weight in share) for share in shares]
        like = _wide(weights[0], self._stacked[weights[0]])
        padded = like.new_zeros(max(counts), *like.shape[1:], dtype=_working_dtype(like, self._in_bf16))
        if local := shares[peers.rank]:
            padded[: counts[peers.rank]] = self._orthogonalised(local)
        return torch.cat([part[:count] for part, count in zip(peers.all_gather(padded), counts, strict=True)])

    @torch.no_grad()
    def _updates(self, peers: distributed.Peers | None = None) -> Iterator[_Update]:
        for group in self.param_groups[len(self._adamw.param_groups) :]:  # These hold Muon's matrices.
            for weights in self._stacks(group["params"], peers.size if peers else 1):
                yield _Update(group, weights, self._shared(weights, peers) if peers else self._orthogonalised(weights))

    def prepare_step(self, peers: distributed.Peers) -> None:
        """Orthogonalises the next step's matrices together with `peers`, who must hold the same gradients.

        No weight or momentum changes, so the last step can still be saved if a peer is lost on the way.
        """
        self._prepared = [*self._updates(peers)]

    @torch.no_grad()
    def _apply(self, update: _Update) -> None:
        group, weights, matrices = update
        grads: list[Any] = [weight.grad for weight in weights]
        counts = [self._stacked[weight] for weight in weights]
        scale = _ADAMW_RMS * matrices.shape[2] ** 0.5
        torch._foreach_lerp_(self._momenta(weights), grads, 1 - self._momentum)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        for weight, count, direction in zip(weights, counts, matrices.to(weights[0].dtype).split(counts), strict=True):
            _wide(weight, count).add_(direction, alpha=-group["lr"] * scale)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = self._adamw.step(closure)
        prepared, self._prepared = self._prepared, None
        for update in self._updates() if prepared is None else prepared:
            self._apply(update)
        return loss
