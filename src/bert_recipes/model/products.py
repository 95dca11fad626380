"""Matrix products for training in fp32 on a CPU.

PyTorch gives them to MKL, which on AMD's CPUs is a quarter slower than the oneDNN that PyTorch also ships. The choice
goes by the vendor and not by a timing, so that a machine always rounds the same way.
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


HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
USE_ONEDNN = HAS_ONEDNN and _is_amd()


def on_cpu_in_fp32(x: Tensor) -> bool:
    """And not being compiled or traced: those want plain operators, and do their own fusing."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_onednn(x: Tensor) -> bool:
    watched = _get_current_dispatch_mode() is not None  # PyTorch's FLOP counter would not know oneDNN's operator.
    return USE_ONEDNN and x.numel() > 0 and not watched


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd. `weight` may be a transposed view at no cost, but `x` is then copied."""
    return (onednn_linear if _suits_onednn(x) else F.linear)(x, weight, bias)


class LayerGradient:
    """The gradient of a linear layer with many more outputs than inputs, summed over chunks of rows."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, x: Tensor, grad: Tensor) -> None:
        if _suits_onednn(x):  # Transposed, so that it is the small matrix which oneDNN copies.
            part = onednn_linear(x.T, grad.T).T
            weight = self._sums[0].add_(part) if self._sums else part
        else:
            weight = self._sums[0].addmm_(grad.T, x) if self._sums else grad.T @ x
        self._sums = [weight, self._sums[1].add_(grad.sum(0)) if self._sums else grad.sum(0)]

    def of_weight_and_bias(self) -> list[Tensor]:
        return [part.contiguous() for part in self._sums]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if for_x else None,
            grad.T @ x if for_weight else None,  # Here the copy would cost oneDNN its lead.
            grad.sum(0) if for_bias else None,
        )


def _may_bypass(layer: nn.Module, x: Tensor) -> bool:
    """Adapters, quantizers and hooks need the layer itself to be called."""
    if not on_cpu_in_fp32(x) or not layer.training or type(layer) is not nn.Linear:
        return False
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return not any(hooks) and "forward" not in vars(layer)


def project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for flat tokens."""
    return _Linear.apply(x, layer.weight, layer.bias) if USE_ONEDNN and _may_bypass(layer, x) else layer(x)


def project_halves(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """`layer(x).chunk(2, dim=1)` for a layer without bias. On a CPU each half is contiguous, which GELU needs."""
    if not _may_bypass(layer, x):
        return layer(x).chunk(2, dim=1)
    return tuple(_Linear.apply(x, half, None) for half in layer.weight.chunk(2))
