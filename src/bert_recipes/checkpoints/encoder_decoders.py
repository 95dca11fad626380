"""Completes the checkpoint of a published encoder-decoder, whose settings of generation are spread over files."""

import json

import torch

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.errors import UserError, first_line

FORCED_TOKENS = ("forced_bos_token_id", "forced_eos_token_id")
_GENERATION = (
    *FORCED_TOKENS,
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "repetition_penalty"),
)
_NEVER = -1e4  # The bias of a token that is not to be written.


def _gather_generation(checkpoint: Checkpoint) -> None:
    """Puts them all where the summarization pipeline reads them last, which checkpoints and exports then keep."""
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
    """BART's models for summaries have no row for the last token, `<mask>`. It gets that of the unknown token."""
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


def complete_encoder_decoder(checkpoint: Checkpoint) -> None:
    _gather_generation(checkpoint)
    _add_row_of_mask(checkpoint)
