"""The forms of the model's operators that are tuned for a CPU: products, dropout, the gate, rotation and attention.

Each computes what the plain form in another module does, which other devices and tracers run.

PyTorch gives fp32 products to MKL, which on AMD's CPUs is a quarter slower than the oneDNN that PyTorch also ships.
The choice goes by the vendor and not by a timing, so that a machine always rounds the same way.

Without bf16 instructions, PyTorch's bf16 products are 3 to 50 times slower than its fp32 ones. There they are
emulated: the same bf16 operands are multiplied in fp32, and the result is rounded to bf16.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .attention import (
    HIDDEN_SCORE,
    QKV,
    WHOLE,
    Attend,
    Window,
    bias_at,
    bias_matrix,
    heads_first,
    places_in_sequences,
    split_tokens,
    without_autocast,
)


def _is_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as info:
            return "AuthenticAMD" in info.read(200)
    except OSError:
        return False


def _has_native_bf16() -> bool:
    """Asks the processor as well as oneDNN, which also says yes where it would emulate bf16 with AVX-512."""
    in_processor = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return in_processor and torch.ops.mkldnn._is_mkldnn_bf16_supported()


HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
USE_ONEDNN = HAS_ONEDNN and _is_amd()
NATIVE_BF16 = HAS_ONEDNN and hasattr(torch.cpu, "_is_avx512_bf16_supported") and _has_native_bf16()
# With a narrower weight, PyTorch's own bf16 product is a tenth faster, and up to four times as fast for a decoder.
_NARROWEST_FOR_ONEDNN_IN_BF16 = 512
_NARROWEST_FOR_ONEDNN_GRADIENT = 512  # With fewer inputs and outputs, the product does not repay its operand's copy.
_BAND_TILE = 32  # On a CPU, this many queries share their keys in a layer that has a window.
# In bf16 on a CPU, plain matrix products beat the fused kernel up to this length, and from this many scores a head.
_LONGEST_BY_PRODUCTS = 512
_FEWEST_SCORES_BY_PRODUCTS = 1 << 15


def is_traced() -> bool:
    """Returns whether a compiler or tracer is running. Those want plain operators, and do their own fusing."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def product_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype in which a linear layer would multiply `x`: autocast's, or else its own."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def has_cpu_form(x: Tensor) -> bool:
    """Returns whether `x` takes the operators that are tuned for a CPU, which exist for fp32 and for bf16."""
    return not is_traced() and x.device.type == "cpu" and product_dtype(x) in (torch.float32, torch.bfloat16)


# Matrix products.


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_onednn(x: Tensor, weight: Tensor | None = None) -> bool:
    # PyTorch's FLOP counter is a dispatch mode, and would not know oneDNN's operator.
    is_intercepted = _get_current_dispatch_mode() is not None
    is_wide = weight is not None and min(weight.shape) >= _NARROWEST_FOR_ONEDNN_IN_BF16
    is_faster = {torch.float32: USE_ONEDNN, torch.bfloat16: NATIVE_BF16 and is_wide}.get(x.dtype, False)
    return is_faster and x.is_cpu and x.numel() > 0 and not is_intercepted


