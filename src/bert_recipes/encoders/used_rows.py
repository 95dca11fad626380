"""An embedding table that trains only the rows of the tokens that the training data has.

Most of a multilingual model is rows that one data set never reads. Their gradient is 0, yet the backward pass, the
sum across ranks, clipping and the optimizer would all go through them at every step. Here they stay exactly as they
were, without weight decay, and the optimizer keeps no moments for them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from bert_recipes.data.batch import Request, Samples

_SAMPLES_AT_ONCE = 4096


class UsedRows(nn.Embedding):
    """`weight` has the rows of `ids`. The module looks up any token, and its state dict has the whole table.

    `table` is no buffer, since DistributedDataParallel would send a buffer to all ranks at every step.
    """

    def __init__(self, whole: nn.Embedding, ids: NDArray[np.int64]) -> None:
        table, trained = whole.weight.detach(), torch.from_numpy(ids[ids != whole.padding_idx])
        super().__init__(len(trained), whole.embedding_dim, _weight=table[trained])
        self.table = table
        self._ids = trained  # It stays on the host.
        self._slots = torch.full((len(table),), -1).index_copy_(0, trained, torch.arange(len(trained)))

    def forward(self, input: Tensor) -> Tensor:
        slots = self._slots[input]
        trained = F.embedding(slots.clamp(min=0), self.weight)
        return torch.where(slots[..., None] >= 0, trained, F.embedding(input, self.table))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "UsedRows":
        self.table, self._slots = fn(self.table), fn(self._slots)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Joins the rows on the host. A save must launch no kernel, which would wait for a rank that is gone."""
        destination[f"{prefix}weight"] = self.table.cpu().index_copy_(0, self._ids, self.weight.detach().cpu())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if (table := state_dict.get(f"{prefix}weight")) is not None and table.shape == self.table.shape:
            self.table.copy_(table)
            state_dict[f"{prefix}weight"] = table[self._ids]
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def used_tokens(samples: Samples) -> NDArray[np.int64]:
    """Returns the distinct token ids of data that is in memory, in ascending order."""
    numbers = range(samples.mix.size)
    parts = (numbers[first : first + _SAMPLES_AT_ONCE] for first in numbers[::_SAMPLES_AT_ONCE])
    return np.unique(np.concatenate([np.unique(samples.batch(Request([*part], 0, 0)).input_ids) for part in parts]))
