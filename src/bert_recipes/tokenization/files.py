"""Reads and writes a tokenizer's folder so that it means the same under transformers 4 and 5."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

# These classes of transformers 5 give no segment ids unless they are told to. In transformers 4 they did.
_WITHOUT_FORMER_SEGMENTS = ("TokenizersBackend", "AlbertTokenizer")


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    """Loads a tokenizer. One saved by transformers 4 keeps its segment ids, since its model was trained with them."""
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if type(tokenizer).__name__ in _WITHOUT_FORMER_SEGMENTS:
        stated = get_tokenizer_config(name)
        is_from_version_5 = "backend" in stated
        if not is_from_version_5 and "model_input_names" not in stated:
            tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return tokenizer


def class_name(tokenizer: PreTrainedTokenizerFast) -> str:
    """Returns a name for the tokenizer's class that both transformers 4 and 5 know."""
    name = type(tokenizer).__name__
    return "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Path, **settings: Any) -> None:
    """Saves a tokenizer with explicit model inputs, since their default depends on the release of transformers.

    `settings` override the entries of `tokenizer_config.json`.
    """
    tokenizer.save_pretrained(folder, legacy_format=False)
    path = folder / "tokenizer_config.json"
    stated = json.loads(path.read_text("utf-8")) | {"model_input_names": tokenizer.model_input_names}
    if stated["tokenizer_class"] == type(tokenizer).__name__:
        stated["tokenizer_class"] = class_name(tokenizer)
    path.write_text(json.dumps(stated | settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
