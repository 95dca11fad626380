"""What a predictor needs of a model, whether torch or ONNX Runtime runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.data.inputs import Encoded, Prompting
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

OutputKind = Literal["logits", "spans", "vectors"]  # `spans` has the logits of a start and an end, side by side.


DIVERGED = "Its training has diverged, or its file is damaged. Use an earlier checkpoint, or copy it again."


class NotFinite(UserError):
    """The fault is the model's, and not the input's."""


@dataclass(frozen=True)
class Description:
    """How a model takes its inputs, and what its outputs are called."""

    path: str
    metadata: ModelMetadata
    labels: list[str]
    problem_type: str | None  # As `transformers` names it.
    usual_length: int  # Where inputs are cut unless the user says otherwise.
    longest_input: int | None
    has_collapsed: bool


class Runtime(ABC):
    description: Description
    tokenizer: Tokenizer
    device: str
    most_tokens: int | None = None  # In one padded batch, where more would be slower.

    @property
    @abstractmethod
    def prompting(self) -> Prompting: ...

    @abstractmethod
    def outputs(self, rows: Sequence[Encoded], kind: OutputKind) -> Any:
        """Returns the output for one padded batch, as this runtime's kind of array."""

    def map(self, step: Callable[[Any], Any], batches: Sequence[Any]) -> Iterable[Any]:
        """Yields `step` of each batch, in their order."""
        return map(step, batches)

    def array(self, output: Any) -> NDArray[Any]:
        """Returns a part of an output as a NumPy array."""
        return np.asarray(output)
