"""The checkpoint that a source stands for: a file, a run's folder, a model folder or a hub id."""

import re
from pathlib import Path

from bert_recipes.checkpoints.encoder_decoders import complete_encoder_decoder
from bert_recipes.checkpoints.folder import BEST, RunFolder, open_checkpoint
from bert_recipes.checkpoints.reader import EXTRAS_FILE, Checkpoint, read_checkpoint
from bert_recipes.config.schema import DEFAULT_TOKENIZER
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.readers.sources import HUB_ID
from bert_recipes.tokenization.tokenizer import Tokenizer

_BERT_VOCABULARY = range(30522, 30529)


class NoSuchModel(UserError):
    """Nothing is at the location, or it cannot be reached."""


def _from_hub(name: str) -> Checkpoint:
    from huggingface_hub import snapshot_download

    small = ["config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
    small += ["generation_config.json"]
    small += ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]_*/*"]
    try:
        for weights in ("model*.safetensors*", "pytorch_model*.bin*"):
            folder = Path(snapshot_download(name, allow_patterns=[*small, "*.model", EXTRAS_FILE, weights]))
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
    if checkpoint.is_encoder_decoder and not checkpoint.record:
        complete_encoder_decoder(checkpoint)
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
    for stale in ("auto_map", "_name_or_path", "torch_dtype", "dtype", "attention_backend"):
        checkpoint.model_config.pop(stale, None)


def assumed_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """Returns BERT's tokenizer for a vocabulary of its size. The published MosaicBERT models come without one."""
    if (checkpoint.model_config or {}).get("vocab_size") not in _BERT_VOCABULARY:
        return None
    notice(
        f"{checkpoint.path} has no tokenizer. Its vocabulary is the size of {DEFAULT_TOKENIZER}'s, so that is taken."
    )
    return Tokenizer(DEFAULT_TOKENIZER)
