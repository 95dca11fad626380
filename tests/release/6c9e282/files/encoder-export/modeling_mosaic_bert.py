"""MosaicBERT: the modules of bert_recipes.model, joined."""

from .configuration_mosaic_bert import MosaicBertConfig

"""Matrix products for training on a CPU.

PyTorch gives fp32 products to MKL, which on AMD's CPUs is a quarter slower than the oneDNN that PyTorch also ships.
The choice goes by the vendor and not by a timing, so that a machine always rounds the same way.

Without bf16 instructions, PyTorch's bf16 products are 3 to 50 times slower than its fp32 ones. There they are
emulated: the same bf16 operands are multiplied in fp32, and the result is rounded to bf16.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode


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
    """Returns `grad.T @ x`. oneDNN's operator would have to copy `grad`, and would then be no faster."""
    if is_emulated(x):
        with torch.autocast("cpu", enabled=False):
            return (grad.float().T @ x.float()).bfloat16()
    return grad.T @ x


class LayerGradient:
    """The gradient of a linear layer with many more outputs than inputs, summed in fp32 over chunks of rows."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []  # From the first chunk on, it holds the weight's gradient and the bias's.

    def add(self, x: Tensor, grad: Tensor) -> None:
        is_fp32 = x.dtype == torch.float32
        if self._sums and is_fp32 and not _suits_onednn(x):
            weight = self._sums[0].addmm_(grad.T, x)
        else:
            # oneDNN computes the transpose, so that the matrix it has to copy is the small one.
            part = onednn_linear(x.T, grad.T).T if is_fp32 and _suits_onednn(x) else _weight_gradient(x, grad)
            weight = self._sums[0].add_(part) if self._sums else part.float()
        bias = grad.sum(0).float()
        self._sums = [weight, self._sums[1].add_(bias) if self._sums else bias]

    def of_weight_and_bias(self) -> list[Tensor]:
        return [part.contiguous() for part in self._sums]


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


def project_reordered(layer: Any, x: Tensor, order: Tensor) -> Tensor:
    """Returns `layer(x)[:, order]`, by reordering the weights. It needs `may_reorder_in_fp32`."""
    bias = None if layer.bias is None else layer.bias.index_select(0, order)
    return _fastest_linear(x, layer.weight.index_select(0, order), bias)


def project_halves(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Returns `layer(x).chunk(2, dim=1)` for a layer without bias. On a CPU each half is contiguous, as GELU needs."""
    if not _may_bypass(layer, x):
        return layer(x).chunk(2, dim=1)
    x = x.to(product_dtype(x))
    return tuple(_Linear.apply(x, half, None) for half in layer.weight.to(x.dtype).chunk(2))


