"""Noticing a GPU that PyTorch cannot use, so that a server does not fall back to the CPU in silence."""

import os
import subprocess

import torch

_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]


def unusable_gpu() -> str | None:
    """Returns a sentence about a GPU that the driver shows and PyTorch does not, or None if there is no such GPU."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        lines = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):  # A machine with no GPU has no such program, or the program fails.
        return None
    if not lines:
        return None
    name, _, driver = lines[0].rpartition(", ")
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return f"This machine's {name} has driver {driver}, and PyTorch, which {build}, cannot use it."
