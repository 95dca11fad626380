"""The device, the precision and the cores that a run uses."""

import os
from dataclasses import dataclass, replace

import torch

from bert_recipes import distributed
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice, say
from bert_recipes.data.options import Loader
from bert_recipes.errors import UserError
from bert_recipes.model import cpu
from bert_recipes.training.hardware.busy_cores import share_busy_cores
from bert_recipes.training.hardware.cards import (
    DTYPES,
    automatic_gpu_precision,
    automatic_precision,
    check_kernels,
    count_gpus,
    gpu_precisions,
    precisions_of,
    prepare_gpu,
)
from bert_recipes.training.hardware.memory import keep_freed_memory
from bert_recipes.training.hardware.xla import open_xla

_MOST_WORKERS = 8


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    precision_reason: str
    xla_runtime: str = ""
    xla_cores: int = 0
    precisions: tuple[str, ...] = ("fp32", "amp_bf16")  # All that the device can train in.
    is_elsewhere: bool = False  # A GPU that a run is only planned for. `device` is then this machine's CPU.

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def composer_device(self) -> str:
        return {"cuda": "gpu", "xla": "tpu"}.get(self.device.type, "cpu")

    @property
    def is_cpu_bf16(self) -> bool:
        return self.device.type == "cpu" and self.precision == "amp_bf16"

    @property
    def composer_precision(self) -> str:
        """Composer refuses bf16 on a CPU, so there the objective sets the precision itself."""
        return "fp32" if self.is_cpu_bf16 else self.precision


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // distributed.local_world_size(), 1)


def _tpu(recipe: Recipe) -> Hardware:
    if distributed.world_size() > 1:
        raise UserError("With device=tpu, one process drives all cores. Start it with -n 1.")
    device, runtime, cores = open_xla()
    if runtime != "TPU":
        notice(f"device=tpu runs on XLA's {runtime} runtime here, and not on a TPU. See PJRT_DEVICE.")
    automatic = ("amp_bf16", "a TPU has bf16") if runtime == "TPU" else ("fp32", f"XLA's {runtime} runtime")
    return Hardware(device, *_asked_or(recipe, automatic), runtime, cores)


def open_hardware(recipe: Recipe) -> Hardware:
    """Chooses this rank's device and precision, prepares the process for them, and connects the ranks."""
    hardware = choose_hardware(recipe)
    _prepare_process(recipe, hardware)
    return hardware


def choose_hardware(recipe: Recipe) -> Hardware:
    if recipe.device == "tpu":
        return _tpu(recipe)
    gpus = 0 if recipe.device == "cpu" else count_gpus("device=cpu")
    ranks = distributed.local_world_size()
    if recipe.device == "gpu" and not gpus:
        raise UserError("device=gpu, but PyTorch sees no CUDA device. Check the driver, or pass device=cpu.")
    if not gpus:
        if recipe.precision == "amp_fp16":
            raise UserError("precision amp_fp16 needs a GPU, and this run is on a CPU. Pass precision=auto.")
        cpu = torch.device("cpu")
        return Hardware(cpu, *_asked_or(recipe, automatic_precision(cpu)))
    if ranks > gpus:
        raise UserError(f"{ranks} ranks were started on a machine with {gpus} GPU(s). Launch with -n {gpus}.")
    device = torch.device("cuda", distributed.local_rank())
    check_kernels(device)
    return gpu_hardware(recipe, device, "amp_bf16" in precisions_of(device))


def _asked_or(recipe: Recipe, automatic: tuple[str, str]) -> tuple[str, str]:
    return automatic if recipe.precision == "auto" else (recipe.precision, "as asked")


def gpu_hardware(recipe: Recipe, device: torch.device, has_bf16: bool) -> Hardware:
    if recipe.precision == "amp_bf16" and not has_bf16:
        raise UserError("precision amp_bf16 needs an Ampere or newer GPU. Pass precision=amp_fp16.")
    return Hardware(device, *_asked_or(recipe, automatic_gpu_precision(has_bf16)), precisions=gpu_precisions(has_bf16))


def settle_precision(recipe: Recipe, hardware: Hardware, resumed: Checkpoint | None) -> Hardware:
    """Under `auto`, all ranks take one precision, and a resumed run keeps the one that it had."""
    ranks = distributed.all_gather((hardware.precision, hardware.precisions))
    if without_bf16 := {precision for precision, _ in ranks} - {hardware.precision, "amp_bf16"}:
        hardware = replace(hardware, precision=without_bf16.pop(), precision_reason="another rank has no bf16")
    earlier = resumed.precision if resumed else None
    if earlier in (None, hardware.precision):
        return hardware
    if recipe.precision == "auto" and all(earlier in precisions for _, precisions in ranks):
        assert earlier
        reason = f"the run began in it; pass precision={hardware.precision} for what a new run would take here"
        return replace(hardware, precision=earlier, precision_reason=reason)
    why = "which this device lacks" if recipe.precision == "auto" else "but the recipe asks for another precision"
    notice(f"The run was in {earlier}, {why}. It goes on in {hardware.precision}, so the resume is not exact.")
    return hardware


def _prepare_process(recipe: Recipe, hardware: Hardware) -> None:
    # ALiBi's far attention weights underflow into denormal numbers, which many CPUs handle a hundred times slower.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in os.environ and distributed.local_world_size() > 1:
        torch.set_num_threads(max(min(torch.get_num_threads() // distributed.local_world_size(), cores_per_rank()), 1))
    if hardware.device.type == "cuda":
        prepare_gpu(hardware.device)
    else:
        keep_freed_memory()
        share_busy_cores()
    # Blocks are compiled one at a time, so gradients already overlap with their exchange.
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.recompile_limit = 64  # One process may train several models, each with its own graphs.
    if distributed.world_size() > 1:  # This makes the process group in the way that Composer's Trainer expects it.
        from composer.utils.dist import initialize_dist

        distributed.leave_failures_to_the_watch()
        initialize_dist(hardware.composer_device, timeout=exchange_timeout(recipe))


def exchange_timeout(recipe: Recipe) -> float:
    """Returns the seconds for which a rank waits for the others. Rank 0 may be waiting for a store."""
    return 1800 + float(recipe.store_timeout.value)


def loader_workers(loader: Loader, hardware: Hardware) -> int:
    """Returns the number of loader processes. On a CPU, they would only take cores from the model."""
    if loader.num_workers != "auto":
        return loader.num_workers
    if "cpu" in (hardware.device.type, hardware.xla_runtime.lower()):
        return 0
    return min(max(cores_per_rank() - 1, 1), _MOST_WORKERS)


def describe_hardware(hardware: Hardware) -> None:
    device, precision = hardware.device, f"precision: {hardware.precision} ({hardware.precision_reason})"
    if hardware.is_elsewhere:
        return say(precision)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    name = f"{hardware.xla_runtime} through XLA" if hardware.xla_cores else name
    say(f"device: {hardware.xla_cores or distributed.world_size()} x {name}; {precision}")
    if hardware.is_cpu_bf16 and not cpu.NATIVE_BF16:
        notice("This CPU has no bf16 instructions, so bf16 is emulated. precision=fp32 is faster here.")
