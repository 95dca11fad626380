"""What the optimizers share."""

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

Group = dict[str, Any]


@runtime_checkable
class Resumable(Protocol):
    """A built-in optimizer, whose state a checkpoint holds under the names of the parameters."""

    state: Any

    def moment_names(self, parameter: Tensor) -> tuple[str, ...]: ...


def decay_groups(parameters: Iterable[Tensor], weight_decay: float, decay_vectors: bool) -> list[Group]:
    """Groups the parameters by their decay. Biases and the weights of norms are those with one dimension."""
    by_decay: dict[float, list[Tensor]] = {}
    for parameter in parameters:
        by_decay.setdefault(weight_decay if decay_vectors or parameter.ndim > 1 else 0.0, []).append(parameter)
    return [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
