"""What a task minimises and measures, and the models that it needs for that."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bert_recipes.data.batch import Batch, Samples
from bert_recipes.encoders.interface import Encoder, adapt_to_cpu_bf16, autocast
from bert_recipes.encoders.used_rows import UsedRows
from bert_recipes.errors import UserError
from bert_recipes.model.modeling import IGNORED_LABEL

if TYPE_CHECKING:
    from torchmetrics import Metric

Self = TypeVar("Self", bound="Objective")

_CPU = torch.device("cpu")


class Objective(nn.Module, ABC):
    """The loss and the evaluation of a task.

    A subclass may hold further models as attributes. By default each is trained and saved, but not exported.
    """

    frozen: ClassVar[tuple[str, ...]] = ()  # Attributes that are not trained, and that stay in evaluation mode.
    unsaved: ClassVar[tuple[str, ...]] = ()  # Frozen attributes that are left out of checkpoints.
    exported: ClassVar[tuple[str, ...]] = ()  # Attributes that an export holds in extras.safetensors.

    encoder: Encoder

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        # Checkpoints name the weights `model.*`, so the model is the submodule here, and not the encoder around it.
        self.model = encoder.model
        vars(self)["encoder"] = encoder
        self._dtype_on_cpu = torch.float32

    # What a subclass defines.

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Returns the mean loss over the targets of a microbatch. The trainer weights it by their number."""

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        """Returns sums over the targets, `loss` among them. Each is reported as a mean over all evaluation targets.

        If there are `metrics`, it also returns the `predictions` and `targets` that those are updated with.
        """
        return {"loss": self.loss(batch) * batch.target_count}

    def metrics(self) -> "dict[str, Metric]":
        """Returns the metrics that are no plain means, such as an F1 score."""
        return {}

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        """Splits a rank's batch into microbatches of at most `rows` samples."""
        return batch.split(rows)

    def probe_batch(self, length: int) -> Batch:
        """Returns a made-up batch with one short sequence, on which the objective is examined before training."""
        labels = np.full(length, IGNORED_LABEL)
        labels[0] = 0
        return Batch(np.full(length, 1), labels, [length])

    def fix_shapes(self, training: bool, rows: int, data: Samples, cores: int) -> None:
        """Gives all microbatches of training, or of evaluation, one shape. A TPU compiles a program for each shape."""
        raise UserError("This task does not run on a TPU. Pass device=cpu or device=gpu.")

    # What the trainer calls.

    def forward(self, batch: Batch) -> Tensor:
        with autocast(_CPU, self._dtype_on_cpu):
            loss = self.loss(batch)
        # A mean over no targets is NaN. Such a microbatch has no weight, but must still join in the gradient sum.
        return loss if batch.target_count else loss.nan_to_num()

    def evaluation_forward(self, batch: Batch) -> dict[str, Tensor]:
        with autocast(_CPU, self._dtype_on_cpu):
            return self.evaluate(batch)

    def compute_on_cpu_in(self, dtype: torch.dtype) -> None:
        """Sets the precision on a CPU. On other devices, Composer does that."""
        self._dtype_on_cpu = dtype
        if dtype != torch.bfloat16:
            return
        for part in (self.encoder, *(child for child in self.children() if child is not self.model)):
            if isinstance(part, Encoder):
                part.prepare_cpu_bf16()
            else:
                adapt_to_cpu_bf16(part)

    def train(self: Self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen:
            if isinstance(part := getattr(self, name), nn.Module):
                part.eval()
        return self

    def to(self: Self, *arguments: Any, **options: Any) -> Self:
        """Keeps tied parameters tied. A move to XLA makes new parameters, and would untie them."""
        first_names: dict[Tensor, str] = {}
        named = self.named_parameters(remove_duplicate=False)
        ties = {name: first_names.setdefault(parameter, name) for name, parameter in named}
        super().to(*arguments, **options)
        for name, source in ties.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, self.get_parameter(source))
        return self

    def is_saved(self, key: str) -> bool:
        return key.partition(".")[0] not in self.unsaved

    def saved_weights(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.state_dict().items() if self.is_saved(key)}

    def _whole_tables(self) -> dict[Tensor, Tensor]:
        """Returns for each parameter that has some rows of an embedding table, that table."""
        return {module.weight: module.table for module in self.modules() if isinstance(module, UsedRows)}

    def saved_parameters(self) -> list[Tensor]:
        tables = self._whole_tables()
        return [tables.get(parameter, parameter) for name, parameter in self.named_parameters() if self.is_saved(name)]

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self._whole_tables().values()))
