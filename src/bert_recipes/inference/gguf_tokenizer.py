"""Gives llama.cpp a tokenizer. It has three of its own making, and takes only a vocabulary and a few settings.

Each kind here has a function that says why llama.cpp's would give other tokens, and one that writes it.
"""

import json
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer as Backend

from bert_recipes.tokenization.kinds import Folding
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.train import untrained_unigram, untrained_wordpiece

Description = dict[str, Any]  # The content of tokenizer.json.

_ACCENTS = [*map(chr, range(0x300, 0x334))]
_WORD_START = "▁"


def _description(backend: Backend) -> Description:
    return json.loads(backend.to_str())


def _steps(description: Description) -> tuple[Any, Any]:
    return description["normalizer"], description["pre_tokenizer"]


def _tokens(tokenizer: Tokenizer) -> list[str]:
    return tokenizer.pretrained.convert_ids_to_tokens([*range(tokenizer.size)])


# Unigram. llama.cpp normalizes by a table of replacements, which is made here from what the tokenizer does.


def _unigram_obstacle(description: Description) -> str | None:
    foldings = [Folding(case, strips) for case in (None, "default", "turkish") for strips in (False, True)]
    if _steps(description) not in [_steps(_description(untrained_unigram(folding))) for folding in foldings]:
        return "it is a Unigram tokenizer that normalizes or splits in another way than those that are trained here"
    return None


def _replacements(normalize: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yields what becomes of each character, of each decomposed one, and of those with a further accent."""
    for character in map(chr, range(1, sys.maxunicode + 1)):
        if unicodedata.category(character) in ("Cn", "Co", "Cs"):
            continue
        decomposed = unicodedata.normalize("NFD", character)
        for text in {character, decomposed}:
            normal = normalize(text)
            if normal != text:
                yield text, normal
            if decomposed[-1] in _ACCENTS:
                longer = ((text + accent, normalize(text + accent), normalize(accent)) for accent in _ACCENTS)
                yield from ((source, whole) for source, whole, accent in longer if whole != normal + accent)


def _character_map(backend: Backend) -> bytes:
    """Compiles the replacements into SentencePiece's format. The bars keep spaces from being stripped."""
    rules = dict(_replacements(lambda text: backend.normalizer.normalize_str(f"|{text}|")[1:-1]))
    lines = ("\t".join(" ".join(f"{ord(own):X}" for own in side) for side in rule) + "\n" for rule in rules.items())
    sentencepiece.set_min_log_level(1)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "rules.tsv")
        table.write_text("".join(lines))
        compiled = sentencepiece.SentencePieceNormalizer(rule_tsv=str(table)).serialized_model_proto()
    return sentencepiece_model_pb2.ModelProto.FromString(compiled).normalizer_spec.precompiled_charsmap


def _add_unigram(writer: gguf.GGUFWriter, tokenizer: Tokenizer, description: Description) -> None:
    scores = [score for _, score in description["model"]["vocab"]]
    writer.add_tokenizer_model("t5")
    writer.add_token_list(_tokens(tokenizer))
    writer.add_token_scores(scores + [0.0] * (tokenizer.size - len(scores)))
    writer.add_precompiled_charsmap(_character_map(tokenizer.pretrained.backend_tokenizer))
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)


# Byte-level BPE. llama.cpp splits words by one of its built-in patterns, and does not normalize.


def _bpe_obstacle(description: Description) -> str | None:
    normalizer, splitter = (step or {} for step in _steps(description))
    model = description["model"]
    if (splitter.get("type"), splitter.get("use_regex"), splitter.get("add_prefix_space")) != (
        "ByteLevel",
        True,
        False,
    ):
        return "it is a BPE tokenizer that splits words by another pattern than GPT-2's and ModernBERT's"
    if normalizer.get("type") not in (None, "NFC"):
        return "it is a BPE tokenizer that changes the text first, which llama.cpp's does not"
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    return next((f"it is a BPE tokenizer with {name}" for name in options if model.get(name)), None)


def _add_bpe(writer: gguf.GGUFWriter, tokenizer: Tokenizer, description: Description) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("modern-bert")
    writer.add_token_list(_tokens(tokenizer))
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])


# WordPiece. llama.cpp lowercases, keeps only the first part of a composed character, and drops invisible ones.


def _wordpiece_obstacle(description: Description) -> str | None:
    if _steps(description) != _steps(_description(untrained_wordpiece(Folding("default", strip_accents=True)))):
        return "its WordPiece always lowercases and strips accents, as only `--lowercase --strip_accents` does here"
    special = {token["content"] for token in description["added_tokens"]}
    characters = sorted({*"".join(description["model"]["vocab"].keys() - special)})
    for character in characters:
        is_dropped = unicodedata.category(character).startswith("C") or character in ("\ufffd", _WORD_START)
        if is_dropped or not unicodedata.is_normalized("NFD", character):
            return f"its WordPiece would change or drop U+{ord(character):04X}, which is in the vocabulary"
    return None


def _add_wordpiece(writer: gguf.GGUFWriter, tokenizer: Tokenizer, description: Description) -> None:
    special = {token["content"] for token in description["added_tokens"]}
    marked = (
        own if own in special else own[2:] if own.startswith("##") else _WORD_START + own for own in _tokens(tokenizer)
    )
    writer.add_tokenizer_model("bert")
    writer.add_token_list([*marked])


_KINDS = {
    "Unigram": (_unigram_obstacle, _add_unigram),
    "BPE": (_bpe_obstacle, _add_bpe),
    "WordPiece": (_wordpiece_obstacle, _add_wordpiece),
}


def tokenizer_obstacle(tokenizer: Tokenizer) -> str | None:
    """Returns why llama.cpp would give other tokens, or None."""
    description = _description(tokenizer.pretrained.backend_tokenizer)
    kind = description["model"]["type"]
    if kind not in _KINDS:
        return f"it has no {kind} tokenizer"
    if len(tokenizer.prefix) != 1 or len(tokenizer.suffix) != 1:
        return "it puts exactly one special token before a text, and one after it"
    for token in description["added_tokens"]:
        is_matched_as_it_is = kind == "BPE" and not any(token[flag] for flag in ("lstrip", "rstrip", "single_word"))
        if not (token["special"] or is_matched_as_it_is):
            return f"it would match the added token '{token['content']}' in another way"
    return _KINDS[kind][0](description)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    description, pretrained = _description(tokenizer.pretrained.backend_tokenizer), tokenizer.pretrained
    _KINDS[description["model"]["type"]][1](writer, tokenizer, description)
    types = [gguf.TokenType.NORMAL] * tokenizer.size
    for token in description["added_tokens"]:
        types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_types(types)
    writer.add_bos_token_id(tokenizer.prefix[0])
    writer.add_eos_token_id(tokenizer.suffix[0])
    writer.add_sep_token_id(tokenizer.suffix[0])
    writer.add_pad_token_id(tokenizer.pad_id)
    writer.add_mask_token_id(tokenizer.mask_id)
    if pretrained.unk_token_id is not None:
        writer.add_unk_token_id(pretrained.unk_token_id)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
