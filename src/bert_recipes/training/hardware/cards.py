"""The devices that this torch can use, and their precisions. Each error says what to install instead."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

import torch

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.model import cpu
from bert_recipes.training.hardware.busy_cores import share_busy_cores

_LATEST = "Run `make install-latest`, or see docs/installing.md for the latest stack without a clone"
_LOCKED = "Run `make install STACK=locked`, or build the image with `--build-arg STACK=locked`"
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # Each major release of CUDA needs at least this NVIDIA driver.
DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


def _capabilities(architectures: Sequence[str], kind: str) -> list[tuple[int, int]]:
    """Returns the compute capabilities of one `kind`: `sm_86` is machine code for 8.6, and `compute_86` is PTX."""
    matches = (re.fullmatch(rf"{kind}_(\d+)(\d)[a-z]?", name) for name in architectures)
    return [(int(match[1]), int(match[2])) for match in matches if match]


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Returns whether a torch that was built for `architectures` runs on a GPU of this compute capability."""
    # Machine code also runs on later GPUs of its own generation. The driver compiles PTX for any later GPU.
    machine_code = (built for built in _capabilities(architectures, "sm") if built[0] == capability[0])
    return any(built <= capability for built in (*machine_code, *_capabilities(architectures, "compute")))


def ask_driver(field: str) -> str | None:
    """Returns the first GPU's `name` or `driver_version` from nvidia-smi, whether or not torch sees it, or None."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return None if answer.returncode else answer.stdout.partition("\n")[0].strip() or None


def count_gpus(way_to_cpu: str) -> int:
    """Returns the number of GPUs. It raises if torch cannot use them, rather than fall back to the CPU unnoticed.

    `way_to_cpu` is the flag or setting that the error message offers for choosing the CPU.
    """
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not (card := ask_driver("name") or (torch.cuda.device_count() and "a GPU")):
        return 0
    if torch.version.cuda is None:
        raise UserError(
            f"This machine has {card}, but torch {torch.__version__} was built without CUDA, as the locked one is "
            f"on ARM. {_LATEST}. To use the CPU, pass {way_to_cpu}."
        )
    major = torch.version.cuda.partition(".")[0]
    older = f" If it cannot be updated: {_LOCKED}. That stack has CUDA 12." if major != "12" else ""
    raise UserError(
        f"This machine has {card}, but CUDA {torch.version.cuda} does not start on it. Update the NVIDIA driver to "
        f"{_OLDEST_DRIVERS.get(major, 'the newest')} or later, and check CUDA_VISIBLE_DEVICES.{older} "
        f"To use the CPU, pass {way_to_cpu}."
    )


def check_kernels(device: torch.device) -> None:
    """Raises if torch has no kernels for this GPU, which would otherwise fail with "no kernel image is available"."""
    capability = torch.cuda.get_device_capability(device)
    architectures = torch.cuda.get_arch_list()
    built = _capabilities(architectures, "sm")
    if torch.version.hip or not built or has_kernels(capability, architectures):
        return
    raise UserError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, which is "
        f"sm_{capability[0]}{capability[1]}. It has {', '.join(architectures)}. "
        f"{_LOCKED if capability < min(built) else _LATEST}."
    )


def usable_device(wanted: str | None) -> torch.device:
    """Returns the checked device for `--device`, which is `cpu`, `gpu`, or None for a GPU if there is one."""
    gpus = 0 if wanted == "cpu" else count_gpus("--device cpu")
    if wanted == "gpu" and not gpus:
        raise UserError("--device gpu, but PyTorch sees no CUDA device. Check the driver, or leave it out.")
    for index in range(gpus):
        check_kernels(torch.device("cuda", index))
    return torch.device("cuda", 0) if gpus else torch.device("cpu")


def prepare_gpu(device: torch.device) -> None:
    torch.cuda.set_device(device)
    # Composer switches TF32 on when the Trainer is built, which would invalidate any code compiled before then.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    # cuDNN's attention, which a recent torch prefers on an H100 or a B200, takes a second to plan each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)


def prediction_device(wanted: str | None) -> str:
    """Returns the device to predict on. Unless a GPU was asked for, one that cannot be used gives way to the CPU."""
    try:
        device = usable_device(wanted)
    except UserError as error:
        if wanted:
            raise
        notice(f"The model runs on the CPU. {error}")
        return "cpu"
    if device.type == "cuda":
        prepare_gpu(device)
    else:
        share_busy_cores()
    return str(device)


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
