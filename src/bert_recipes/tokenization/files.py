"""Reads and writes a tokenizer's folder so that it means the same under transformers 4 and 5."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from bert_recipes.console import notice

# These classes of transformers 5 give no segment ids unless they are told to. In transformers 4 they did.
_WITHOUT_FORMER_SEGMENTS = ("TokenizersBackend", "AlbertTokenizer")
_MANY_CAPITALS = 0.05  # Of the tokens.


def _has_many_capitals(tokenizer: PreTrainedTokenizerFast) -> bool:
    words = tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens}
    return sum(word != word.lower() and not word.startswith("[") for word in words) > _MANY_CAPITALS * len(words)


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    """Loads a tokenizer. One saved by transformers 4 keeps its segment ids, since its model was trained with them."""
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # BERT's class lowercases unless it is told not to, and BioBERT and SciBERT ship nothing that tells it.
    is_unfit = getattr(tokenizer, "do_lower_case", False) and _has_many_capitals(tokenizer)
    if is_unfit and "do_lower_case" not in get_tokenizer_config(name):
        notice(
            "The tokenizer's vocabulary has capitals, and its files do not say whether to lowercase, so case is kept. "
            'To lowercase, put {"do_lower_case": true} in its tokenizer_config.json.'
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, do_lower_case=False)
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
    try:
        tokenizer.save_pretrained(folder, legacy_format=False)
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise OSError(str(error)) from None  # The library reports a failed write as a bare Exception.
    path = folder / "tokenizer_config.json"
    stated = json.loads(path.read_text("utf-8")) | {"model_input_names": tokenizer.model_input_names}
    if stated["tokenizer_class"] == type(tokenizer).__name__:
        stated["tokenizer_class"] = class_name(tokenizer)
    if isinstance(stated.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping under that name.
        stated["additional_special_tokens"] = stated.pop("extra_special_tokens")
    path.write_text(json.dumps(stated | settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
