"""The two ways between (batch, length, ...) and the flat tokens that the blocks work on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import to_device

# What the blocks know of the sequences: their lengths, or with padding kept, which places of the grid are real.
Rows = Sequence[int] | Tensor


class Unpadding:
    """Drops the padding. Rows go longest first, so equal lengths are adjacent."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self.shape, self._device, real = real.shape, device, real.cpu()
        self._lengths, self._order = real.sum(1).sort(descending=True, stable=True)
        self.rows: Rows = [length for length in self._lengths.tolist() if length]
        if not self.rows:
            raise ValueError("attention_mask is 0 everywhere, so there is nothing to encode.")
        self._index = to_device(torch.arange(real.numel()).view(self.shape)[self._order][real[self._order]], device)

    def flatten(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._index)

    def restore(self, flat: Tensor) -> Tensor:
        """Padding comes back as zeros."""
        padded = flat.new_zeros(self.shape[0] * self.shape[1], flat.shape[1])
        return padded.index_copy_(0, self._index, flat).unflatten(0, self.shape)

    def first_tokens(self) -> Tensor:
        """Where each row begins among the flat tokens."""
        starts = (self._lengths.cumsum(0) - self._lengths).clamp(max=len(self._index) - 1)
        return to_device(starts[self._order.argsort()], self._device)


class Grid:
    """Keeps the padding, for tracers and for XLA, which cannot follow shapes that depend on values."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self.rows = real.to(device)

    def flatten(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def restore(self, flat: Tensor) -> Tensor:
        return flat.reshape(self.rows.shape[0], self.rows.shape[1], flat.shape[1]) * self.rows[:, :, None]

    def first_tokens(self) -> Tensor:
        count, length = self.rows.shape
        return torch.arange(count, device=self.rows.device) * length + self.rows.int().argmax(1)


Layout = Unpadding | Grid


def layout_of(tokens: Tensor, attention_mask: Tensor | None) -> Layout:
    """`tokens` are ids or embeddings."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    if attention_mask is None:
        real = torch.ones(tokens.shape[:2], dtype=torch.bool)
    elif not is_traced and attention_mask.shape != tokens.shape[:2]:
        shapes = tuple(attention_mask.shape), tuple(tokens.shape[:2])
        raise ValueError(f"attention_mask has shape {shapes[0]}, but the input has {shapes[1]}.")
    else:
        real = attention_mask != 0
    return (Grid if is_traced or tokens.device.type == "xla" else Unpadding)(real, tokens.device)
