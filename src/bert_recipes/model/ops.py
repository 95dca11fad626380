"""Dropout, the gated unit and the decoder's loss, each with a plain form and a faster one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .products import LayerGradient, has_cpu_form, is_traced, linear, product, product_dtype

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
        ctx.save_for_backward(torch.cat(grad_states), *grad_layer.sums)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The product is taken in fp32, since `grad` carries fp16's loss scale, which may be too large for fp16.
        scaled = (torch.mul(own.float(), grad, out=grad.new_empty(own.shape)) for own in ctx.saved_tensors)
        return *scaled, None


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
