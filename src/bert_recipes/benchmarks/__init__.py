"""Measurements of this machine, and what they share. Only the submodules import torch."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

ModelName = Literal["mosaic_bert", "stock_bert", "modernbert", "encoder"]  # The peers of the step benchmark.
MODELS: tuple[ModelName, ...] = get_args(ModelName)
HEAD_SIZE = 64
Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """The sizes of a model and of its batches."""

    layers: int
    width: int
    length: int
    batch: int
    full_rows: bool = False

    @property
    def name(self) -> str:
        return f"{self.layers}x{self.width},{self.length},{self.batch}"

    @property
    def sizes(self) -> dict[str, int]:
        heads = self.width // HEAD_SIZE
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": heads}
        return {**sizes, "intermediate_size": 4 * self.width}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """Returns the spread of the ratios within each round, so that a drift in speed affects both sides alike."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])
