"""The precisions that a device has, and the one that `auto` takes."""

import torch

from bert_recipes.model import cpu

DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


def precisions_of(device: torch.device) -> tuple[str, ...]:
    """Returns all precisions that a CPU or a GPU can train in."""
    return gpu_precisions(_has_bf16(device)) if device.type == "cuda" else ("fp32", "amp_bf16")


def gpu_precisions(has_bf16: bool) -> tuple[str, ...]:
    return tuple(name for name in DTYPES if has_bf16 or name != "amp_bf16")


def _has_bf16(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def automatic_precision(device: torch.device) -> tuple[str, str]:
    """Returns the fastest precision of a CPU or a GPU, and why it was chosen."""
    if device.type == "cuda":
        return automatic_gpu_precision(_has_bf16(device))
    return ("amp_bf16", "this CPU has bf16") if cpu.NATIVE_BF16 else ("fp32", "this CPU has no bf16")


def automatic_gpu_precision(has_bf16: bool) -> tuple[str, str]:
    if has_bf16:
        return "amp_bf16", "this GPU has bf16"
    return "amp_fp16", "this GPU has no bf16, so fp16 with loss scaling"
