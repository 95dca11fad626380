"""Dropout, the gated unit and the decoder's loss, each with a plain form and a faster one for fp32 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .products import LayerGradient, on_cpu_in_fp32, product

ROWS_PER_CHUNK = 384


def _keep_mask(like: Tensor, p: float) -> tuple[Tensor, float]:
    """A mask of zeros and ones, and the scale that keeps the mean. `p` is rounded to a multiple of 2^-16.

    PyTorch's CPU dropout draws a random double per element on one thread. Cutting each 64-bit draw into four
    16-bit words is several times faster.
    """
    dropped = min(round(p * 65536), 65535)
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    words = draws.view(torch.int16)[: like.numel()].view(like.shape)
    return torch.ge(words, dropped - 32768, out=torch.empty_like(words)), 65536 / (65536 - dropped)


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if not on_cpu_in_fp32(x):
        return F.dropout(x, p)
    keep, scale = _keep_mask(x, p)
    return x * keep.float().mul_(scale)


class _GatedUnit(torch.autograd.Function):
    """Stores one product less than autograd would, and has dropout's mask in both factors already."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor, p: float) -> Tensor:
        active, masked_value = F.gelu(gate), value
        if p > 0:
            keep, scale = _keep_mask(gate, p)
            mask = keep.float().mul_(scale)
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


def gated_unit(gate: Tensor, value: Tensor, p: float) -> Tensor:
    """Dropout of GELU(gate) times value."""
    return _GatedUnit.apply(gate, value, p) if on_cpu_in_fp32(gate) else dropout(F.gelu(gate) * value, p)


class _DecoderLoss(torch.autograd.Function):
    """Works through the rows in chunks and takes the gradients on the way, so the logits never exist whole."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        loss, grad_states, table = states.new_zeros(()), [], LayerGradient()
        chunks = max(-(-len(states) // ROWS_PER_CHUNK), 1)
        for chunk, target in zip(states.tensor_split(chunks), targets[:, None].tensor_split(chunks), strict=True):
            logits = product(chunk, weight, bias)
            loss -= torch.log_softmax(logits, 1, out=logits).gather(1, target).sum()
            grad = logits.exp_().scatter_add_(1, target, logits.new_full(target.shape, -1))
            grad_states.append(product(grad, weight.T))
            table.add(chunk, grad)
            del logits, grad  # Before the next chunk's are made.
        ctx.save_for_backward(torch.cat(grad_states), *table.of_weight_and_bias())
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None


def _without_padding_ids(bias: Tensor, vocab: int) -> Tensor:
    """Makes the ids from `vocab` on impossible. They stay in the products, which are faster on aligned rows."""
    if vocab < len(bias):
        bias = F.pad(bias[:vocab], (0, len(bias) - vocab), value=-1e4)  # Finite in fp16, and exp() of it is 0.
    return bias


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """The summed cross-entropy of `states @ weight.T + bias` over the first `vocab` ids."""
    if on_cpu_in_fp32(states) and torch.is_grad_enabled():
        return _DecoderLoss.apply(states, weight, _without_padding_ids(bias, vocab), targets)
    return F.cross_entropy(decoder_logits(states, weight, bias, vocab).float(), targets, reduction="sum")


def decoder_logits(states: Tensor, weight: Tensor, bias: Tensor, vocab: int) -> Tensor:
    return F.linear(states, weight, _without_padding_ids(bias, vocab))
