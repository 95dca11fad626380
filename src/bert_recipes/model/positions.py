"""What a token learns of its place outside attention's bias: its rotation, and its two neighbours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention import QKV, offsets_on_grid, places_in_sequences
from .layouts import Rows
from .products import has_cpu_form, may_reorder_in_fp32, project, project_reordered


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


def _turned_whole(qkv: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Turns the values too, by no angle. On a CPU, that is twice as fast as working on strided parts."""
    first, second = qkv.chunk(2, dim=-1)
    return (qkv * cos).addcmul_(torch.cat([second, first], -1), sin, value=direction)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation. Autograd would make several copies on the way."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned_whole(qkv, cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned_whole(grad.contiguous(), cos, sin, -1), None, None


def rotate(qkv: Tensor, rotation: Rotation) -> QKV:
    """Turns the queries and the keys of (tokens, 3, heads, size)."""
    cos, sin = rotation.cos.to(qkv.dtype), rotation.sin.to(qkv.dtype)
    if has_cpu_form(qkv):
        cos, sin = torch.stack([cos, cos, torch.ones_like(cos)], 1), torch.stack([sin, sin, torch.zeros_like(sin)], 1)
        return _Rotate.apply(qkv, cos, sin).unbind(1)
    q, k, v = qkv.unbind(1)
    return _turned(q, cos, sin), _turned(k, cos, sin), v


def _pairs_side_by_side(heads: int, size: int) -> Tensor:
    """Returns an order of the channels in which each pair of the queries and the keys is adjacent."""
    channels = torch.arange(3 * heads * size).view(3, heads, size)
    paired = channels[:2].unflatten(2, (2, -1)).mT.flatten(2)
    return torch.cat([paired, channels[2:]]).flatten()


def rotated_qkv(layer: nn.Module, x: Tensor, rotation: Rotation, heads: int) -> QKV:
    """Projects `x` to the queries, keys and values, and turns the first two.

    On a CPU in fp32, a pair is turned as one complex number, which is several times as fast.
    The channels of the queries and the keys then have another order, which does not change their dot products.
    """
    size = rotation.cos.shape[-1]
    if rotation.turns is None or not may_reorder_in_fp32(layer, x):
        return rotate(project(layer, x).reshape(-1, 3, heads, size), rotation)
    pairs = project_reordered(layer, x, _pairs_side_by_side(heads, size)).view(-1, 3, heads, size // 2, 2)
    return torch.view_as_real(torch.view_as_complex(pairs) * rotation.turns).flatten(3).unbind(1)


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
