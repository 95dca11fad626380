"""The one reader of checkpoints: ours, stock Composer's, and model folders. It runs no code from a file."""

import datetime
import functools
import io
import json
import pickle
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bert_recipes.checkpoints.identity import model_identity, sampled_identity
from bert_recipes.checkpoints.metadata import EXPORT_VERSION, read_metadata
from bert_recipes.checkpoints.migrations import read_record
from bert_recipes.checkpoints.record import FORMAT_VERSION, Record
from bert_recipes.errors import UserError, first_line, is_damaged_archive
from bert_recipes.tokenization.tokenizer import Tokenizer

RECORD_KEY = "bert_recipes"  # Beside Composer's `state` and `rng`.
EXTRAS_FILE = "extras.safetensors"  # In an export: the further models of the objective that trained it.
_OLD_TORCH_FORMAT = b"\x80\x02\x8a\x0a"  # How files began before torch 1.6. They have no checksums.
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_UNUSED_OBJECTS = ("torchmetrics.", "composer.", "torch.nn.modules.loss.")  # Older Composer pickled its metrics.

# Beyond tensors and plain values, Composer's checkpoints hold these.
_HARMLESS: list[Any] = [
    datetime.timedelta,
    torch.torch_version.TorchVersion,
    np.ndarray,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("uint32", "int32", "int64", "float32", "float64", "bool")),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0])
        for core in ("core", "_core")
        if callable(function)
    ),
]


class _Inert:
    """Stands in for a pickled object that nothing here uses, so that its own code never runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class Damaged(UserError):
    """The file's bytes are not those that were written. A newer format, or unsafe content, is no damage."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} is corrupt or cut short ({reason}). Copy it again, or use an earlier checkpoint.")
        self.reason = reason


@dataclass
class Checkpoint:
    path: str
    weights: dict[str, Tensor]  # By the names of the `transformers` model.
    model_config: dict[str, Any] | None
    state: dict[str, Any]  # Composer's; empty for a model folder.
    tokenizer_files: dict[str, str]  # Empty if the checkpoint has no tokenizer.
    record: Record | None = None  # None unless this package wrote it.
    extras: dict[str, Tensor] = field(default_factory=dict)  # The weights of the objective's further models.
    folder: Path | None = None  # Where a model folder's files are on this machine.

    @property
    def is_encoder_decoder(self) -> bool:
        return bool((self.model_config or {}).get("is_encoder_decoder"))

    def release_weights(self) -> None:
        """Frees the model's weights. What is known from them stays known."""
        _ = self.model_name, self.surgery
        self.weights.clear()

    def release_tensors(self) -> None:
        """Frees the model's weights and the optimizer's state."""
        self.release_weights()
        self.state.pop("optimizers", None)

    @property
    def exported_extras(self) -> dict[str, Tensor]:
        if self.record is None:
            return self.extras
        return {
            key: value for key, value in self.extras.items() if key.partition(".")[0] in self.record.exported_extras
        }

    @functools.cached_property
    def model_name(self) -> Literal["mosaic_bert", "hf_bert"]:
        """The kind of model. The keys tell it, since published MosaicBERT configs say `model_type: bert`."""
        return "mosaic_bert" if any(key.endswith("self.Wqkv.weight") for key in self.weights) else "hf_bert"

    @property
    def allows_surgery(self) -> bool:
        """Whether Composer's algorithms can have changed its layers. MosaicBERT has those changes built in."""
        return self.model_name == "hf_bert"

    @functools.cached_property
    def surgery(self) -> dict[str, Any]:
        """The Composer algorithms that changed a stock BERT's architecture, with their settings."""
        if not self.allows_surgery:
            return {}
        if self.record:
            named = self.record.recipe["algorithms"]
            return {name: named[name] for name in ("alibi", "gated_linear_units") if named[name] is not None}
        found: dict[str, Any] = {}
        if "'Alibi'" in str(self.state.get("algorithms")):
            table = next(value for key, value in self.weights.items() if key.endswith("position_embeddings.weight"))
            found["alibi"] = {"max_sequence_length": len(table)}
        if any(key.endswith("output.gated_layer.weight") for key in self.weights):
            kinds = ("gated_layer", "non_gated_layer")
            biases = {f"{kind}_bias": any(key.endswith(f".{kind}.bias") for key in self.weights) for kind in kinds}
            found["gated_linear_units"] = biases
        return found

    def tokenizer(self) -> Tokenizer | None:
        name = self.record.tokenizer_name if self.record else f"the one in {self.path}"
        files = self.tokenizer_files
        return Tokenizer.from_files(name, files, needs_mask=not self.is_encoder_decoder) if files else None

    @property
    def precision(self) -> str | None:
        """The precision that the run trained in, if that is known."""
        return self.record.precision if self.record else None

    @property
    def step(self) -> int:
        return int(self.timestamp.get("batch", 0))

    @property
    def timestamp(self) -> dict[str, Any]:
        return self.state.get("timestamp", {}).get("Timestamp", {})

    @property
    def optimizer_state(self) -> dict[str, Any]:
        return next(iter(self.state.get("optimizers", {}).values()), {})

    @property
    def moments(self) -> dict[str, dict[str, Tensor]]:
        """A built-in optimizer's state for each parameter, by its name in the objective."""
        named = {key: value for key, value in self.optimizer_state.get("state", {}).items() if isinstance(key, str)}
        return named if self.record else {f"model.{_bare(key)}": value for key, value in named.items()}

    @functools.cached_property
    def _identities(self) -> tuple[str, str]:
        whole = model_identity(
            self.step, {**self.weights, **self.extras}, self.model_config, self.tokenizer_files, self.folder
        )
        return whole, sampled_identity(self.step, self.weights)

    @property
    def identity(self) -> str:
        """A hash of the step, the weights, the config and the tokenizer, as they were read. Any copy has the same."""
        return self._identities[0]

    def matches(self, identity: str | None) -> bool:
        """Returns whether a stored identity is this model's. It may be of the kind that earlier releases stored."""
        return identity in self._identities