def is_emulated(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.bfloat16 and not NATIVE_BF16


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`, outside autograd. A transposed `x` costs a copy, unlike a transposed `weight`."""
    if is_emulated(x):
        with torch.autocast("cpu", enabled=False):
            return product(x.float(), weight.float(), None if bias is None else bias.float()).bfloat16()
    return onednn_linear(x, weight, bias) if _suits_onednn(x, weight) else F.linear(x, weight, bias)


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Returns `grad.T @ x`, or a transposed view of its transpose."""
    if is_emulated(x):
        with torch.autocast("cpu", enabled=False):
            return (grad.float().T @ x.float()).bfloat16()
    inputs, outputs = x.shape[1], grad.shape[1]
    if x.dtype == torch.float32 and _suits_onednn(x) and max(inputs, outputs) >= _NARROWEST_FOR_ONEDNN_GRADIENT:
        # oneDNN's operator copies its first operand, so that is the narrow one.
        return onednn_linear(x.T, grad.T).T if inputs < outputs else onednn_linear(grad.T, x.T)
    return grad.T @ x


class LayerGradient:
    """The gradient of a linear layer with many more outputs than inputs, summed in fp32 over chunks of rows."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []  # From the first chunk on, it holds the weight's gradient and the bias's.

    def add(self, x: Tensor, grad: Tensor) -> None:
        if self.sums and x.dtype == torch.float32 and not _suits_onednn(x):
            weight = self.sums[0].addmm_(grad.T, x)
        else:
            part = _weight_gradient(x, grad)
            weight = self.sums[0].add_(part) if self.sums else part.float()
        is_product_faster = grad.is_cpu and grad.dtype == torch.bfloat16 and NATIVE_BF16
        bias = (grad.new_ones(1, len(grad)) @ grad if is_product_faster else grad).sum(0).float()
        self.sums = [weight, self.sums[1].add_(bias) if self.sums else bias]


class _Linear(torch.autograd.Function):
    """Multiplies in the dtype of `x`. Autograd casts each gradient back to the dtype of its parameter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return product(x, weight, None if bias is None else bias.to(x.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if for_x else None,
            _weight_gradient(x, grad) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Does what `F.linear` does, and emulates bf16 on a CPU that lacks it."""
    if NATIVE_BF16 or not has_cpu_form(x) or product_dtype(x) != torch.bfloat16:
        return F.linear(x, weight, bias)
    # (..., inputs) -> (rows, inputs) -> (rows, outputs) -> (..., outputs)
    flat = _Linear.apply(x.bfloat16().reshape(-1, x.shape[-1]), weight, bias)
    return flat.view(*x.shape[:-1], len(weight))


def is_plain_linear(layer: nn.Module) -> bool:
    """Returns whether the layer's weights may be used directly. Adapters, quantizers and hooks need it to be called."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return type(layer) is nn.Linear and not any(hooks) and "forward" not in vars(layer)


def _may_bypass(layer: nn.Module, x: Tensor) -> bool:
    return has_cpu_form(x) and is_plain_linear(layer) and (layer.training or product_dtype(x) == torch.bfloat16)


def _fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if USE_ONEDNN or product_dtype(x) == torch.bfloat16:
        return _Linear.apply(x.to(product_dtype(x)), weight, bias)
    return F.linear(x, weight, bias)


def project(layer: Any, x: Tensor) -> Tensor:
    """Returns `layer(x)` for flat tokens, by the fastest product that this machine has."""
    if not _may_bypass(layer, x):
        return layer(x)
    return _fastest_linear(x, layer.weight, layer.bias)


def may_reorder_in_fp32(layer: nn.Module, x: Tensor) -> bool:
    return _may_bypass(layer, x) and product_dtype(x) == torch.float32


def project_halves(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Returns `layer(x).chunk(2, dim=1)` for a layer without bias. On a CPU each half is contiguous, as GELU needs."""
    if not _may_bypass(layer, x):
        return layer(x).chunk(2, dim=1)
    x = x.to(product_dtype(x))
    return tuple(_Linear.apply(x, half, None) for half in layer.weight.to(x.dtype).chunk(2))


# Dropout and the gated unit.


def _random_integers(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns integers in the shape of `like`, uniform over the whole range of a small integer dtype.

    PyTorch's CPU dropout draws a random double per element on one thread. Cutting up 64-bit draws is many times faster.
    """
    draw_count = -(-like.numel() * dtype.itemsize // 8)
    draws = torch.empty(draw_count, dtype=torch.int64).random_(-(2**63), None)
    return draws.view(dtype)[: like.numel()].view(like.shape)


def _dropout_mask(like: Tensor, p: float) -> Tensor:
    """Returns a mask that is 0 with probability `p`, and elsewhere the scale that keeps the mean.

    Each element is kept if a 16-bit draw reaches a threshold, so `p` is rounded to a multiple of 2^-16. A bf16 step is
    so short that it pays to draw only the high byte for each element, and the low byte once for each row.
    """
    dropped = min(round(p * 65536), 65535)
    threshold: Any  # It is a tensor with a value for each row, or one integer.
    if like.dtype == torch.bfloat16 and dropped <= 65536 - 256:
        draws = _random_integers(like, torch.int8)
        low_bytes = torch.randint(256, (*like.shape[:-1], 1))
        threshold = ((dropped + low_bytes) // 256 - 128).to(torch.int8)
    else:
        draws = _random_integers(like, torch.int16)
        threshold = dropped - 32768
    return torch.ge(draws, threshold, out=draws).to(like.dtype).mul_(65536 / (65536 - dropped))


def fast_dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    return x * _dropout_mask(x, p) if has_cpu_form(x) else F.dropout(x, p)


class GatedUnit(torch.autograd.Function):
    """Saves one tensor less for the backward pass than autograd would, by folding dropout's mask into both factors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor, p: float) -> Tensor:
        active = F.gelu(gate)
        masked_value = value
        if p > 0:
            mask = _dropout_mask(gate, p)
            active.mul_(mask)
            masked_value = mask.mul_(value)
        ctx.save_for_backward(gate, active, masked_value)
        return active * value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, active, masked_value = ctx.saved_tensors
        grad_active = grad * masked_value
        grad_gate = torch.ops.aten.gelu_backward(grad_active, gate)
        return grad_gate, torch.mul(grad, active, out=grad_active), None


# Rotary positions.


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


def rotate_whole(qkv: Tensor, cos: Tensor, sin: Tensor) -> QKV:
    """Turns the queries and the keys of (tokens, 3, heads, size) in one pass over all three."""
    cos, sin = torch.stack([cos, cos, torch.ones_like(cos)], 1), torch.stack([sin, sin, torch.zeros_like(sin)], 1)
    return _Rotate.apply(qkv, cos, sin).unbind(1)


def _pairs_side_by_side(heads: int, size: int) -> Tensor:
    """Returns an order of the channels in which each pair of the queries and the keys is adjacent."""
    channels = torch.arange(3 * heads * size).view(3, heads, size)
    paired = channels[:2].unflatten(2, (2, -1)).mT.flatten(2)
    return torch.cat([paired, channels[2:]]).flatten()


def project_and_rotate_as_complex(layer: Any, x: Tensor, turns: Tensor, heads: int, size: int) -> QKV:
    """Projects `x`, and turns each pair of channels as one complex number, which is several times as fast.

    The channels of the queries and the keys then have another order, which does not change their dot products.
    It needs `may_reorder_in_fp32`.
    """
    order = _pairs_side_by_side(heads, size)
    bias = None if layer.bias is None else layer.bias.index_select(0, order)
    pairs = _fastest_linear(x, layer.weight.index_select(0, order), bias).view(-1, 3, heads, size // 2, 2)
    return torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(3).unbind(1)


# Attention. On a CPU, arithmetic on padding costs more than extra calls do.


def attention_by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """Computes attention with plain matrix products. All are (rows, heads, length, size)."""
    scores = q.contiguous() * q.shape[-1] ** -0.5 @ k.contiguous().mT
    return fast_dropout((scores if bias is None else scores.add_(bias)).softmax(-1), dropout) @ v.contiguous()


def _on_rows(qkv: QKV, rows: int, bias: Callable[[torch.dtype], Tensor | None], dropout: float) -> Tensor:
    """Attends within each of `rows` equal runs of the tokens. `bias` gives the bias in a dtype.

    A CPU's fused kernel is slow in bf16. Plain bf16 products are three times as fast, but keep the attention matrix,
    and each new shape costs a compilation. Long sequences and small groups therefore take the fused kernel in fp32.
    That kernel has no dropout, and PyTorch's stand-in for it draws its mask slowly.
    """
    queries, keys, dtype = len(qkv[0]), len(qkv[1]) // rows, qkv[0].dtype
    is_cpu_bf16 = qkv[0].is_cpu and dtype == torch.bfloat16
    suits_products = keys <= _LONGEST_BY_PRODUCTS and queries * keys >= _FEWEST_SCORES_BY_PRODUCTS
    with without_autocast(qkv[0]):
        if is_cpu_bf16 and suits_products and not is_emulated(qkv[0]):
            q, k, v = heads_first(qkv, rows)
            context = attention_by_products(q, k, v, bias(dtype), dropout)
        else:
            q, k, v = heads_first([part.float() for part in qkv] if is_cpu_bf16 else qkv, rows)
            attention = attention_by_products if dropout and has_cpu_form(q) else F.scaled_dot_product_attention
            context = attention(q, k, v, bias(q.dtype), dropout)
    return context.transpose(1, 2).flatten(0, 1).to(dtype)  # (rows, heads, length, size) -> (tokens, heads, size)


def sdpa_by_length(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Makes one call for each group of adjacent, equally long sequences, so it needs no padding."""
    groups = [(length, len(list(equal))) for length, equal in itertools.groupby(lengths)]
    group_tokens = [length * rows for length, rows in groups]

    @functools.cache
    def longest_bias(dtype: torch.dtype) -> Tensor:
        return bias_matrix(max(lengths), slopes, window).to(dtype)

    def bias(length: int, dtype: torch.dtype) -> Tensor | None:
        return longest_bias(dtype)[:, :, :length, :length] if slopes.numel() or window != WHOLE else None

    def attend(qkv: QKV, dropout: float) -> Tensor:
        contexts = [
            _on_rows(group, rows, functools.partial(bias, length), dropout)
            for (length, rows), group in zip(groups, split_tokens(qkv, group_tokens), strict=True)
        ]
        return contexts[0] if len(contexts) == 1 else torch.cat(contexts)

    return attend


def sdpa_banded(lengths: Sequence[int], slopes: Tensor, window: Window) -> Attend:
    """Cuts all tokens into tiles, each of which sees its own keys and a window's worth to each side. It is one call."""
    assert window.left is not None and window.right is not None
    tokens, device = sum(lengths), slopes.device
    tiles = -(-tokens // _BAND_TILE)
    starts = _BAND_TILE * torch.arange(tiles, device=device)[:, None]
    queries = (starts + torch.arange(_BAND_TILE, device=device)).clamp(max=tokens - 1)  # (tiles, tile)
    keys = starts + torch.arange(-window.left, _BAND_TILE + window.right, device=device)  # (tiles, band)
    offsets = (keys[:, None] - queries[:, :, None])[:, None]  # (tiles, 1, tile, band)
    before, after = (count[queries][:, None, :, None] for count in places_in_sequences(lengths, device))
    bias = functools.cache(
        bias_at(offsets, slopes, window).masked_fill((offsets < -before) | (offsets > after), HIDDEN_SCORE).to
    )
    queries, keys = queries.flatten(), keys.clamp(0, tokens - 1).flatten()

    def attend(qkv: QKV, dropout: float) -> Tensor:
        q, k, v = qkv
        band = [k.index_select(0, keys), v.index_select(0, keys)]
        if tokens % _BAND_TILE:
            return _on_rows([q.index_select(0, queries), *band], tiles, bias, dropout)[:tokens]
        return _on_rows([q, *band], tiles, bias, dropout)

    return attend


def sdpa_on_cpu(lengths: Sequence[int], slopes: Tensor, window: Window) -> Attend:
    if window.left is not None and window.right is not None and window.left + _BAND_TILE + window.right < max(lengths):
        return sdpa_banded(lengths, slopes, window)
    return sdpa_by_length(lengths, slopes, window)
