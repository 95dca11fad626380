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
_NARROWEST_FOR_ONEDNN_GRADIENT = 512  # With fewer inputs and outputs, the product does not repay its operand's copy.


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
