"""Where each token is: its place in a padded batch, its rotation, and its two neighbours.

The blocks work on flat tokens. A `Layout` converts between those and padded (batch, length, ...) tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .attention import QKV, offsets_on_grid, places_in_sequences, to_device
from .cpu import has_cpu_form, may_reorder_in_fp32, project, project_and_rotate_as_complex, rotate_whole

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


class Rotation(NamedTuple):
    """Rotary position embeddings (Su et al., 2021). Channel i of a head's first half pairs with i of its second."""

    cos: Tensor  # Both are (tokens, 1, size).
    sin: Tensor  # Its first half is negated.
    turns: Tensor | None = None  # For `rotated_qkv`, the same as complex numbers: (tokens, 3, 1, size / 2).


def rotation_of(rows: Rows, theta: float, size: int, dtype: torch.dtype, device: torch.device) -> Rotation:
    if isinstance(rows, Tensor):
        places = (rows.float().cumsum(1) - 1).flatten()
    else:
        places = torch.arange(max(rows), device=device, dtype=torch.float32)
    frequencies = 1 / theta ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)
    angles = places[:, None, None] * frequencies  # (places, 1, size / 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    tables = [torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)]
    if has_cpu_form(cos) and dtype == torch.float32:
        turn = torch.complex(cos, sin)
        tables.append(torch.stack([turn, turn, torch.ones_like(turn)], 1))  # The values stay as they are.
    if isinstance(rows, Tensor):
        return Rotation(*tables)
    place_of_token = places_in_sequences(rows, device)[0]
    return Rotation(*(table.index_select(0, place_of_token) for table in tables))


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([second, first], -1) * sin


def rotate(qkv: Tensor, rotation: Rotation) -> QKV:
    """Turns the queries and the keys of (tokens, 3, heads, size)."""
    cos, sin = rotation.cos.to(qkv.dtype), rotation.sin.to(qkv.dtype)
    if has_cpu_form(qkv):
        return rotate_whole(qkv, cos, sin)
    q, k, v = qkv.unbind(1)
    return _turned(q, cos, sin), _turned(k, cos, sin), v


def rotated_qkv(layer: nn.Module, x: Tensor, rotation: Rotation, heads: int) -> QKV:
    """Projects `x` to the queries, keys and values, and turns the first two."""
    size = rotation.cos.shape[-1]
    if rotation.turns is None or not may_reorder_in_fp32(layer, x):
        return rotate(project(layer, x).reshape(-1, 3, heads, size), rotation)
    return project_and_rotate_as_complex(layer, x, rotation.turns, heads, size)


class FlatNeighbours(NamedTuple):
    has_left: Tensor  # Both are (tokens, 1), and are 0 where a token has no such neighbour.
    has_right: Tensor

    def of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the states of each token's left and right neighbour, or zeros."""
        return x.roll(1, 0) * self.has_left, x.roll(-1, 0) * self.has_right


class GridNeighbours(NamedTuple):
    """Finds them by a product, which a tracer and a TPU both take, and which passes over padding anywhere."""

    is_left: Tensor  # Both are (rows, tokens, tokens), and are 1 where the last axis is that neighbour.
    is_right: Tensor

    def of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        grid = x.reshape(self.is_left.shape[0], self.is_left.shape[1], x.shape[1])
        return (self.is_left.to(x.dtype) @ grid).flatten(0, 1), (self.is_right.to(x.dtype) @ grid).flatten(0, 1)


Neighbours = FlatNeighbours | GridNeighbours


def neighbours_of(rows: Rows, is_causal: bool, dtype: torch.dtype, device: torch.device) -> Neighbours:
    """A causal pass has no right neighbours. Their weights then get a gradient of zero, which DDP needs."""
    right_weight = 0.0 if is_causal else 1.0
    if isinstance(rows, Tensor):
        offsets = offsets_on_grid(rows)
        is_left, is_right = (((offsets == side) & rows[:, None]).to(dtype) for side in (-1, 1))
        return GridNeighbours(is_left, is_right * right_weight)
    has_left, has_right = ((count > 0)[:, None].to(dtype) for count in places_in_sequences(rows, device))
    return FlatNeighbours(has_left, has_right * right_weight)
