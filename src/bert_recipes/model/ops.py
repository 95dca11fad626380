"""Dropout, the gated unit and the decoder's loss, each with a plain form and a faster one for fp32 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

ROWS_PER_CHUNK = 256


def _on_cpu_in_fp32(x: Tensor) -> bool:
    """And not being compiled: the compiler does its own fusing."""
    if torch.compiler.is_compiling():
        return False
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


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
    if not _on_cpu_in_fp32(x):
        return F.dropout(x, p)
    keep, scale = _keep_mask(x, p)
    return x * keep.float().mul_(scale)


class _GatedUnit(torch.autograd.Function):
    """Stores one product less than autograd would, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        gate, value = x.chunk(2, dim=1)
        gate = gate.contiguous()  # GELU is much faster on contiguous memory.
        active = F.gelu(gate)
        if p > 0:
            keep, scale = _keep_mask(gate, p)
            mask = keep.float().mul_(scale)
            active.mul_(mask)
            masked_value = mask.mul_(value)
        else:
            masked_value = value.contiguous()
        ctx.save_for_backward(gate, active, masked_value)
        return active * value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gate, active, masked_value = ctx.saved_tensors
        grad_x = grad.new_empty(len(grad), 2 * grad.shape[1])
        grad_gate, grad_value = grad_x.chunk(2, dim=1)
        grad_gate.copy_(torch.ops.aten.gelu_backward(grad * masked_value, gate))
        torch.mul(grad, active, out=grad_value)
        return grad_x, None


def gated_unit(x: Tensor, p: float) -> Tensor:
    """(tokens, 2 * width) to (tokens, width): dropout of GELU(first half) times the second half."""
    if _on_cpu_in_fp32(x):
        return _GatedUnit.apply(x, p)
    gate, value = x.chunk(2, dim=1)
    return dropout(F.gelu(gate) * value, p)


class _DecoderLoss(torch.autograd.Function):
    """Works through the rows in chunks and takes the gradients on the way, so the logits never exist whole."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, vocab: int) -> Tensor:
        grad_states, grad_weight, grad_bias = torch.empty_like(states), torch.zeros_like(weight), torch.zeros_like(bias)
        weight, bias = weight[:vocab], bias[:vocab]
        loss = states.new_zeros(())
        buffer = states.new_empty(vocab * min(len(states), ROWS_PER_CHUNK))
        for rows in (slice(start, start + ROWS_PER_CHUNK) for start in range(0, len(states), ROWS_PER_CHUNK)):
            chunk, target = states[rows], targets[None, rows]
            # (vocab, rows), since BLAS fills a tall matrix faster than a wide one.
            logits = buffer[: vocab * len(chunk)].view(vocab, -1)
            torch.addmm(bias[:, None], weight, chunk.T.contiguous(), out=logits)
            loss -= logits.sub_(logits.amax(0)).gather(0, target).sum()
            total = logits.exp_().sum(0)
            loss += total.log().sum()
            # This is the logits' gradient times `total`. Dividing the small matrices instead saves a pass over it.
            scaled = logits.scatter_add_(0, target, -total[None])
            torch.div(scaled.T @ weight, total[:, None], out=grad_states[rows])
            grad_weight[:vocab].addmm_(scaled, chunk / total[:, None])
            grad_bias[:vocab].addmv_(scaled, 1 / total)
        ctx.save_for_backward(grad_states, grad_weight, grad_bias)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None, None


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """The summed cross-entropy of `states @ weight.T + bias` over the first `vocab` ids."""
    if _on_cpu_in_fp32(states) and torch.is_grad_enabled():
        return _DecoderLoss.apply(states, weight, bias, targets, vocab)
    return F.cross_entropy(decoder_logits(states, weight, bias, vocab).float(), targets, reduction="sum")


def decoder_logits(states: Tensor, weight: Tensor, bias: Tensor, vocab: int) -> Tensor:
    """Logits for the whole padded table, with the ids from `vocab` on made impossible."""
    if vocab < len(bias):
        bias = F.pad(bias[:vocab], (0, len(bias) - vocab), value=-1e4)  # Finite in fp16, and exp() of it is 0.
    return F.linear(states, weight, bias)
