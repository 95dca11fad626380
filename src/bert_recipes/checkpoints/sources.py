"""Where a model comes from: the checkpoint that a source stands for, and the phases that it has been through.

A source is a file, a run's folder, a model folder or a hub id. What its checkpoint leaves out is completed here.

The phases are for the model card, and hold no path of the machine that trained it. Each is a dict with a `kind`:

- `source` is someone else's model, with its `name` if that is a hub id that the user is known to have typed.
- `adapted` has the `changes` of `bert-recipes adapt`.
- `pre-trained` and `fine-tuned` have `task`, `optimizer`, `step`, `total_steps`, `batch_size` and `max_seq_len`.
  A cooldown also has the step that it was `cooled_from`, and a run on several corpora has its `mixes`.
- `link` stands for the phases of another checkpoint, by its `path`. It is only in a `Record`, and is followed here.
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from bert_recipes.checkpoints.folder import BEST, RunFolder, open_checkpoint
from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import EXTRAS_FILE, Checkpoint, read_checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.console import notice
from bert_recipes.data.mixture import mixes_up_to
from bert_recipes.errors import UserError, first_line
from bert_recipes.options import DEFAULT_TOKENIZER
from bert_recipes.paths import NoSuchModel, hub_id, no_such_model
from bert_recipes.stores import is_remote
from bert_recipes.tokenization.tokenizer import Tokenizer

Phase = dict[str, Any]

_BERT_VOCABULARY = range(30522, 30529)
_NAMING_THE_SOURCE = {"*", "load_path", "model.pretrained_model_name"}  # Among a record's private keys.

FORCED_TOKENS = ("forced_bos_token_id", "forced_eos_token_id")
_GENERATION = (
    *FORCED_TOKENS,
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "repetition_penalty"),
)
_NEVER = -1e4  # The bias of a token that is not to be written.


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


def open_model(location: str) -> Checkpoint:
    """Opens any source. A run's folder stands for its best checkpoint if it has one, and else for its newest."""
    location = str(Path(location).expanduser()) if location.startswith("~") else location
    checkpoint = _from_hub(name) if (name := hub_id(location)) else open_checkpoint(location)
    record = checkpoint.record if checkpoint else None
    if not location.endswith((".pt", ".symlink")) and (checkpoint is None or (record and record.is_finetuning)):
        best = RunFolder(location).best()
        if best and best.record and (record is None or best.record.run_id == record.run_id):
            notice(f"{location} stands for its {BEST}, from step {best.step:,}.")
            checkpoint = best
    if checkpoint is None:
        raise no_such_model(location)
    if later := sorted({str(path.parent) for path in Path(location).glob("phase*/**/ep*-rank0.pt")}):
        notice(f"{location} stands for its own phase only. For a later one, name {' or '.join(later)}.")
    _complete_config(checkpoint)
    if checkpoint.is_encoder_decoder and not checkpoint.record:
        _gather_generation(checkpoint)
        _add_row_of_mask(checkpoint)
    return checkpoint


def refuse_causal_stage(checkpoint: Checkpoint) -> None:
    """Refuses weights that have so far only predicted the next token. As an encoder, they are close to random ones."""
    record = checkpoint.record
    if record and record.causal_steps and checkpoint.step <= record.causal_steps:
        run = checkpoint.path.rpartition("/")[0] or "."
        raise UserError(
            f"{checkpoint.path} is from step {checkpoint.step:,}, in the causal stage, which ends at step "
            f"{record.causal_steps:,}. It has not been trained as a masked-LM yet. To finish it, run its training "
            f"command again without any stop_at. For a usable model now, run `bert-recipes cooldown {run}`."
        )


def _table_rows(checkpoint: Checkpoint) -> int | None:
    return next((len(rows) for key, rows in checkpoint.weights.items() if key.endswith("word_embeddings.weight")), None)


def _complete_config(checkpoint: Checkpoint) -> None:
    """Completes a config from the weights. The original recipe stored none, or one from before it resized the table."""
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