def _bare(key: str) -> str:
    return key.removeprefix("module.").removeprefix("model.")


def read_checkpoint(path: Path, name: str | None = None) -> Checkpoint:
    """`name` is what messages call it, where `path` is only a downloaded copy."""
    name = name or str(path)
    if path.suffix == ".safetensors":
        raise UserError(f"{name} holds only weights. Give its folder, which must have the config.json.")
    try:
        checkpoint = _read_model_folder(path, name) if path.is_dir() else _read_file(path, name)
        _ = checkpoint.identity  # Its users complete the config, and rename and free the weights.
        return checkpoint
    except pickle.UnpicklingError:
        raise UserError(
            f"{name} is not a checkpoint, or holds Python objects that could run code when loaded. "
            "Give a Composer checkpoint that holds only tensors and plain values."
        ) from None
    except (
        OSError,
        RuntimeError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SafetensorError,
    ) as error:
        reason = first_line(error).partition(". ")[0]
        if isinstance(error, SafetensorError) or is_damaged_archive(error):
            raise Damaged(name, reason) from None
        raise UserError(f"{name} cannot be read as a checkpoint ({reason}). Check the file and the path.") from None


def _check_whole(path: Path, name: str) -> None:
    """Checks the archive. `torch.load` ignores the archive's checksums, and would load flipped bits as weights."""
    with path.open("rb") as file:
        if file.read(4) == _OLD_TORCH_FORMAT:
            return
        try:
            with zipfile.ZipFile(file) as archive:
                # torch.save can be told to leave the checksums out.
                bad = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError):
            raise Damaged(name, "it is not a whole archive") from None
    if bad:
        raise Damaged(name, "a checksum does not match")


def _check_version(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{name} has format_version {version}, and this release reads up to {newest}. Upgrade bert-recipes."
        )


def folder_weights(folder: Path, name: str) -> dict[str, Tensor]:
    for first in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{first}.index.json"
        files = {*json.loads(index.read_bytes())["weight_map"].values()} if index.exists() else {first}
        if index.exists() or (folder / first).exists():
            paths = [folder / Path(file).name for file in sorted(files)]
            parts = (_read_file(path, name).weights if path.suffix == ".bin" else load_file(path) for path in paths)
            return {key: value for part in parts for key, value in part.items()}
    raise UserError(f"{name} has a config.json but no model.safetensors or pytorch_model.bin. Copy it again.")


def _read_model_folder(folder: Path, name: str) -> Checkpoint:
    config = json.loads((folder / "config.json").read_text("utf-8-sig"))
    _check_version(name, read_metadata(config).get("format_version", 1), EXPORT_VERSION)
    if "linear" in read_metadata(config):
        raise UserError(
            f"{name} is a linear model, which only predict, serve and evaluate --file take. Name an encoder."
        )
    names = (*_TOKENIZER_FILES, "config.json")  # An older tokenizer's class is told by the model's type.
    files = {file: (folder / file).read_text("utf-8") for file in names if (folder / file).exists()}
    if not files.keys() & _VOCABULARIES:
        has_sentencepiece = any(folder.glob("*.model"))
        files = Tokenizer(str(folder), needs_mask=False).to_files() if has_sentencepiece else {}
    extras = load_file(folder / EXTRAS_FILE) if (folder / EXTRAS_FILE).exists() else {}
    return Checkpoint(name, folder_weights(folder, name), config, {}, files, extras=extras, folder=folder)


def _composer_tokenizer(stored: dict[str, Any]) -> dict[str, str]:
    """Composer keeps each file's parsed content, by its name or, in old releases, by its stem."""
    names = {f"{name.removesuffix('.json')}.json": file for name, file in stored.items()}
    files = {name: json.dumps(file["content"]) for name, file in names.items() if name in _TOKENIZER_FILES}
    files.pop("added_tokens.json", None)  # tokenizer.json has them too.
    return files if "tokenizer.json" in files else {}


def _read_file(path: Path, name: str) -> Checkpoint:
    _check_whole(path, name)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    stand_ins = [(_Inert, target) for target in named if target.startswith(_UNUSED_OBJECTS)]
    with torch.serialization.safe_globals([*_HARMLESS, *stand_ins]):
        content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, dict):
        raise ValueError("it holds no dictionary")
    state = content.get("state", {})
    weights = state.pop("model", content)
    extras = {}
    if RECORD_KEY in content:
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
        extras = {key: weights.pop(key) for key in [*weights] if not key.startswith("model.")}
    if all(_bare(key) != key for key in weights):  # ModernBERT's own prefix is `model.` too, but its head has none.
        weights = {_bare(key): value for key, value in weights.items()}
    if not weights or not all(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError("it holds no model weights")
    if (stored := content.get(RECORD_KEY)) is None:
        described = state.get("integrations", {}).get("huggingface", {})
        config = described.get("model", {}).get("config", {}).get("content")
        return Checkpoint(name, weights, config, state, _composer_tokenizer(described.get("tokenizer", {})))
    version = stored.pop("format_version")
    _check_version(name, version, FORMAT_VERSION)
    record = read_record(stored, version, state)
    return Checkpoint(name, weights, record.model_config, state, record.tokenizer_files, record, extras)


def can_be_read_back(value: object) -> bool:
    """Returns whether a checkpoint that holds `value` would open."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        with torch.serialization.safe_globals(_HARMLESS):
            torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True
