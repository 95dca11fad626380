"""What the optimizers share."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

Group = dict[str, Any]


class Resumable(Protocol):
    """What checkpoints need of an optimizer."""

    state: Any

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]: ...


def decay_groups(parameters: Iterable[Tensor], weight_decay: float, decay_vectors: bool) -> list[Group]:
    """Biases and the weights of norms are the parameters with one dimension."""
    by_decay: dict[float, list[Tensor]] = {}
    for parameter in parameters:
        by_decay.setdefault(weight_decay if decay_vectors or parameter.ndim > 1 else 0.0, []).append(parameter)
    return [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