def _gather_generation(checkpoint: Checkpoint) -> None:
    """Collects a published encoder-decoder's settings of generation, which are spread over several files.

    They go where the summarization pipeline reads them last, which checkpoints and exports then keep.
    """
    config = checkpoint.model_config or {}
    stated = dict(config)
    if checkpoint.folder and (path := checkpoint.folder / "generation_config.json").exists():
        try:
            stated |= json.loads(path.read_bytes())
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} cannot be read: {first_line(error)}. Copy it again.") from None
    tasks = config.get("task_specific_params") or {}
    general = {name: stated[name] for name in _GENERATION if stated.get(name) is not None}
    config["task_specific_params"] = {**tasks, "summarization": {**general, **tasks.get("summarization", {})}}


def _add_row_of_mask(checkpoint: Checkpoint) -> None:
    """Gives `<mask>` the row of the unknown token. BART's models for summaries have none for it."""
    config, weights = checkpoint.model_config or {}, checkpoint.weights
    rows = config["vocab_size"]
    tokenizer = checkpoint.tokenizer() if "final_logits_bias" in weights else None
    if tokenizer is None or not tokenizer.mask_id == rows == tokenizer.size - 1:
        return
    for key in weights:
        if key.endswith(("shared.weight", "embed_tokens.weight", "lm_head.weight")):
            weights[key] = torch.cat([weights[key], weights[key][tokenizer.unknown_id][None]])
    weights["final_logits_bias"] = torch.nn.functional.pad(weights["final_logits_bias"], (0, 1), value=_NEVER)
    config["vocab_size"] = rows + 1


def assumed_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """Returns BERT's tokenizer for a vocabulary of its size. The published MosaicBERT models come without one."""
    if (checkpoint.model_config or {}).get("vocab_size") not in _BERT_VOCABULARY:
        return None
    notice(
        f"{checkpoint.path} has no tokenizer. Its vocabulary is the size of {DEFAULT_TOKENIZER}'s, so that is taken."
    )
    return Tokenizer(DEFAULT_TOKENIZER)


def _without_names(phases: list[Phase]) -> list[Phase]:
    return [{"kind": "source"} if phase["kind"] == "source" else phase for phase in phases]


def phases_of_source(location: str, settings: dict[str, Any]) -> list[Phase]:
    """Returns the phases of a model that is no checkpoint of ours. `settings` are its config."""
    metadata = read_metadata(settings)
    if history := metadata.get("history"):
        return history if "sha256" in metadata else _without_names(history)  # Earlier releases named folders too.
    return [{"kind": "source", "name": name} if (name := hub_id(location)) else {"kind": "source"}]


def _followed(link: Phase, length: int) -> list[Phase]:
    """Returns the phases of the checkpoint that a link names if it is still there, and else a nameless source."""
    with contextlib.suppress(UserError):
        source = open_checkpoint(link["path"]) if link["identity"] and not is_remote(link["path"]) else None
        if source and source.matches(link["identity"]):
            return phases_before(source, link["mode"], length)
    return [{"kind": "source"}]


def earlier_phases(record: Record) -> list[Phase]:
    """Returns the phases before the run's, with no link among them."""
    parts = (_followed(phase, record.length) if phase["kind"] == "link" else [phase] for phase in record.history)
    phases = [phase for part in parts for phase in part]
    return _without_names(phases) if _NAMING_THE_SOURCE & {*record.private_keys} else phases


def phases_of(checkpoint: Checkpoint) -> list[Phase]:
    if (record := checkpoint.record) is None:
        return phases_of_source(checkpoint.path, checkpoint.model_config or {})
    latest = {
        "kind": "fine-tuned" if record.is_finetuning else "pre-trained",
        "task": record.class_name("task"),
        "optimizer": record.class_name("optimizer"),
        "step": checkpoint.step,
        "total_steps": record.total_steps,
        "batch_size": record.recipe["global_train_batch_size"],
        "max_seq_len": record.length,
    }
    if mixes := mixes_up_to(record.mixture, checkpoint.step):
        latest["mixes"] = mixes
    if record.transition.get("is_cooldown"):
        latest["cooled_from"] = record.transition["step"]
    return [*earlier_phases(record), latest]


def is_finetuned(checkpoint: Checkpoint) -> bool:
    """Returns whether this package has fine-tuned the model, which may be an export."""
    return any(phase["kind"] == "fine-tuned" for phase in phases_of(checkpoint))


def phases_before(source: Checkpoint, mode: str, length: int) -> list[Phase]:
    """Returns the history of a run that starts from `source`. A resume at the same length is no new phase."""
    if source.record and mode == "resume" and source.record.length == length:
        return earlier_phases(source.record)
    return phases_of(source)