"""Dropout, the gated unit and the decoder's loss, each with a plain form and a faster one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


Rate = float | Tensor  # A dropout rate. Given as a tensor, it can change without a new compiled graph.

ROWS_PER_CHUNK = 384  # The rows of logits that a CPU computes at once in fp32. In bf16 it takes twice as many.
LOGITS_PER_GPU_CHUNK = 1 << 27
_FEWEST_GPU_ROWS = 2048  # Each chunk adds to the whole table's gradient, which fewer rows would not repay.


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


def dropout(x: Tensor, p: Rate) -> Tensor:
    if isinstance(p, Tensor):
        return (x.float() * (torch.rand_like(x, dtype=torch.float32) >= p) / (1 - p)).to(x.dtype)
    if p == 0:
        return x
    return x * _dropout_mask(x, p) if has_cpu_form(x) else F.dropout(x, p)


class _GatedUnit(torch.autograd.Function):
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


def gated_unit(gate: Tensor, value: Tensor, p: Rate) -> Tensor:
    """Returns `dropout(gelu(gate) * value)`."""
    return _GatedUnit.apply(gate, value, p) if has_cpu_form(gate) else dropout(F.gelu(gate) * value, p)


def rows_per_chunk(states: Tensor, vocab: int) -> int:
    """Returns how many rows of logits the decoder's loss computes at once."""
    if has_cpu_form(states):
        return ROWS_PER_CHUNK * 4 // states.element_size()
    return max(LOGITS_PER_GPU_CHUNK // vocab, _FEWEST_GPU_ROWS)


def _loss_and_probabilities(logits: Tensor, targets: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the summed cross-entropy, and the softmax. On a CPU the softmax overwrites the logits."""
    out = logits if logits.is_cpu else torch.empty_like(logits)
    if logits.dtype == torch.float32:
        loss = -torch.log_softmax(logits, 1, out=out)[targets].sum()
        return loss, out.exp_()
    # The kernel works in fp32 and rounds once. In 16 bits, a probability keeps more digits than its logarithm would.
    smallest = 2**-24 if logits.dtype == torch.float16 else 2**-126  # It keeps the logarithm finite.
    return -torch.softmax(logits, 1, out=out)[targets].float().clamp(min=smallest).log().sum(), out


class _DecoderLoss(torch.autograd.Function):
    """Works through the rows in chunks and takes the gradients on the way, so the logits never exist whole."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        weight = weight.to(states.dtype)
        bias = bias.to(states.dtype)
        loss = states.new_zeros((), dtype=torch.float32)
        grad_states = []
        grad_layer = LayerGradient()
        chunks = max(-(-len(states) // rows_per_chunk(states, len(weight))), 1)
        for chunk, ids in zip(states.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            # The targets are reached by indexing, since a CPU's `scatter_` would copy bf16 to fp32.
            target = (torch.arange(len(ids), device=ids.device), ids)
            chunk_loss, grad = _loss_and_probabilities(product(chunk, weight, bias), target)
            loss += chunk_loss
            grad[target] -= 1  # The gradient of the logits is the softmax minus the one-hot target.
            grad_states.append(product(grad, weight.T))
            grad_layer.add(chunk, grad)
            del grad  # This frees it before the next chunk's logits are made.
        ctx.save_for_backward(torch.cat(grad_states), *grad_layer.of_weight_and_bias())
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The product is taken in fp32, since `grad` carries fp16's loss scale, which may be too large for fp16.
        return *(saved.float() * grad for saved in ctx.saved_tensors), None


def without_padding_ids(scores: Tensor, vocab: int) -> Tensor:
    """Makes the ids from `vocab` on impossible, in a bias or in logits. Products are faster with them left in."""
    if vocab < scores.shape[-1]:  # The value is finite in fp16, and its exp() is 0.
        scores = F.pad(scores[..., :vocab], (0, scores.shape[-1] - vocab), value=-1e4)
    return scores


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """Returns the summed cross-entropy of `states @ weight.T + bias` over the first `vocab` ids."""
    dtype = product_dtype(states)
    has_fast_form = states.device.type in ("cpu", "cuda") and dtype != torch.float64 and not is_traced()
    if not (has_fast_form and torch.is_grad_enabled()):
        return F.cross_entropy(decoder_logits(states, weight, bias, vocab).float(), targets, reduction="sum")
    with torch.autocast(states.device.type, enabled=False):  # Autocast would make fp32 copies of the logits.
        return _DecoderLoss.apply(states.to(dtype), weight, without_padding_ids(bias, vocab), targets)


def decoder_logits(states: Tensor, weight: Tensor, bias: Tensor, vocab: int) -> Tensor:
    return linear(states, weight, without_padding_ids(bias, vocab))


"""Self-attention over flat tokens.

A back end is a function `(lengths, slopes, window) -> attend`. It is called once a forward pass for each window, and
builds its indices from host integers, so nothing waits for the device. Each block then calls `attend(qkv, dropout)`,
which takes (tokens, 3, heads, size) and gives (tokens, heads, size). A token attends to the part of its own sequence
that is within the window, with ALiBi's bias of `-slope * distance`.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class Window(NamedTuple):
    """How many tokens to its left and to its right a token sees. With 0 to the right, attention is causal."""

    left: int | None = None  # None sets no limit.
    right: int | None = None


WHOLE = Window()
Attend = Callable[[Tensor, float], Tensor]
Backend = Callable[[Sequence[int], Tensor, Window], Attend]

FLEX_BLOCK = 128  # FlexAttention works on square tiles of this many tokens a side.
_HIDDEN = -3e4  # It hides a key from the softmax, and is still finite in fp16.
# In bf16 on a CPU, plain matrix products beat the fused kernel up to this length, and from this many scores a head.
_LONGEST_BY_PRODUCTS = 512
_FEWEST_SCORES_BY_PRODUCTS = 1 << 15


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to `device` without waiting for the work that is queued there."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _published_slopes(heads: int) -> list[float]:
    """Returns 2^-1 ... 2^-8 for 8 heads. Heads beyond a power of two get the slopes in between."""
    power_of_two = 1 << (heads.bit_length() - 1)
    exponents = [i + 1.0 for i in range(power_of_two)] + [i + 0.5 for i in range(heads - power_of_two)]
    return [2 ** (-8 * exponent / power_of_two) for exponent in exponents]


def alibi_slopes(heads: int, device: torch.device, stated: Sequence[float] | None = None) -> Tensor:
    """Returns each head's slope. `stated` is the config's `alibi_slopes`."""
    if stated is None:
        slopes = _published_slopes(heads)
    elif len(stated) in (0, heads):
        slopes = [*stated] or [0.0] * heads
    else:
        first, last = stated
        slopes = [first * (last / first) ** (head / max(heads - 1, 1)) for head in range(heads)]
    return to_device(torch.tensor(slopes, dtype=torch.float32), device)


def _bias_at(offsets: Tensor, slopes: Tensor, window: Window) -> Tensor:
    """Turns each key's offset from its query, (rows, 1, queries, keys), into a bias for each head."""
    bias = -slopes.view(1, -1, 1, 1) * offsets.abs()
    if window.left is not None:
        bias = bias.masked_fill(offsets < -window.left, _HIDDEN)
    if window.right is not None:
        bias = bias.masked_fill(offsets > window.right, _HIDDEN)
    return bias


def _bias(length: int, slopes: Tensor, window: Window) -> Tensor:
    """Returns the bias, of shape (1, heads, length, length). A shorter sequence uses its top left corner."""
    position = torch.arange(length, device=slopes.device)
    return _bias_at((position - position[:, None])[None, None], slopes, window)


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if x.is_cpu or x.is_cuda else contextlib.nullcontext()


def _heads_first(qkv: Tensor) -> list[Tensor]:
    """Splits (rows, length, 3, heads, size) into q, k and v, each of shape (rows, heads, length, size)."""
    return [part.transpose(1, 2) for part in qkv.unbind(2)]


def textbook(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Computes attention by its definition, without dropout. The kernels are checked against this."""

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        contexts = []
        for sequence in qkv.split(list(lengths)):
            q, k, v = _heads_first(sequence[None])  # Each is (1, heads, length, size).
            scores = q @ k.mT / q.shape[-1] ** 0.5 + _bias(len(sequence), slopes, window)
            contexts.append((scores.softmax(-1) @ v)[0].transpose(0, 1))  # (length, heads, size)
        return torch.cat(contexts)

    return attend


def flash(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Calls FlashAttention's kernel for sequences of different lengths, which has ALiBi built in."""
    # transformers would take an import statement for a requirement of the exported model.
    kernel = importlib.import_module("flash_attn").flash_attn_varlen_qkvpacked_func
    boundaries = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), slopes.device)
    longest = max(lengths)
    options = {"window_size": tuple(-1 if side is None else side for side in window), "alibi_slopes": slopes}
    return lambda qkv, dropout: kernel(qkv, boundaries, longest, dropout_p=dropout, **options)


def _by_products(group: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """Computes attention with plain matrix products, and returns (rows, heads, length, size)."""
    # (rows, length, 3, heads, size) -> 3 x (rows, heads, length, size)
    q, k, v = group.permute(2, 0, 3, 1, 4).contiguous().unbind()
    scores = (q * q.shape[-1] ** -0.5 @ k.mT).add_(bias)
    return drop(scores.softmax(-1), dropout) @ v


def sdpa_by_length(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Makes one call for each group of adjacent, equally long sequences, so it needs no padding.

    A CPU's fused kernel is slow in bf16. Plain bf16 products are three times as fast, but keep the attention matrix,
    and each new shape costs a compilation. Long sequences and small groups therefore take the fused kernel in fp32.
    """
    groups = [(length, len(list(equal))) for length, equal in itertools.groupby(lengths)]
    group_tokens = [length * rows for length, rows in groups]
    bias = functools.cache(_bias(max(lengths), slopes, window).to)  # It is cast once, and not in each block.

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        is_cpu_bf16 = qkv.is_cpu and qkv.dtype == torch.bfloat16
        has_fast_products = is_cpu_bf16 and not is_emulated(qkv)
        contexts = []
        for (length, rows), flat in zip(groups, qkv.split(group_tokens), strict=True):
            group = flat.unflatten(0, (rows, length))  # (rows, length, 3, heads, size)
            suits_products = length <= _LONGEST_BY_PRODUCTS and rows * length**2 >= _FEWEST_SCORES_BY_PRODUCTS
            with _without_autocast(qkv):
                if has_fast_products and suits_products:
                    context = _by_products(group, bias(group.dtype)[:, :, :length, :length], dropout)
                else:
                    q, k, v = _heads_first(group.float() if is_cpu_bf16 else group)
                    context = F.scaled_dot_product_attention(q, k, v, bias(q.dtype)[:, :, :length, :length], dropout)
            # (rows, heads, length, size) -> (rows * length, heads, size)
            contexts.append(context.transpose(1, 2).flatten(0, 1).to(qkv.dtype))
        return contexts[0] if len(contexts) == 1 else torch.cat(contexts)

    return attend


def sdpa_padded(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Pads the sequences to one length and makes one call. Each row has its own bias, which also hides its padding."""
    rows = len(lengths)
    longest = -(-max(lengths) // 8) * 8  # Fused kernels want a multiple of 8.
    real = torch.arange(longest) < torch.tensor(lengths)[:, None]  # (rows, longest)
    # This is where each token lies in the flattened grid.
    slots = to_device(torch.cat([torch.arange(n) + row * longest for row, n in enumerate(lengths)]), slopes.device)

    @functools.cache
    def bias(dtype: torch.dtype) -> Tensor:
        """Returns the bias that all blocks share, of shape (rows, heads, longest, longest)."""
        is_real_key = to_device(real, slopes.device)[:, None, None]  # (rows, 1, 1, longest)
        return torch.where(is_real_key, _bias(longest, slopes, window).to(dtype), _HIDDEN)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        # (tokens, 3, heads, size) -> (rows * longest, 3, heads, size) -> 3 x (rows, heads, longest, size)
        grid = qkv.new_zeros(rows * longest, *qkv.shape[1:]).index_copy_(0, slots, qkv)
        q, k, v = _heads_first(grid.unflatten(0, (rows, longest)))
        context = F.scaled_dot_product_attention(q, k, v, bias(q.dtype), dropout)
        # (rows, heads, longest, size) -> (rows * longest, heads, size) -> (tokens, heads, size)
        return context.transpose(1, 2).flatten(0, 1).index_select(0, slots)

    return attend


def sdpa(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Uses PyTorch's `scaled_dot_product_attention`, which runs on any device."""
    # On a CPU, arithmetic on padding costs more than extra calls do. On a GPU it is the other way round.
    if slopes.device.type == "cpu":
        return sdpa_by_length(lengths, slopes, window)
    return sdpa_padded(lengths, slopes, window)


def offsets_on_grid(real: Tensor) -> Tensor:
    """Returns how far each key is to the right of each query: (rows, queries, keys). Padding takes up no distance."""
    position = real.float().cumsum(1)
    return position[:, None] - position[:, :, None]


def on_grid(real: Tensor, slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Attends over tokens that still have their padding. No shape depends on a value, so it can be traced.

    `real` is (rows, length), and is False at padding.
    """
    # The bias is (rows, heads, length, length).
    bias = _bias_at(offsets_on_grid(real)[:, None], slopes, window).masked_fill(~real[:, None, None], _HIDDEN)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        # (rows * length, 3, heads, size) -> 3 x (rows, heads, length, size)
        q, k, v = _heads_first(qkv.reshape(real.shape[0], real.shape[1], 3, qkv.shape[2], qkv.shape[3]))
        context = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), dropout)
        return context.transpose(1, 2).flatten(0, 1)  # (rows * length, heads, size)

    return attend


def places_in_sequences(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns for each token how many of its sequence come before it, and how many after it.

    They are worked out on `device`, since a GPU would stand idle while the host went through the tokens.
    """
    tokens = sum(lengths)
    counts = to_device(torch.tensor(lengths), device)
    owner = torch.repeat_interleave(counts, output_size=tokens)  # The sequence that each token belongs to.
    after = counts.cumsum(0)[owner] - 1 - torch.arange(tokens, device=device)
    return counts[owner] - 1 - after, after


def flex_block_mask(lengths: Sequence[int], device: torch.device, window: Window = WHOLE) -> "BlockMask":
    """Finds the tiles of the tokens x tokens matrix in which a query sees a key, without forming the matrix.

    Each query's range of keys is data, so one compiled kernel serves all lengths and windows.
    """
    from torch.nn.attention.flex_attention import BlockMask

    tokens = sum(lengths)
    tiles = -(-tokens // FLEX_BLOCK)
    before, after = places_in_sequences(lengths, device)
    queries, all_tiles = torch.arange(tokens, device=device), torch.arange(tiles, device=device)
    first_key = queries - (before if window.left is None else before.clamp(max=window.left))
    last_key = queries + (after if window.right is None else after.clamp(max=window.right))
    # A tile of queries needs the keys from its first query's first to its last query's last.
    tile_starts = all_tiles * FLEX_BLOCK
    tile_ends = (tile_starts + FLEX_BLOCK).clamp(max=tokens)
    first_key_tile = first_key[tile_starts] // FLEX_BLOCK
    key_tile_counts = last_key[tile_ends - 1] // FLEX_BLOCK - first_key_tile + 1  # (tiles,)
    key_tiles = (first_key_tile[:, None] + all_tiles) % tiles  # (tiles, tiles), with the needed ones first
    first, last = (F.pad(keys, (0, tiles * FLEX_BLOCK - tokens)) for keys in (first_key, last_key))
    return BlockMask.from_kv_blocks(
        key_tile_counts.int()[None, None],  # The two new axes are for the batch and the heads.
        key_tiles.int()[None, None],
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda batch, head, query, key: (first[query] <= key) & (key <= last[query]),
        seq_lengths=(tokens, tokens),
    )


def with_any_rows(x: Tensor) -> Tensor:
    """Marks `x` so that one compiled graph serves any number of rows, while its other sizes stay fixed.

    The result does not count as a view, since a view would tie the graph to the shape of its base tensor.
    """
    x = torch.ops.aten._unsafe_view(x.contiguous(), x.shape)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_static(x, [*range(1, x.ndim)])
    return x


def _flex_kernel(qkv: Tensor, slopes: Tensor, mask: "BlockMask") -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - slopes[head] * (query - key).abs()

    q, k, v = _heads_first(qkv[None])  # Each is (1, heads, tokens, size).
    context: Any = flex_attention(q, k, v, score_mod=alibi, block_mask=mask)
    return context[0].transpose(0, 1)  # (tokens, heads, size)


@functools.cache
def _compiled_flex_kernel() -> Callable[..., Tensor]:
    return torch.compile(_flex_kernel, dynamic=True, fullgraph=True)


def flex(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Treats all tokens as one long sequence, masked at the boundaries. On a CPU it is slow, and only tests use it."""
    mask = flex_block_mask(lengths, slopes.device, window)

    def attend(qkv: Tensor, dropout: float) -> Tensor:
        with _without_autocast(qkv):  # The self-test and the run can then share their compiled graphs.
            if not qkv.is_cuda or torch.compiler.is_compiling():
                return _flex_kernel(qkv, slopes, mask)
            torch._dynamo.mark_static(slopes)
            return _compiled_flex_kernel()(with_any_rows(qkv), slopes, mask)

    return attend


BACKENDS: dict[str, Backend] = {"flash": flash, "flex": flex, "sdpa": sdpa}


"""Which attention back end can run where, and whether it computes the right thing there."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


# The allowed error, as a share of the reference's largest value. A wrong bias or boundary gives ten times as much.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # fp32 may be TF32 on a GPU.


@dataclass(frozen=True)
class Workload:
    """What an attention back end is asked to compute, and on which device."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    head_size: int
    dropout: float


def _flash_obstacle(work: Workload) -> str | None:
    if work.device.type != "cuda":
        return f"flash-attn needs a CUDA GPU, and the device is {work.device.type}"
    if work.dtype not in (torch.float16, torch.bfloat16):
        return f"flash-attn needs fp16 or bf16, and the precision is {work.dtype}"
    if work.head_size > 256:
        return f"flash-attn takes heads of up to 256 channels, and these have {work.head_size}"
    if torch.cuda.get_device_capability(work.device) < (8, 0):
        return "flash-attn needs an Ampere or newer GPU"
    try:
        flash_attn = importlib.import_module("flash_attn")
    except ImportError as error:
        return f"flash-attn does not import ({error}); it is the package's `flash` extra"
    if tuple(int(part) for part in flash_attn.__version__.split(".")[:2]) < (2, 4):
        return f"flash-attn {flash_attn.__version__} has no ALiBi, which came with 2.4"
    return None


@functools.cache
def obstacle(name: str, work: Workload) -> str | None:
    """Returns why a back end cannot run this workload, or None if it can."""
    if name not in BACKENDS:
        return f"there is no such back end, only auto, {', '.join(BACKENDS)}"
    if name == "flex" and work.dropout:
        return "FlexAttention has no attention dropout"
    if name == "flex" and work.device.type == "cuda" and torch.cuda.get_device_capability(work.device) < (8, 0):
        return "FlexAttention needs an Ampere or newer GPU"
    return _flash_obstacle(work) if name == "flash" else None


def usable_backend(wanted: str, work: Workload) -> str:
    """Chooses a back end without testing it. `auto` leaves out `flex`, whose compilation only pays off in training."""
    if wanted == "auto":
        return "sdpa" if obstacle("flash", work) else "flash"
    if reason := obstacle(wanted, work):
        raise ValueError(f"The attention back end '{wanted}' is unavailable: {reason}.")
    return wanted


def relative_error(actual: Tensor, expected: Tensor, order: float = math.inf) -> float:
    """Returns the norm of the difference over the norm of `expected`, computed on the host whatever the device."""
    actual = actual.detach().cpu().float().flatten()
    expected = expected.detach().cpu().float().flatten()
    return float((actual - expected).norm(order) / expected.norm(order))


def _outputs_and_gradients(
    backend: Backend, lengths: list[int], window: Window, qkv: Tensor, upstream: Tensor
) -> dict[str, Tensor]:
    """Calls a back end with and without gradients, as a run does, so that a compiled one needs no other graph later."""
    attend = backend(lengths, alibi_slopes(qkv.shape[2], qkv.device), window)
    qkv = qkv.clone().requires_grad_()
    outputs = attend(qkv, 0.0)
    with torch.no_grad():
        evaluated = attend(qkv.detach(), 0.0)
    (gradients,) = torch.autograd.grad(outputs, qkv, upstream)
    return {"outputs": outputs, "gradients": gradients, "outputs in evaluation": evaluated}


def self_test(name: str, work: Workload) -> str | None:
    """Compares a back end's outputs and gradients with the textbook's. Returns what is wrong, or None."""
    generator = torch.Generator().manual_seed(0)
    # There are two shapes, since a compiled kernel must also survive a change of shape.
    uneven, even = [150, 70, 33, 3], [130, 130, 123, 1]
    for lengths, window in ((uneven, WHOLE), (even, WHOLE), (uneven, Window(right=0)), (even, Window(2, 2))):
        values = torch.randn(sum(lengths), 4, work.heads, work.head_size, generator=generator).to(work.dtype)
        qkv = values[:, :3].contiguous()
        upstream = values[:, 3].contiguous()  # This stands for the gradient of the outputs.
        expected = _outputs_and_gradients(textbook, lengths, window, qkv.float(), upstream.float())
        try:
            inputs = (qkv.to(work.device), upstream.to(work.device))
            actual = _outputs_and_gradients(BACKENDS[name], lengths, window, *inputs)
            errors = {what: relative_error(actual[what], expected[what]) for what in expected}
        except Exception as error:  # Compilers and kernels fail in ways of their own.
            return f"{name} crashed on a test input ({type(error).__name__}: {str(error).strip()[:200]!r})"
        for what, size in errors.items():
            if not size <= _TOLERANCE[work.dtype]:  # Written this way, a NaN fails too.
                return f"{name} gives wrong {what} on a test input (off by {size:.1%})"
    return None


def verified_backend(wanted: str, work: Workload, warn: Callable[[str], None]) -> tuple[str, str]:
    """Returns the back end to train with, and why it was chosen. `auto` warns of one that fails its self-test."""
    candidates = ["flash", "flex", "sdpa"] if work.device.type == "cuda" else ["flash", "sdpa"]
    reasons = []
    for name in candidates if wanted == "auto" else [wanted]:
        if reason := obstacle(name, work):
            reasons.append(reason)
        elif reason := self_test(name, work):
            reasons.append(reason)
            if wanted == "auto":
                warn(f"{reason}, so it is not used.")
        else:
            why = "; ".join(reasons) or ("the fastest here" if wanted == "auto" else "as asked")
            return name, f"{why}; checked against the plain formula"
    raise ValueError(f"The attention back end '{wanted}' is unavailable: {'; '.join(reasons)}.")


"""Converts between padded (batch, length, ...) tensors and the flat tokens that the blocks work on, in two ways."""

from collections.abc import Sequence

import torch
from torch import Tensor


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


"""What a token learns of its place outside attention's bias: its rotation, and its two neighbours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn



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


def _turned_in_one_buffer(qkv: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    out = torch.empty_like(qkv)
    out[:, 2] = qkv[:, 2]
    qk = qkv[:, :2]
    swapped = qk.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    torch.mul(qk, cos[:, None], out=out[:, :2]).addcmul_(swapped, sin[:, None], value=direction)
    return out


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation. Autograd would make several copies on the way."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned_in_one_buffer(qkv, cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned_in_one_buffer(grad.contiguous(), cos, sin, -1), None, None


def rotate(qkv: Tensor, rotation: Rotation) -> Tensor:
    """Turns the queries and the keys of (tokens, 3, heads, size)."""
    cos, sin = rotation.cos.to(qkv.dtype), rotation.sin.to(qkv.dtype)
    if has_cpu_form(qkv):
        return _Rotate.apply(qkv, cos, sin)
    q, k, v = qkv.unbind(1)
    return torch.stack([_turned(q, cos, sin), _turned(k, cos, sin), v], 1)


def _pairs_side_by_side(heads: int, size: int) -> Tensor:
    """Returns an order of the channels in which each pair of the queries and the keys is adjacent."""
    channels = torch.arange(3 * heads * size).view(3, heads, size)
    paired = channels[:2].unflatten(2, (2, -1)).mT.flatten(2)
    return torch.cat([paired, channels[2:]]).flatten()


def rotated_qkv(layer: nn.Module, x: Tensor, rotation: Rotation, heads: int) -> Tensor:
    """Projects `x` to (tokens, 3, heads, size), and turns the queries and the keys.

    On a CPU in fp32, a pair is turned as one complex number, which is several times as fast.
    The channels of the queries and the keys then have another order, which does not change their dot products.
    """
    size = rotation.cos.shape[-1]
    if rotation.turns is None or not may_reorder_in_fp32(layer, x):
        return rotate(project(layer, x).reshape(-1, 3, heads, size), rotation)
    pairs = project_reordered(layer, x, _pairs_side_by_side(heads, size)).view(-1, 3, heads, size // 2, 2)
    return torch.view_as_real(torch.view_as_complex(pairs) * rotation.turns).flatten(3)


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


"""One transformer block, in three parts: the opening that makes queries, keys and values, attention, and the tail.

Only attention needs to know the sequences' lengths, so one compiled graph of each other part serves any batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F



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

    def qkv(self, x: Tensor, rotation: Rotation | None, neighbours: Neighbours | None) -> Tensor:
        """Returns the queries, keys and values: (tokens, 3, heads, size)."""
        if self.norm is not None:
            x = self.norm(x)
        if self.mixing is not None:
            x = self.mixing(x, neighbours)
        heads = self.config.num_attention_heads
        if rotation is not None:
            return rotated_qkv(self.self["Wqkv"], x, rotation, heads)
        return project(self.self["Wqkv"], x).reshape(-1, 3, heads, self.config.hidden_size // heads)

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


def _opening(block: "Block", x: Tensor, rotation: Rotation | None, neighbours: Neighbours | None) -> Tensor:
    return block.attention.qkv(x, rotation, neighbours)


def _tail(block: "Block", x: Tensor, context: Tensor, rate: Rate) -> Tensor:
    return block.mlp(block.attention(x, context, rate), rate)


class Parts(NamedTuple):
    """The opening and the tail, plain or compiled. One pair serves all blocks."""

    opening: Callable[["Block", Tensor, Rotation | None, Neighbours | None], Tensor]
    tail: Callable[["Block", Tensor, Tensor, Rate], Tensor]


PLAIN_PARTS = Parts(_opening, _tail)


def compile_parts(config: MosaicBertConfig) -> Parts:
    compiled_opening = torch.compile(_opening, fullgraph=True)
    compiled_tail = torch.compile(_tail, fullgraph=True)

    def opening(block: "Block", x: Tensor, rotation: Rotation | None, neighbours: Neighbours | None) -> Tensor:
        if isinstance(neighbours, FlatNeighbours):
            neighbours = FlatNeighbours(*map(with_any_rows, neighbours))
        rotation = None if rotation is None else Rotation(with_any_rows(rotation.cos), with_any_rows(rotation.sin))
        return compiled_opening(block, with_any_rows(x), rotation, neighbours)

    def tail(block: "Block", x: Tensor, context: Tensor, rate: Rate) -> Tensor:
        return compiled_tail(block, with_any_rows(x), with_any_rows(context), rate)

    has_anything_to_fuse = config.pre_norm or config.neighbour_mixing or config.rope_theta
    return Parts(opening if has_anything_to_fuse else _opening, tail)


class Surroundings(NamedTuple):
    """All that a block knows of the sequences in a batch."""

    attend: Attend
    rotation: Rotation | None
    neighbours: Neighbours | None


class Block(nn.Module):
    def __init__(self, config: MosaicBertConfig, is_input_normalized: bool = False) -> None:
        super().__init__()
        self.attention = Attention(config, is_input_normalized)
        self.mlp = GatedMlp(config)

    def forward(self, x: Tensor, around: Surroundings, positions: Tensor | None, parts: Parts, rate: Rate) -> Tensor:
        """With `positions`, attention still sees all tokens, but only those rows are computed further and returned."""
        qkv = parts.opening(self, x, around.rotation, around.neighbours)
        attention_rate = self.attention.config.attention_probs_dropout_prob if self.training else 0.0
        context = around.attend(qkv, attention_rate).flatten(1)  # (tokens, heads, size) -> (tokens, hidden)
        if positions is not None:
            x = x.index_select(0, positions)
            context = context.index_select(0, positions)
        return parts.tail(self, x, context, rate)


"""MosaicBERT. It departs from BERT in these ways:

- There is no position table. Attention has an ALiBi bias, so any length works.
- The feed-forward layer is a gated linear unit.
- Padding is removed before the embeddings, and tokens stay flat, (tokens, hidden), to the end.
- In training, all that follows the last block's attention runs on the masked positions only.
- Under autocast on a GPU, LayerNorm runs in the low precision too.

The config's options add pre-norm, rotary positions, attention windows and the mixing of neighbours. One choice of
them is ModernBERT. Modules are named so that parameters have the keys of the published MosaicBERT checkpoints.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling, MaskedLMOutput


IGNORED_LABEL = -100
_BUCKET = 128  # For compiled code, token counts are rounded up to a multiple of this.
_FEWEST_TOKENS = 2 * _BUCKET  # FlexAttention would compile another graph for a single tile.


class Embeddings(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        types = config.type_vocab_size
        self.token_type_embeddings = nn.Embedding(types, config.hidden_size) if types else None
        self.LayerNorm = LowPrecisionLayerNorm(config)
        self.dropout = config.hidden_dropout_prob

    def forward(self, words: Tensor, token_type_ids: Tensor | None) -> Tensor:
        x = words
        if (table := self.token_type_embeddings) is not None:
            if token_type_ids is None and type(table) is not nn.Embedding:  # An adapter needs to be called.
                token_type_ids = x.new_zeros(1, dtype=torch.long)
            x = x + (table.weight[0] if token_type_ids is None else table(token_type_ids))
        return dropout(self.LayerNorm(x), self.dropout if self.training else 0.0)


class InputMixing(nn.ModuleList):
    """Gives each token its neighbours' embeddings. A masked word's best clues then need no attention to be learnt."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(nn.Linear(config.hidden_size, config.hidden_size, bias=False) for _ in ("left", "right"))

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        left, right = neighbours.of(x.to(product_dtype(x)))
        return x + project(self[0], left) + project(self[1], right)


class Encoder(nn.Module):
    _gradient_checkpointing_func: Callable[..., Tensor]  # `gradient_checkpointing_enable` sets it.

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        self.input_mixing = InputMixing(config) if config.input_mixing else None
        # The embeddings end with a norm, so the first block needs none unless something comes in between.
        self.layer = nn.ModuleList(
            Block(config, is_input_normalized=number == 0 and not config.input_mixing)
            for number in range(config.num_hidden_layers)
        )
        self.final_norm = LowPrecisionLayerNorm(config) if config.pre_norm else None
        self.gradient_checkpointing = False
        self.compiled_parts: Parts | None = None

    def _backend(self, x: Tensor) -> str:
        config = self.config
        heads = config.num_attention_heads
        rate = config.attention_probs_dropout_prob if self.training else 0.0
        work = Workload(x.device, product_dtype(x), heads, config.hidden_size // heads, rate)
        return usable_backend(config.attention_backend, work)

    def _dropout_rate(self, x: Tensor) -> Rate:
        """Returns the rate of hidden dropout, as a tensor where the compiled training graph is to run.

        Gradients in evaluation mode then come from that same graph with a rate of 0, which lets it be checked.
        """
        rate = self.config.hidden_dropout_prob if self.training else 0.0
        if self.compiled_parts and self.config.hidden_dropout_prob and (self.training or torch.is_grad_enabled()):
            return torch.full((), rate, dtype=torch.float32, device=x.device)
        return rate

    def _surroundings(self, x: Tensor, rows: Rows, backend: str, is_causal: bool) -> list[Surroundings]:
        """Returns those of each block. Blocks with the same window or rotation share it."""
        config = self.config
        heads, dtype = config.num_attention_heads, product_dtype(x)
        slopes = alibi_slopes(heads, x.device, config.alibi_slopes)

        @functools.cache
        def attend(reach: int) -> Attend:
            window = Window(reach or None, 0 if is_causal else reach or None)
            return (
                on_grid(rows, slopes, window) if isinstance(rows, Tensor) else BACKENDS[backend](rows, slopes, window)
            )

        @functools.cache
        def rotation(theta: float | None) -> Rotation | None:
            return rotation_of(rows, theta, config.hidden_size // heads, dtype, x.device) if theta else None

        is_mixed = config.input_mixing or config.neighbour_mixing
        neighbours = neighbours_of(rows, is_causal, dtype, x.device) if is_mixed else None
        return [
            Surroundings(attend(config.window_of(number)), rotation(config.rope_theta_of(number)), neighbours)
            for number in range(len(self.layer))
        ]

    def forward(
        self, x: Tensor, rows: Rows, positions: Tensor | None = None, keep_all: bool = False, is_causal: bool = False
    ) -> list[Tensor]:
        """Returns a list that ends with the final states, at `positions` if they are given.

        With `keep_all`, the input and the output of every earlier block come before them.
        With `is_causal`, no token sees any that follows it.
        """
        token_count = x.shape[0]
        output_count = token_count if positions is None else positions.shape[0]
        backend = ""
        has_filler = False
        if not isinstance(rows, Tensor):
            backend = self._backend(x)
            has_filler = bool(self.compiled_parts) or (backend == "flex" and x.is_cuda)
            if has_filler:
                x, rows, positions = _bucketed(x, rows, positions)
        surroundings = self._surroundings(x, rows, backend, is_causal)
        if self.input_mixing is not None:
            x = self.input_mixing(x, surroundings[0].neighbours)
        parts = self.compiled_parts or PLAIN_PARTS
        rate = self._dropout_rate(x)
        earlier_states = []
        for number, (block, around) in enumerate(zip(self.layer, surroundings, strict=True), 1):
            if keep_all:
                earlier_states.append(x[:token_count] if has_filler else x)
            is_last = number == len(self.layer)
            arguments = (x, around, positions if is_last else None, parts, rate)
            if self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(block.__call__, *arguments)
            else:
                x = block(*arguments)
        x = x[:output_count] if has_filler else x
        return [*earlier_states, x if self.final_norm is None else self.final_norm(x)]


def _bucketed(x: Tensor, lengths: Sequence[int], positions: Tensor | None) -> tuple[Tensor, list[int], Tensor | None]:
    """Rounds the tokens and the positions up to a multiple of `_BUCKET`, with filler whose results are thrown away.

    Shapes are then few, suit the kernels' tiles, and are never 0 or 1, for which the compiler makes special graphs.
    """
    filler = max(-len(x) % _BUCKET, _FEWEST_TOKENS - len(x))
    # The filler forms sequences of its own, none of which is longer than the longest real one.
    longest = max(lengths)
    full_sequences, rest = divmod(filler, longest)
    filler_lengths = [longest] * full_sequences
    if rest:
        filler_lengths.append(rest)
    if positions is not None:
        positions = F.pad(positions, (0, -len(positions) % _BUCKET if len(positions) else _BUCKET))
    return F.pad(x, (0, 0, 0, filler)), [*lengths, *filler_lengths], positions


class MosaicBertPreTrainedModel(PreTrainedModel):
    config_class = MosaicBertConfig
    base_model_prefix = "bert"
    supports_gradient_checkpointing = True
    _supports_sdpa = True  # Scripts ask for it by habit. The config's `attention_backend` chooses the kernel.
    _no_split_modules: ClassVar = ["Block"]
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"pooler\.dense\."]  # An export has one for classifiers.

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        elif isinstance(module, NeighbourMixing):
            nn.init.zeros_(module.left)
            nn.init.zeros_(module.right)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def _compile_blocks(self, enabled: bool) -> None:
        """Turns compilation of the blocks on or off. Parameters and their names stay as they are."""
        self.base_model.encoder.compiled_parts = compile_parts(self.config) if enabled else None

    def _states_at(
        self, input_ids: Tensor, rows: Rows, positions: Tensor, types: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """Returns the final hidden states at `positions`. It serves the trainer, whose tokens are flat already."""
        embeddings = self.base_model.embeddings
        x = embeddings(embeddings.word_embeddings(input_ids), types)
        return self.base_model.encoder(x, rows, positions, is_causal=is_causal)[-1]

    def _result(self, output: Any, return_dict: bool | None) -> Any:
        is_usual = self.config.return_dict and not getattr(self.config, "torchscript", False)
        return output if (is_usual if return_dict is None else return_dict) else output.to_tuple()

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        table = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if new_num_tokens is not None:  # Added tokens must not be mistaken for the table's padding.
            self.config.real_vocab_size = new_num_tokens
        return table


class MosaicBertModel(MosaicBertPreTrainedModel):
    """The encoder. Hidden states are zero at padding, and padding takes up no distance wherever it stands."""

    def __init__(self, config: MosaicBertConfig, add_pooling_layer: bool = False) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        width = config.hidden_size
        self.pooler: Any = nn.ModuleDict({"dense": nn.Linear(width, width)}) if add_pooling_layer else None
        self.post_init()

    def _pool(self, summaries: Tensor) -> Tensor:
        return summaries if self.pooler is None else torch.tanh(self.pooler["dense"](summaries))

    def _summaries(self, states: Tensor, layout: Layout) -> Tensor:
        """Turns the flat final states into one for each row."""
        if self.config.classifier_pooling == "mean":
            return layout.restore(states).sum(1) / layout.counts().clamp(min=1)[:, None].to(states.dtype)
        return states[layout.first_tokens()]

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    def _embed(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> tuple[Tensor, Layout]:
        """Returns the embeddings as flat tokens, and the layout that turns flat tokens back into a batch."""
        given = [tensor for tensor in (input_ids, inputs_embeds) if tensor is not None]
        if len(given) != 1:
            raise ValueError("Pass either input_ids or inputs_embeds.")
        layout = layout_of(given[0], attention_mask)
        flat = layout.flatten(given[0])
        words = flat if input_ids is None else self.embeddings.word_embeddings(flat)
        types = None if token_type_ids is None else layout.flatten(token_type_ids.expand(given[0].shape[:2]))
        return self.embeddings(words, types), layout

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        flat = self.encoder(x, layout.rows, keep_all=keep_all)
        states = tuple(map(layout.restore, flat))
        fields = {"last_hidden_state": states[-1], "hidden_states": states if keep_all else None}
        if self.pooler is None:
            return self._result(BaseModelOutput(**fields), return_dict)
        pooled = self._pool(self._summaries(flat[-1], layout))
        return self._result(BaseModelOutputWithPooling(pooler_output=pooled, **fields), return_dict)


def wants_hidden_states(config: MosaicBertConfig, attentions: bool | None, hidden_states: bool | None) -> bool:
    """Returns whether a call asks for every block's output. It raises if the call asks for attention weights."""
    if getattr(config, "output_attentions", False) if attentions is None else attentions:
        raise ValueError("output_attentions is not available: MosaicBERT's kernels never form the attention matrix.")
    return config.output_hidden_states if hidden_states is None else hidden_states


class HeadTransform(nn.Module):
    """The layer between the encoder and the decoder. With `classifier_transform`, fine-tuning keeps it."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, config.use_bias)
        self.activation = ACT2FN[config.hidden_act]
        self.LayerNorm = LowPrecisionLayerNorm(config)

    def forward(self, states: Tensor) -> Tensor:
        is_flat_bf16 = states.ndim == 2 and product_dtype(states) == torch.bfloat16
        return self.LayerNorm(self.activation(project(self.dense, states) if is_flat_bf16 else self.dense(states)))


class MaskedLMHead(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        self.transform = HeadTransform(config)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)

    def _decoder_inputs(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.transform(states), self.decoder.weight, self.decoder.bias

    @property
    def _real_vocab_size(self) -> int:
        return self.config.real_vocab_size or self.config.vocab_size

    def forward(self, states: Tensor) -> Tensor:
        if is_plain_linear(self.decoder):
            return decoder_logits(*self._decoder_inputs(states), self._real_vocab_size)
        return without_padding_ids(self.decoder(self.transform(states)), self._real_vocab_size)

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Returns the mean cross-entropy, or 0 when there is no target."""
        if is_plain_linear(self.decoder):
            total = decoder_loss(*self._decoder_inputs(states), targets, self._real_vocab_size)
        else:
            total = F.cross_entropy(self(states).float(), targets, reduction="sum")
        return total / max(len(targets), 1)

    def sampled_loss(self, states: Tensor, places: Tensor, ids: Tensor, log_weights: Tensor) -> Tensor:
        """Returns the mean cross-entropy among the tokens `ids` alone. `places` says where each target is in them."""
        if is_plain_linear(self.decoder):
            weight, bias = self.decoder.weight.index_select(0, ids), self.decoder.bias.index_select(0, ids)
            total = decoder_loss(self.transform(states), weight, bias + log_weights, places, len(ids))
        else:
            total = F.cross_entropy(self(states).float()[:, ids] + log_weights, places, reduction="sum")
        return total / max(len(places), 1)


class MosaicBertForMaskedLM(MosaicBertPreTrainedModel):
    """In training mode, a call with `labels` returns the loss and no logits, which is where the speed comes from."""

    # transformers 5 reads this as a mapping, and transformers 4 as the list of its keys.
    _tied_weights_keys: ClassVar = {"cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight"}

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.bert = MosaicBertModel(config)
        self.cls = nn.ModuleDict({"predictions": MaskedLMHead(config)})
        self.post_init()

    @property
    def _head(self) -> MaskedLMHead:
        return self.cls["predictions"]

    def get_output_embeddings(self) -> nn.Linear:
        return self._head.decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self._head.decoder = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> MaskedLMOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self.bert._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        if labels is not None:
            labels = layout.flatten(labels)
            positions = (labels != IGNORED_LABEL).nonzero().squeeze(1)
            if self.training and not keep_all:
                masked = self.bert.encoder(x, layout.rows, positions)[-1]
                return self._result(MaskedLMOutput(loss=self._head.loss(masked, labels[positions])), return_dict)
        states = self.bert.encoder(x, layout.rows, keep_all=keep_all)
        output = MaskedLMOutput(
            loss=None if labels is None else self._head.loss(states[-1][positions], labels[positions]),
            logits=None if labels is not None and self.training else self._head(layout.restore(states[-1])),
            hidden_states=tuple(layout.restore(flat) for flat in states) if keep_all else None,
        )
        return self._result(output, return_dict)


"""MosaicBERT with the heads for fine-tuning. Their inputs and outputs are those of BERT's heads."""

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import QuestionAnsweringModelOutput, SequenceClassifierOutput, TokenClassifierOutput



def _dropout(config: MosaicBertConfig) -> nn.Dropout:
    rate = getattr(config, "classifier_dropout", None)
    return nn.Dropout(config.hidden_dropout_prob if rate is None else rate)


class _WithTaskHead(MosaicBertPreTrainedModel):
    def _add_transform(self) -> None:
        """Gives the transform the name that it has in the masked-LM head, so that its weights load from there."""
        if self.config.classifier_transform:
            self.cls = nn.ModuleDict({"predictions": nn.ModuleDict({"transform": HeadTransform(self.config)})})

    def _transformed(self, states: Tensor) -> Tensor:
        return self.get_submodule("cls.predictions.transform")(states) if self.config.classifier_transform else states


def sequence_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """Returns the mean loss over rows. A missing `problem_type` is inferred from the labels, as transformers does."""
    if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
        return F.mse_loss(logits.float(), labels.float().view_as(logits))
    if problem_type == "multi_label_classification" or (problem_type is None and labels.is_floating_point()):
        return F.binary_cross_entropy_with_logits(logits.float(), labels.float())
    return F.cross_entropy(logits.float(), labels.view(-1))


class MosaicBertForSequenceClassification(_WithTaskHead):
    """Where a row is classified by its first token, the last block's tail runs on that token alone."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = MosaicBertModel(config, add_pooling_layer=not config.classifier_transform)
        self._add_transform()
        self.dropout = _dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(self._transformed(self.bert._pool(states))))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> SequenceClassifierOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self.bert._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        needs_all_tokens = keep_all or self.config.classifier_pooling == "mean"
        states = self.bert.encoder(x, layout.rows, None if needs_all_tokens else layout.first_tokens(), keep_all)
        logits = self._head(self.bert._summaries(states[-1], layout) if needs_all_tokens else states[-1])
        output = SequenceClassifierOutput(
            loss=None if labels is None else sequence_loss(logits, labels, self.config.problem_type),
            logits=logits,
            hidden_states=tuple(map(layout.restore, states)) if keep_all else None,
        )
        return self._result(output, return_dict)


class MosaicBertForTokenClassification(_WithTaskHead):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = MosaicBertModel(config)
        self._add_transform()
        self.dropout = _dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(self._transformed(states)))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> TokenClassifierOutput:
        inputs = (input_ids, attention_mask, token_type_ids, inputs_embeds, output_attentions, output_hidden_states)
        encoded = self.bert(*inputs, return_dict=True)
        logits = self._head(encoded.last_hidden_state)
        loss = None
        if labels is not None:  # (batch, length, classes) -> (batch * length, classes)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return self._result(TokenClassifierOutput(loss, logits, encoded.hidden_states), return_dict)


def _position_loss(logits: Tensor, positions: Tensor) -> Tensor:
    """Returns the cross-entropy of an answer's start or end. A position beyond this window does not count."""
    length = logits.shape[1]
    return F.cross_entropy(logits.float(), positions.view(-1).clamp(0, length), ignore_index=length)


class MosaicBertForQuestionAnswering(_WithTaskHead):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.bert = MosaicBertModel(config)
        self._add_transform()
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.qa_outputs(self._transformed(states))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> QuestionAnsweringModelOutput:
        inputs = (input_ids, attention_mask, token_type_ids, inputs_embeds, output_attentions, output_hidden_states)
        encoded = self.bert(*inputs, return_dict=True)
        both = self._head(encoded.last_hidden_state)
        starts, ends = (logits.contiguous() for logits in both.unbind(2))  # (batch, length, 2) -> 2 x (batch, length)
        loss = None
        if start_positions is not None and end_positions is not None:
            loss = _position_loss(starts, start_positions) / 2 + _position_loss(ends, end_positions) / 2
        return self._result(QuestionAnsweringModelOutput(loss, starts, ends, encoded.hidden_states), return_dict)
