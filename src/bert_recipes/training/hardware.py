"""The device, the precision and the cores that a run uses."""

import os
from dataclasses import dataclass

import torch
from composer.utils import dist

from bert_recipes.config.schema import Loader, Run
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.tensor_memory import keep_freed_memory
from bert_recipes.training.xla import open_xla

_DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    precision_reason: str
    xla_runtime: str = ""
    xla_cores: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def composer_device(self) -> str:
        return {"cuda": "gpu", "xla": "tpu"}.get(self.device.type, "cpu")


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // dist.get_local_world_size(), 1)


def _tpu(recipe: Run) -> Hardware:
    if dist.get_world_size() > 1:
        raise UserError("With device=tpu, one process drives all cores. Start it with `python main.py`, or with -n 1.")
    device, runtime, cores = open_xla()
    if runtime != "TPU":
        notice(f"device=tpu runs on XLA's {runtime} runtime here, and not on a TPU. See PJRT_DEVICE.")
    automatic = ("amp_bf16", "a TPU has bf16") if runtime == "TPU" else ("fp32", f"XLA's {runtime} runtime")
    return Hardware(
        device, *(automatic if recipe.precision == "auto" else (recipe.precision, "as asked")), runtime, cores
    )


def choose_hardware(recipe: Run) -> Hardware:
    if recipe.device == "tpu":
        return _tpu(recipe)
    gpus, ranks = torch.cuda.device_count(), dist.get_local_world_size()
    if recipe.device == "gpu" and not gpus:
        raise UserError("device=gpu, but PyTorch sees no CUDA device. Check the driver, or pass device=cpu.")
    if recipe.device == "cpu" or not gpus:
        if recipe.precision not in ("auto", "fp32"):
            raise UserError(f"precision {recipe.precision} needs a GPU, and this run is on a CPU. Pass precision=fp32.")
        return Hardware(torch.device("cpu"), "fp32", "the only one that Composer has on a CPU")
    if not torch.cuda.is_available():
        raise UserError("There is a GPU, but CUDA does not start on it. Update the NVIDIA driver, or pass device=cpu.")
    if ranks > gpus:
        raise UserError(f"{ranks} ranks were started on a machine with {gpus} GPU(s). Launch with -n {gpus}.")
    device = torch.device("cuda", dist.get_local_rank())
    return Hardware(device, *gpu_precision(recipe, torch.cuda.get_device_capability(device) >= (8, 0)))


def gpu_precision(recipe: Run, has_bf16: bool) -> tuple[str, str]:
    """And the reason."""
    if recipe.precision == "amp_bf16" and not has_bf16:
        raise UserError("precision amp_bf16 needs an Ampere or newer GPU. Pass precision=amp_fp16.")
    if recipe.precision != "auto":
        return recipe.precision, "as asked"
    return (
        ("amp_bf16", "this GPU has bf16")
        if has_bf16
        else ("amp_fp16", "this GPU has no bf16, so fp16 with loss scaling")
    )


def prepare_process(recipe: Run, hardware: Hardware) -> None:
    # ALiBi's far attention weights underflow into denormal numbers, which many CPUs handle a hundred times slower.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in os.environ and dist.get_local_world_size() > 1:
        torch.set_num_threads(max(min(torch.get_num_threads() // dist.get_local_world_size(), cores_per_rank()), 1))
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)
    else:
        keep_freed_memory()
    # Blocks are compiled one at a time, so gradients already overlap with their exchange.
    torch._dynamo.config.optimize_ddp = False
    # There is a graph for training and evaluation, each with and without the last block's selection.
    torch._dynamo.config.recompile_limit = 64
    if dist.get_world_size() > 1:
        dist.initialize_dist(hardware.composer_device, timeout=1800 + float(recipe.store_timeout.value))


def loader_workers(loader: Loader, hardware: Hardware) -> int:
    """On a CPU, workers would only take cores from the model."""
    if loader.num_workers != "auto":
        return loader.num_workers
    return (
        0
        if "cpu" in (hardware.device.type, hardware.xla_runtime.lower())
        else min(max(cores_per_rank() - 1, 1), _MOST_WORKERS)
    )


def describe_hardware(hardware: Hardware) -> None:
    device = hardware.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    name = f"{hardware.xla_runtime} through XLA" if hardware.xla_cores else name
    say(f"device: {hardware.xla_cores or dist.get_world_size()} x {name}")
    say(f"precision: {hardware.precision} ({hardware.precision_reason})")
