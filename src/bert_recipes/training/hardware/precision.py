"""The precisions, and running a model in one. Composer does this on a GPU and a TPU, but refuses to on a CPU."""

import contextlib
import types
from typing import Any

import torch
from torch import Tensor, nn

from bert_recipes.model import products

DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


def precisions_of(device: torch.device) -> tuple[str, ...]:
    """All that a CPU or a GPU can train in."""
    return gpu_precisions(_has_bf16(device)) if device.type == "cuda" else ("fp32", "amp_bf16")


def gpu_precisions(has_bf16: bool) -> tuple[str, ...]:
    return tuple(name for name in DTYPES if has_bf16 or name != "amp_bf16")


def _has_bf16(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def automatic_precision(device: torch.device) -> tuple[str, str]:
    """Returns the fastest precision of a CPU or a GPU, and why it was chosen."""
    if device.type == "cuda":
        return automatic_gpu_precision(_has_bf16(device))
    return ("amp_bf16", "this CPU has bf16") if products.NATIVE_BF16 else ("fp32", "this CPU has no bf16")


def automatic_gpu_precision(has_bf16: bool) -> tuple[str, str]:
    if has_bf16:
        return "amp_bf16", "this GPU has bf16"
    return "amp_fp16", "this GPU has no bf16, so fp16 with loss scaling"


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def _emulated_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return products.linear(x, layer.weight, layer.bias)


def _in_fp32(layer: nn.LayerNorm, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def adapt_to_cpu_bf16(model: nn.Module) -> None:
    """Gives a `transformers` model what MosaicBERT has built in: emulated products, and LayerNorm in fp32.

    A CPU's autocast would leave LayerNorm in bf16, where its kernel gives wrong gradients.
    """
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.register_forward_pre_hook(_in_fp32)
        elif type(layer) is nn.Linear and not products.NATIVE_BF16:
            layer.forward = types.MethodType(_emulated_forward, layer)  # type: ignore[method-assign]
