"""A trained model from any source, for fine-tuning, export and prediction."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

from bert_recipes.checkpoints.architectures import HEADS, Head, apply_surgery, longest_input
from bert_recipes.checkpoints.folder import BEST, RunFolder, open_checkpoint
from bert_recipes.checkpoints.reader import RECORD_KEY, Checkpoint, read_checkpoint
from bert_recipes.checkpoints.versions import IN_FP32, no_init_weights
from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.config.schema import DEFAULT_TOKENIZER
from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line
from bert_recipes.model import MosaicBertConfig
from bert_recipes.model.configuration import VOCAB_MULTIPLE
from bert_recipes.readers.sources import HUB_ID
from bert_recipes.tokenization.tokenizer import Tokenizer

_MOSAIC_LENGTH = 2048  # The model has no limit, but its attention needs ever more memory.
_BERT_VOCABULARY = range(30522, 30529)
_MASKED_LM_KEYS = ("cls.predictions.", "lm_head.", "predictions.", "vocab_transform.", "decoder.", "generator_")


class NoSuchModel(UserError):
    """Nothing is at the location, or it cannot be reached."""


def _from_hub(name: str) -> Checkpoint:
    from huggingface_hub import snapshot_download

    small = ["config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
    try:
        for weights in ("model*.safetensors*", "pytorch_model*.bin*"):
            folder = Path(snapshot_download(name, allow_patterns=[*small, "*.model", weights]))
            if any(folder.glob(weights)):
                break
    except Exception as error:  # The hub's client, requests and the file system each raise their own kinds.
        raise NoSuchModel(
            f"{name} does not exist here, and the hub does not give it ({type(error).__name__}). "
            "Check the path, or the id and that the hub can be reached."
        ) from None
    return read_checkpoint(folder, name)


def is_hub_id(location: str) -> bool:
    path = Path(location)
    return bool(HUB_ID.fullmatch(location)) and path.suffix != ".pt" and not Path(path.parts[0]).exists()


def open_model(location: str) -> Checkpoint:
    """A run's folder stands for its best checkpoint if it has one, and else for its newest."""
    location = str(Path(location).expanduser()) if location.startswith("~") else location
    checkpoint = _from_hub(location) if is_hub_id(location) else open_checkpoint(location)
    record = checkpoint.record if checkpoint else None
    if not location.endswith((".pt", ".symlink")) and (checkpoint is None or (record and record.is_finetuning)):
        best = RunFolder(location).best()
        if best and best.record and (record is None or best.record.run_id == record.run_id):
            notice(f"{location} stands for its {BEST}, from step {best.step:,}.")
            checkpoint = best
    if checkpoint is None:
        raise NoSuchModel(
            f"{location} does not exist or holds no checkpoint. "
            "Give a checkpoint, a run's folder, a model folder or a hub id."
        )
    if later := sorted({str(path.parent) for path in Path(location).glob("phase*/**/ep*-rank0.pt")}):
        notice(f"{location} stands for its own phase only. For a later one, name {' or '.join(later)}.")
    _complete_config(checkpoint)
    return checkpoint


def _table_rows(checkpoint: Checkpoint) -> int | None:
    return next((len(rows) for key, rows in checkpoint.weights.items() if key.endswith("word_embeddings.weight")), None)


