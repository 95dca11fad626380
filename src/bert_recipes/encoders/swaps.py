"""Finds a tokenizer that was put into a model's folder by hand. Its ids would point at other tokens' embeddings.

Our exports record their vocabulary, so there it is certain. Other people's folders are judged by the embeddings.
"""

import hashlib
import json
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.checkpoints.reader import RECORD_KEY, Checkpoint
from bert_recipes.encoders.interface import Encoder, Settings
from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_MOST_PADDING = 128  # Tables are often rounded up to a multiple of 8, 64 or 128 rows.
_ROWS_COMPARED = 32768
_WORDS_SAMPLED = 400
_FEWEST_WORDS = 2000
_SHORTEST_WORD = 5
_STEM = 3  # In letters.
_FEWEST_RELATIVES = 0.05


def way_to_adapt(model: str, tokenizer: str = "TOKENIZER") -> str:
    return f"`bert-recipes adapt {model} OUT --tokenizer {tokenizer}`"


def swap_advice(model: str) -> str:
    return f"Put the model's own tokenizer back. To move the model to another, run {way_to_adapt(model)}."


def vocabulary_record(tokenizer: Tokenizer, size: int | None = None) -> dict[str, Any]:
    """Describes the first `size` tokens. Tokens that a user adds after them leave this unchanged."""
    size = size or tokenizer.size
    tokens = sorted((number, token) for token, number in tokenizer.pretrained.get_vocab().items() if number < size)
    return {"size": size, "sha256": hashlib.sha256(json.dumps(tokens).encode()).hexdigest()}


def refuse_recorded_swap(settings: Settings, tokenizer: Tokenizer, model: str) -> None:
    """`settings` are the config of a model folder."""
    if RECORD_KEY not in settings:
        return
    if recorded := settings[RECORD_KEY].get("vocabulary"):
        is_swapped = recorded != vocabulary_record(tokenizer, recorded["size"])
    else:  # Of an earlier export, only MosaicBERT's number of tokens is known.
        is_swapped = tokenizer.size < (settings.get("real_vocab_size") or 0)
    if is_swapped:
        raise UserError(f"The tokenizer is not the one that {model} was exported with. {swap_advice(model)}")


def share_of_relatives(table: Tensor, tokenizer: Tokenizer) -> float | None:
    """Returns the share of long words whose nearest embedding is that of a word with the same first letters.

    In a trained model, `walked` lies next to `walking`. Under another tokenizer, those rows have unrelated names.
    It returns None if there are too few words to tell, or if the table is no more clustered than a random one.
    """
    spelling = Spelling(tokenizer)
    rows = min(len(table), _ROWS_COMPARED)
    pieces = {number: spelling.piece(token) for token, number in spelling.vocabulary.items() if number < rows}
    texts = {number: piece.text.decode(errors="replace").casefold() for number, piece in pieces.items()}
    words = sorted(number for number, text in texts.items() if len(text) >= _SHORTEST_WORD and text.isalpha())
    if len(words) < _FEWEST_WORDS:
        return None
    sample = words[:: len(words) // _WORDS_SAMPLED]
    vectors = table[:rows].detach().float()
    vectors = F.normalize(vectors - vectors.mean(0))
    similarities = vectors[sample] @ vectors.T
    similarities[range(len(sample)), sample] = -1
    cosines, nearest = similarities.max(1)
    by_chance = math.sqrt(2 * math.log(rows) / table.shape[1])  # The largest cosine among random vectors.
    if cosines.median() < 2 * by_chance:
        return None
    pairs = zip(sample, nearest.tolist(), strict=True)
    return sum(texts[word][:_STEM] == texts.get(other, "")[:_STEM] for word, other in pairs) / len(sample)


@torch.no_grad()
def sign_of_swap(encoder: Encoder, tokenizer: Tokenizer, source: Checkpoint | None) -> str | None:
    """Returns why the tokenizer does not seem to be that of someone else's model, if it does not.

    `source` is None where transformers has loaded the weights.
    """
    settings = (source.model_config or {}) if source else vars(encoder.config)
    if RECORD_KEY in settings or (source and source.record):
        return None
    table = encoder.model.get_input_embeddings().weight
    rows, spare = len(table), len(table) - tokenizer.size
    is_padding = rows % 8 == 0 and spare < _MOST_PADDING
    if spare > rows / 100 and not is_padding:
        return f"the model has {rows:,} embeddings, and the tokenizer has {tokenizer.size:,} tokens"
    share = share_of_relatives(table, tokenizer)
    if share is not None and share < _FEWEST_RELATIVES:
        return "words that are spelt alike do not have similar embeddings, as they would after training"
    return None
