"""Converts between padded (batch, length, ...) tensors and the flat tokens that the blocks work on, in two ways."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import to_device

# What the blocks know of the sequences: their lengths or, where padding is kept, a (batch, length) mask of real tokens.
Rows = Sequence[int] | Tensor


class Unpadding:
    """Drops the padding. Rows go longest first, so equal lengths are adjacent."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        real = real.cpu()
        self.shape = real.shape
        self._device = device
        self._lengths, self._order = real.sum(1).sort(descending=True, stable=True)
        self.rows: Rows = [length for length in self._lengths.tolist() if length]
        if not self.rows:
            raise ValueError("attention_mask is 0 everywhere, so there is nothing to encode.")
        slots = torch.arange(real.numel()).view(self.shape)  # (batch, length)
        self._index = to_device(slots[self._order][real[self._order]], device)  # Each real token's slot in the grid.

    def flatten(self, padded: Tensor) -> Tensor:
        """Turns (batch, length, ...) into (tokens, ...)."""
        return padded.flatten(0, 1).index_select(0, self._index)

    def restore(self, flat: Tensor) -> Tensor:
        """Turns (tokens, hidden) into (batch, length, hidden), with zeros at the padding."""
        padded = flat.new_zeros(self.shape[0] * self.shape[1], flat.shape[1])
        return padded.index_copy_(0, self._index, flat).unflatten(0, self.shape)

    def first_tokens(self) -> Tensor:
        """Returns the index of each row's first token among the flat tokens, in the batch's own order of rows."""
        starts = (self._lengths.cumsum(0) - self._lengths).clamp(max=len(self._index) - 1)
        return to_device(starts[self._order.argsort()], self._device)

    def counts(self) -> Tensor:
        """Returns each row's number of tokens."""
        return to_device(self._lengths[self._order.argsort()], self._device)


class Grid:
    """Keeps the padding, for tracers and for XLA, which cannot follow shapes that depend on values."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self.rows = real.to(device)

    def flatten(self, padded: Tensor) -> Tensor:
        """Turns (batch, length, ...) into (batch * length, ...)."""
        return padded.flatten(0, 1)

    def restore(self, flat: Tensor) -> Tensor:
        """Turns (batch * length, hidden) into (batch, length, hidden), with zeros at the padding."""
        return flat.reshape(self.rows.shape[0], self.rows.shape[1], flat.shape[1]) * self.rows[:, :, None]

    def first_tokens(self) -> Tensor:
        count, length = self.rows.shape
        return torch.arange(count, device=self.rows.device) * length + self.rows.int().argmax(1)

    def counts(self) -> Tensor:
        return self.rows.int().sum(1)


Layout = Unpadding | Grid


def layout_of(tokens: Tensor, attention_mask: Tensor | None) -> Layout:
    """Chooses the layout for a batch. `tokens` may be ids or embeddings."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    if attention_mask is None:
        real = torch.ones(tokens.shape[:2], dtype=torch.bool)
    elif not is_traced and attention_mask.shape != tokens.shape[:2]:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but the input has {tuple(tokens.shape[:2])}."
        )
    else:
        real = attention_mask != 0
    if is_traced or tokens.device.type == "xla":
        return Grid(real, tokens.device)
    return Unpadding(real, tokens.device)
