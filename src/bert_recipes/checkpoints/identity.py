"""Hashes that tell models and files apart by their content.

They are XXH3, which is faster than a disk. They guard against mix-ups, and not against a forger.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from bert_recipes.checkpoints.metadata import CONFIG_KEY, read_metadata

# In a model folder, these decide its outputs too: how it generates, and sentence-transformers' modules.
_FURTHER_FILES = ("generation_config.json", "modules.json", "*sentence*.json", "[0-9]_*/*")
# These keys of a config, and of our metadata in it, say only how the model came to be stored.
_ABOUT_STORAGE = {"transformers_version", "_name_or_path", "auto_map", "format_version", "history", "files", "sha256"}


def hash_of_files(paths: Iterable[Path]) -> str:
    """Returns a hash of the files' bytes, whatever their names."""
    digest = xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
            digest.update(str(file.tell()).encode())
    return digest.hexdigest()


def _deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _ABOUT_STORAGE}


def model_identity(
    step: int,
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any] | None,
    tokenizer_files: Mapping[str, str],
    folder: Path | None,
) -> str:
    """Returns a hash of all that decides a model's outputs. Runs store it, so it can never change."""
    further = [path for pattern in _FURTHER_FILES for path in sorted(folder.glob(pattern))] if folder else []
    described = {
        "step": step,
        "tensors": {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()},
        "config": _deciding(config or {}) | {CONFIG_KEY: _deciding(read_metadata(config))},
        "tokenizer": {name: text for name, text in tokenizer_files.items() if name != "config.json"},
        "further": hash_of_files(path for path in further if path.is_file() and not path.name.startswith(".")),
    }
    # The first pass makes every key a text, as sorting needs.
    digest = xxh3_128(json.dumps(json.loads(json.dumps(described, default=str)), sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def sampled_identity(step: int, weights: Mapping[str, Tensor]) -> str:
    """Returns the identity that earlier releases stored. It has only each tensor's first 256 values."""
    digest = hashlib.sha256(str(step).encode())
    for name in sorted(weights):
        digest.update(weights[name].detach().flatten()[:256].float().numpy().tobytes())
    return digest.hexdigest()
