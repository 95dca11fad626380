"""Which attention back end can run where, and whether it computes the right thing there."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import WHOLE, Attend, Backend, Window, alibi_slopes, flash, flex, sdpa_padded, textbook, varlen
from .configuration import MosaicBertConfig
from .cpu import sdpa_on_cpu

# The allowed error, as a share of the reference's largest value. A wrong bias or boundary gives ten times as much.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # fp32 may be TF32 on a GPU.


def sdpa(lengths: Sequence[int], slopes: Tensor, window: Window = WHOLE) -> Attend:
    """Uses PyTorch's `scaled_dot_product_attention`, which runs on any device. On a GPU, one padded call is fastest."""
    return (sdpa_on_cpu if slopes.device.type == "cpu" else sdpa_padded)(lengths, slopes, window)


BACKENDS: dict[str, Backend] = {"varlen": varlen, "flash": flash, "flex": flex, "sdpa": sdpa}


@dataclass(frozen=True)
class Workload:
    """What an attention back end is asked to compute, and on which device."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    head_size: int
    dropout: float
    has_alibi: bool = True

    @classmethod
    def of(cls, config: MosaicBertConfig, device: torch.device, dtype: torch.dtype, training: bool) -> "Workload":
        heads = config.num_attention_heads
        dropout = config.attention_probs_dropout_prob if training else 0.0
        return cls(device, dtype, heads, config.hidden_size // heads, dropout, config.has_alibi)


def _kernel_obstacle(kernel: str, work: Workload) -> str | None:
    """Checks what FlashAttention needs, in PyTorch's build of it and in flash-attn's."""
    if work.device.type != "cuda":
        return f"{kernel} needs a CUDA GPU, and the device is {work.device.type}"
    if work.dtype not in (torch.float16, torch.bfloat16):
        return f"{kernel} needs fp16 or bf16, and the precision is {work.dtype}"
    if work.head_size > 256:
        return f"{kernel} takes heads of up to 256 channels, and these have {work.head_size}"
    if torch.cuda.get_device_capability(work.device) < (8, 0):
        return f"{kernel} needs an Ampere or newer GPU"
    return None


def _varlen_obstacle(work: Workload) -> str | None:
    if work.has_alibi or work.dropout:
        return f"varlen_attn has no {'ALiBi' if work.has_alibi else 'attention dropout'}"
    if work.head_size % 8:
        return f"varlen_attn takes heads whose size 8 divides, and these have {work.head_size} channels"
    if reason := _kernel_obstacle("varlen_attn", work):
        return reason
    if torch.__version__ < "2.11":
        return f"varlen_attn has windows from torch 2.11 on, and this is {torch.__version__}"
    return None


def _flash_obstacle(work: Workload) -> str | None:
    if reason := _kernel_obstacle("flash-attn", work):
        return reason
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
    if name == "varlen":
        return _varlen_obstacle(work)
    return _flash_obstacle(work) if name == "flash" else None


def usable_backend(wanted: str, work: Workload) -> str:
    """Chooses a back end without testing it. `auto` leaves out `flex`, whose compilation only pays off in training."""
    if wanted == "auto":
        return next(name for name in ("varlen", "flash", "sdpa") if not obstacle(name, work))
    if reason := obstacle(wanted, work):
        raise ValueError(f"The attention back end '{wanted}' is unavailable: {reason}.")
    return wanted


def relative_error(actual: Tensor, expected: Tensor, order: float = math.inf) -> float:
    """Returns the norm of the difference over the norm of `expected`, computed on the host whatever the device."""
    actual = actual.detach().cpu().float().flatten()
    expected = expected.detach().cpu().float().flatten()
    return float((actual - expected).norm(order) / expected.norm(order))


def _outputs_and_gradients(
    backend: Backend, lengths: list[int], window: Window, has_alibi: bool, qkv: Tensor, upstream: Tensor
) -> dict[str, Tensor]:
    """Calls a back end with and without gradients, as a run does, so that a compiled one needs no other graph later."""
    attend = backend(lengths, alibi_slopes(qkv.shape[2], qkv.device, None if has_alibi else ()), window)
    qkv = qkv.clone().requires_grad_()
    outputs = attend(qkv.unbind(1), 0.0)
    with torch.no_grad():
        evaluated = attend(qkv.detach().unbind(1), 0.0)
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
        expected = _outputs_and_gradients(textbook, lengths, window, work.has_alibi, qkv.float(), upstream.float())
        try:
            inputs = (qkv.to(work.device), upstream.to(work.device))
            actual = _outputs_and_gradients(BACKENDS[name], lengths, window, work.has_alibi, *inputs)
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
    if work.device.type == "cuda" and not work.has_alibi:
        candidates.insert(0, "varlen")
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
