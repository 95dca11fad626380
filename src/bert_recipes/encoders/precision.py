"""Running a model in a low precision. Composer does this on a GPU and a TPU, but refuses to on a CPU."""

import contextlib
import types

import torch
from torch import Tensor, nn

from bert_recipes.model import products


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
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