def _complete_config(checkpoint: Checkpoint) -> None:
    """The original recipe resized the table after it had stored the config, and may have stored none."""
    weights = checkpoint.weights
    if checkpoint.model_config is None:
        inner = next((weights[key] for key in weights if key.endswith(("wo.weight", "0.output.dense.weight"))), None)
        if inner is None or len(inner) % 64 or not any(key.startswith("bert.") for key in weights):
            raise UserError(
                f"{checkpoint.path} does not describe its architecture. "
                "Save its weights in a folder as pytorch_model.bin, with the model's config.json beside them."
            )
        layers = {found[1] for key in weights if (found := re.search(r"\.layer\.(\d+)\.", key))}
        sizes = {"hidden_size": len(inner), "intermediate_size": inner.shape[1], "num_hidden_layers": len(layers)}
        checkpoint.model_config = {"model_type": "bert", "num_attention_heads": len(inner) // 64, **sizes}
        if "classifier.bias" in weights:
            checkpoint.model_config["num_labels"] = len(weights["classifier.bias"])
        notice(f"{checkpoint.path} has no config. Its sizes are read from its weights, with BERT's 64 channels a head.")
    if checkpoint.state and not checkpoint.record:
        checkpoint.model_config["vocab_size"] = _table_rows(checkpoint) or checkpoint.model_config["vocab_size"]
    checkpoint.model_config.setdefault("vocab_size", _table_rows(checkpoint))
    for stale in ("auto_map", "_name_or_path", "torch_dtype", "dtype", "transformers_version", "attention_backend"):
        checkpoint.model_config.pop(stale, None)


def assumed_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """The published MosaicBERT models come without one."""
    if (checkpoint.model_config or {}).get("vocab_size") not in _BERT_VOCABULARY:
        return None
    notice(
        f"{checkpoint.path} has no tokenizer. Its vocabulary is the size of {DEFAULT_TOKENIZER}'s, so that is taken."
    )
    return Tokenizer(DEFAULT_TOKENIZER)


def head_of(checkpoint: Checkpoint) -> Head:
    """By the weights, since a config may name the class of the model that it was first made for."""
    keys, classes = checkpoint.weights.keys(), str((checkpoint.model_config or {}).get("architectures"))
    if any(key.startswith("classifier.") for key in keys):
        return HEADS["tag" if HEADS["tag"].suffix in classes else "classify"]
    if any(key.startswith("qa_outputs.") for key in keys):
        return HEADS["answer"]
    return HEADS["fill-mask" if any(key.startswith(_MASKED_LM_KEYS) for key in keys) else "embed"]


@dataclass
class Trained:
    """On the CPU, in fp32 and in evaluation mode, with no weight left random."""

    source: Checkpoint
    head: Head
    model: Any
    tokenizer: Tokenizer | None

    @property
    def usage(self) -> dict[str, Any]:
        """What it was trained on: `max_seq_len`, and for a classifier `pairs`. Empty for others' models."""
        stored = getattr(self.model.config, RECORD_KEY, {})
        return {**stored, "max_seq_len": self.source.record.length} if self.source.record else stored

    @property
    def longest_input(self) -> int | None:
        return self.source.surgery.get("alibi", {}).get("max_sequence_length") or longest_input(self.model.config)

    @property
    def usual_limit(self) -> int:
        """Where inputs are cut unless the user says otherwise."""
        return self.longest_input or max(_MOSAIC_LENGTH, self.usage.get("max_seq_len", 0))


def _tokenizer(checkpoint: Checkpoint, name: str | None) -> Tokenizer | None:
    own, named = checkpoint.tokenizer(), Tokenizer(name) if name else None
    if own and named and own.fingerprint != named.fingerprint:
        raise UserError(f"{checkpoint.path} was trained with another tokenizer than {name}. Leave out --tokenizer.")
    tokenizer, rows = own or named or assumed_tokenizer(checkpoint), (checkpoint.model_config or {})["vocab_size"]
    if tokenizer and (rows < tokenizer.size or (not own and rows >= tokenizer.size + VOCAB_MULTIPLE)):
        raise UserError(
            f"{checkpoint.path} has a vocabulary of {rows:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.size:,} tokens. Give the model's own with --tokenizer."
        )
    return tokenizer


def _config(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> PretrainedConfig:
    settings = dict(checkpoint.model_config or {})
    if checkpoint.model_name == "mosaic_bert":
        return MosaicBertConfig(**{**settings, **({"real_vocab_size": tokenizer.size} if tokenizer else {})})
    if (kind := settings.pop("model_type", "bert")) not in CONFIG_MAPPING:
        raise UserError(f"{checkpoint.path} is a model of type '{kind}', which transformers does not have built in.")
    return CONFIG_MAPPING[kind](**settings)


def restore(location: str, tokenizer_name: str | None = None) -> Trained:
    checkpoint = open_model(location)
    tokenizer, head = _tokenizer(checkpoint, tokenizer_name), head_of(checkpoint)
    try:
        config = _config(checkpoint, tokenizer)
        with no_init_weights():
            if isinstance(config, MosaicBertConfig):
                model = head.mosaic(config)
            else:
                attention = "eager" if checkpoint.surgery else None
                model = head.auto.from_config(config, attn_implementation=attention, **IN_FP32)
    except (ValueError, TypeError) as error:
        raise UserError(f"The model in {checkpoint.path} cannot be built: {first_line(error)}.") from None
    model.tie_weights()
    apply_surgery(model, checkpoint.surgery)
    if not any("pooler." in key for key in checkpoint.weights) and head.task == "embed" and hasattr(model, "pooler"):
        model.pooler = None
    load_weights(model, checkpoint, tokenizer.size if tokenizer else config.vocab_size)
    checkpoint.state.pop("optimizers", None)
    return Trained(checkpoint, head, model.eval(), tokenizer)
