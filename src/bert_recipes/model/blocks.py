"""One transformer block, in three parts: the opening that makes queries, keys and values, attention, and the tail.

Only attention needs to know the sequences' lengths, so one compiled graph of each other part serves any batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import QKV, Attend, with_any_rows
from .configuration import MosaicBertConfig
from .cpu import GatedUnit, fast_dropout, has_cpu_form, product_dtype, project, project_halves
from .positions import FlatNeighbours, Neighbours, Rotation, rotated_qkv

Rate = float | Tensor  # A dropout rate. Given as a tensor, it can change without a new compiled graph.


def dropout(x: Tensor, p: Rate) -> Tensor:
    if isinstance(p, Tensor):
        return (x.float() * (torch.rand_like(x, dtype=torch.float32) >= p) / (1 - p)).to(x.dtype)
    return fast_dropout(x, p)


def gated_unit(gate: Tensor, value: Tensor, p: Rate) -> Tensor:
    """Returns `dropout(gelu(gate) * value)`."""
    return GatedUnit.apply(gate, value, p) if has_cpu_form(gate) else dropout(F.gelu(gate) * value, p)


class LowPrecisionLayerNorm(nn.LayerNorm):
    """LayerNorm in autocast's low precision. Autocast itself would run it in fp32, which doubles its memory traffic.

    On a CPU it does run in fp32. The bf16 kernel there sums its gradients in bf16, and is off by a third on 8,192 rows.
    So it does in a pre-norm model, whose residual stream may grow beyond the range of fp16.
    """

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config.hidden_size, eps=config.layer_norm_eps, bias=config.use_bias)
        self._keeps_precision = config.pre_norm

    def forward(self, x: Tensor) -> Tensor:
        dtype = product_dtype(x)
        if self._keeps_precision or (x.is_cpu and dtype == torch.bfloat16):
            dtype = self.weight.dtype
        if dtype == self.weight.dtype:
            return super().forward(x.to(dtype))
        with torch.autocast(x.device.type, enabled=False):
            weight = self.weight.to(dtype)
            bias = None if self.bias is None else self.bias.to(dtype)
            return F.layer_norm(x.to(dtype), self.normalized_shape, weight, bias, self.eps)


def _added(stream: Tensor, update: Tensor) -> Tensor:
    """Without the cast, torch 2.7's compiler joins a bf16 product and an fp32 sum into one call, which then fails."""
    return stream + update.to(torch.promote_types(stream.dtype, update.dtype))


class NeighbourMixing(nn.Module):
    """Lets one attention layer match a pair of adjacent tokens, which otherwise takes two layers."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.left = nn.Parameter(torch.zeros(config.hidden_size))
        self.right = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        x = x.to(product_dtype(x))
        left, right = neighbours.of(x)
        return x.addcmul(left, self.left.to(x.dtype)).addcmul(right, self.right.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, config: MosaicBertConfig, is_input_normalized: bool) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.norm = LowPrecisionLayerNorm(config) if config.pre_norm and not is_input_normalized else None
        self.mixing = NeighbourMixing(config) if config.neighbour_mixing else None
        self.self = nn.ModuleDict({"Wqkv": nn.Linear(width, 3 * width, config.use_bias)})
        self.output = nn.ModuleDict({"dense": nn.Linear(width, width, config.use_bias)})
        if not config.pre_norm:
            self.output["LayerNorm"] = LowPrecisionLayerNorm(config)

    def qkv(self, x: Tensor, rotation: Rotation | None, neighbours: Neighbours | None) -> QKV:
        """Returns the queries, keys and values, each (tokens, heads, size)."""
        if self.norm is not None:
            x = self.norm(x)
        if self.mixing is not None:
            x = self.mixing(x, neighbours)
        heads = self.config.num_attention_heads
        if rotation is not None:
            return rotated_qkv(self.self["Wqkv"], x, rotation, heads)
        return project(self.self["Wqkv"], x).reshape(-1, 3, heads, self.config.hidden_size // heads).unbind(1)

    def forward(self, x: Tensor, context: Tensor, rate: Rate) -> Tensor:
        """Projects what each token has gathered from its sequence, and adds it to the residual stream `x`."""
        x = _added(x, dropout(project(self.output["dense"], context), rate))
        return x if self.config.pre_norm else self.output["LayerNorm"](x)


class GatedMlp(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.gated_layers = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.wo = nn.Linear(config.intermediate_size, config.hidden_size, config.use_bias)
        self.layernorm = LowPrecisionLayerNorm(config)

    def forward(self, x: Tensor, rate: Rate) -> Tensor:
        gate, value = project_halves(self.gated_layers, self.layernorm(x) if self.pre_norm else x)
        x = _added(x, project(self.wo, gated_unit(gate, value, rate)))
        return x if self.pre_norm else self.layernorm(x)


def _opening(block: "Block", x: Tensor, rotation: Rotation | None, neighbours: Neighbours | None) -> QKV:
    return block.attention.qkv(x, rotation, neighbours)


def _tail(block: "Block", x: Tensor, context: Tensor, rate: Rate) -> Tensor:
    return block.mlp(block.attention(x, context, rate), rate)


class Parts(NamedTuple):
    """The opening and the tail, plain or compiled. One pair serves all blocks."""

    opening: Callable[["Block", Tensor, Rotation | None, Neighbours | None], QKV]
    tail: Callable[["Block", Tensor, Tensor, Rate], Tensor]


PLAIN_PARTS = Parts(_opening, _tail)


def compile_parts(config: MosaicBertConfig) -> Parts:
    compiled_opening = torch.compile(_opening, fullgraph=True)
    compiled_tail = torch.compile(_tail, fullgraph=True)

    def opening(block: "Block", x: Tensor, rotation: Rotation | None, neighbours: Neighbours | None) -> QKV:
        if isinstance(neighbours, FlatNeighbours):
            neighbours = FlatNeighbours(*map(with_any_rows, neighbours))
        rotation = None if rotation is None else Rotation(with_any_rows(rotation.cos), with_any_rows(rotation.sin))
        return compiled_opening(block, with_any_rows(x), rotation, neighbours)

    def tail(block: "Block", x: Tensor, context: Tensor, rate: Rate) -> Tensor:
        return compiled_tail(block, with_any_rows(x), with_any_rows(context), rate)

    has_anything_to_fuse = config.pre_norm or config.neighbour_mixing or config.rope_theta
    return Parts(opening if has_anything_to_fuse else _opening, tail)


class AttentionContext(NamedTuple):
    """All that a block knows of the sequences in a batch."""

    attend: Attend
    rotation: Rotation | None
    neighbours: Neighbours | None


class Block(nn.Module):
    def __init__(self, config: MosaicBertConfig, is_input_normalized: bool = False) -> None:
        super().__init__()
        self.attention = Attention(config, is_input_normalized)
        self.mlp = GatedMlp(config)

    def forward(
        self, x: Tensor, context: AttentionContext, positions: Tensor | None, parts: Parts, rate: Rate
    ) -> Tensor:
        """With `positions`, attention still sees all tokens, but only those rows are computed further and returned."""
        qkv = parts.opening(self, x, context.rotation, context.neighbours)
        attention_rate = self.attention.config.attention_probs_dropout_prob if self.training else 0.0
        attended = context.attend(qkv, attention_rate).flatten(1)  # (tokens, heads, size) -> (tokens, hidden)
        if positions is not None:
            x = x.index_select(0, positions)
            attended = attended.index_select(0, positions)
        return parts.tail(self, x, attended, rate)
