"""What the optimizers share."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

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
