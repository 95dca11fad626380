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

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.console import notice
from bert_recipes.encoders.interface import Encoder, Settings
from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_MOST_PADDING = 128  # Tables are often rounded up to a multiple of 8, 64 or 128 rows.
_ROWS_COMPARED = 32768
_WORDS_SAMPLED = 400
_COMMON_DIRECTIONS = 16
_FEWEST_WORDS = 2000
_SHORTEST_WORD = 5
_STEM = 3  # In letters.
_FEWEST_RELATIVES = 0.05


def adapt_command(model: str, tokenizer: str = "TOKENIZER") -> str:
    return f"`bert-recipes adapt {model} OUT --tokenizer {tokenizer}`"


def swap_advice(model: str) -> str:
    return f"Put the model's own tokenizer back. To move the model to another, run {adapt_command(model)}."


def vocabulary_record(tokenizer: Tokenizer, size: int | None = None) -> dict[str, Any]:
    """Describes the first `size` tokens. Tokens that a user adds after them leave this unchanged."""
    size = size or tokenizer.size
    tokens = sorted((number, token) for token, number in tokenizer.pretrained.get_vocab().items() if number < size)
    return {"size": size, "sha256": hashlib.sha256(json.dumps(tokens).encode()).hexdigest()}


def refuse_recorded_swap(settings: Settings, tokenizer: Tokenizer, model: str) -> None:
    """`settings` are the config of a model folder."""
    if not (metadata := read_metadata(settings)):
        return
    if recorded := metadata.get("vocabulary"):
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
    vectors = vectors - vectors.mean(0)
    # Early in training, all rows move along a few directions, such as that of frequency. Those are taken out.
    common = torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -_COMMON_DIRECTIONS:]
    vectors = F.normalize(vectors - vectors @ common @ common.T)
    similarities = vectors[sample] @ vectors.T
    similarities[range(len(sample)), sample] = -1
    cosines, nearest = similarities.max(1)
    by_chance = math.sqrt(2 * math.log(rows) / table.shape[1])  # The largest cosine among random vectors.
    if cosines.median() < 2 * by_chance:
        return None
    pairs = zip(sample, nearest.tolist(), strict=True)
    return sum(texts[word][:_STEM] == texts.get(other, "")[:_STEM] for word, other in pairs) / len(sample)


@torch.no_grad()
def _sign_of_swap(encoder: Encoder, tokenizer: Tokenizer) -> str | None:
    table = encoder.model.get_input_embeddings().weight
    rows, spare = len(table), len(table) - tokenizer.size
    is_padding = rows % 8 == 0 and spare < _MOST_PADDING
    if spare > rows / 100 and not is_padding:
        return f"the model has {rows:,} embeddings, and the tokenizer has {tokenizer.size:,} tokens"
    share = share_of_relatives(table, tokenizer)
    if share is not None and share < _FEWEST_RELATIVES:
        return "words that are spelt alike do not have similar embeddings, as they would after training"
    return None


def check_for_swap(
    encoder: Encoder, tokenizer: Tokenizer, source: Checkpoint | str, override_advice: str | None = None
) -> None:
    """Judges a model that does not record its vocabulary. `source` is a name where transformers has loaded the weights.

    With `override_advice`, which says how to go on regardless, a sign of a swap is an error. Without it, or for
    an earlier export of ours, which must still open, it is a notice.
    """
    if isinstance(source, str):
        model, settings = source, vars(encoder.config)
    elif source.record:
        return
    else:
        model, settings = source.path, source.model_config or {}
    if read_metadata(settings).get("vocabulary") or not (sign := _sign_of_swap(encoder, tokenizer)):
        return
    problem = f"The tokenizer does not seem to be the one that {model} was trained with: {sign}. {swap_advice(model)}"
    if override_advice and not read_metadata(settings):
        raise UserError(f"{problem} If it is the right one, {override_advice}.")
    notice(problem)


def check_before_use(encoder: Encoder, tokenizer: Tokenizer, source: Checkpoint) -> None:
    """Refuses a model that is to be adapted, or to teach. An export of it records its tokenizer as the right one."""
    check_for_swap(encoder, tokenizer, source, f"use the result of `bert-recipes export {source.path} FOLDER`")
