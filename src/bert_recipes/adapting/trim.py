"""Trims a vocabulary to the tokens that a text needs, and to those that spell any other word in its scripts.

A tokenizer chooses among its tokens, so removing those that it did not choose changes nothing on that text. The kept
tokens stay in their order.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fontTools.unicodedata import script, script_name

from bert_recipes.adapting.resizing import with_vocabulary
from bert_recipes.adapting.vocabulary import Matches, edited
from bert_recipes.console import say
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 256
_CHECKED_CHARACTERS = 500_000
_LEAST_SHARE_OF_A_SCRIPT = 0.002  # Of the letters. A quoted name does not bring its whole script along.
_SHARED_SCRIPTS = {"Zyyy", "Zinh"}  # Digits, punctuation and symbols; and accents.
_JAPANESE = {"Hira", "Kana", "Hani"}
_LONGEST_WORD = 100  # WordPiece does not try a longer one.


@dataclass
class _Usage:
    """What a tokenizer has made of a text."""

    counts: np.ndarray  # For each id.
    unknown_words: set[str] = field(default_factory=set)
    first_texts: list[str] = field(default_factory=list)


def _usage(tokenizer: Tokenizer, texts: Iterator[str], keeps_unknown_words: bool) -> _Usage:
    usage, characters = _Usage(np.zeros(tokenizer.size, np.int64)), 0
    while chunk := [*itertools.islice(texts, _TEXTS_AT_ONCE)]:
        # Byte-level BPE spells a first word in another way after a space, as in a sentence to tag or after a prompt.
        first_words = [f" {word[:_LONGEST_WORD]}" for text in chunk for word in text.split(maxsplit=1)[:1]]
        encoded = tokenizer.encode([*chunk, *first_words])
        usage.counts += np.bincount(np.concatenate(encoded), minlength=tokenizer.size)
        for text, ids in zip(chunk, encoded, strict=False):
            if keeps_unknown_words and tokenizer.unknown_id in ids:
                tokens = zip(*tokenizer.encode_with_offsets(text), strict=True)
                usage.unknown_words |= {text[slice(*span)] for number, span in tokens if number == tokenizer.unknown_id}
            if characters < _CHECKED_CHARACTERS:
                usage.first_texts.append(text[:_CHECKED_CHARACTERS])
                characters += len(text)
    return usage


def _scripts(counts: np.ndarray, texts: dict[int, str]) -> set[str]:
    """Returns the scripts that the text is written in. Latin is always one, for names and addresses."""
    letters = Counter[str]()
    for number in np.flatnonzero(counts).tolist():
        for character in texts.get(number, ""):
            letters[script(character)] += counts[number]
    own = {name: count for name, count in letters.items() if name not in _SHARED_SCRIPTS}
    scripts = {name for name, count in own.items() if count >= _LEAST_SHARE_OF_A_SCRIPT * sum(own.values())}
    return {"Latn", *scripts, *(_JAPANESE if scripts & {"Hira", "Kana"} else ())}


def _alphabet(spelling: Spelling, texts: dict[int, str], scripts: Collection[str]) -> set[int]:
    """Returns the tokens of one byte, those of one character of the scripts, and any that these cannot spell."""
    vocabulary, prefix = spelling.vocabulary, spelling.prefix
    allowed = {*scripts, *_SHARED_SCRIPTS}
    kept = set()
    for token, number in vocabulary.items():
        text = texts[number]
        if len(spelling.piece(token).text) <= 1:
            kept.add(number)
        elif text and all(script(character) in allowed for character in text):
            is_inner = bool(prefix) and token.startswith(prefix)
            letters = (prefix * (is_inner or place > 0) + letter for place, letter in enumerate(text))
            if len(text) == 1 or not (spelling.is_byte_level or all(letter in vocabulary for letter in letters)):
                kept.add(number)
    return kept


def _merged(model: dict[str, Any], pair: list[str]) -> str:
    return pair[0] + pair[1].removeprefix(model.get("continuing_subword_prefix") or "")


def _with_parts(model: dict[str, Any], kept: set[int]) -> set[int]:
    """Adds every token that BPE may merge on its way to a kept one."""
    parts = defaultdict[int, list[int]](list)
    for pair in model["merges"]:
        parts[model["vocab"][_merged(model, pair)]] += [model["vocab"][part] for part in pair]
    new = kept
    while new := {part for number in new for part in parts[number]} - kept:
        kept = kept | new
    return kept


def _tried_in_vain(tokenizer: Tokenizer, spelling: Spelling, words: Iterable[str]) -> set[int]:
    """Returns the tokens that WordPiece may have taken before it gave a word up. Without them, it might succeed."""
    backend = tokenizer.pretrained.backend_tokenizer
    normalized = (backend.normalizer.normalize_str(word).strip() if backend.normalizer else word for word in words)
    pieces = (
        spelling.prefix * (start > 0) + word[start:stop]
        for word in normalized
        if len(word) <= _LONGEST_WORD
        for start, stop in itertools.combinations(range(len(word) + 1), 2)
    )
    return {spelling.vocabulary[piece] for piece in pieces if piece in spelling.vocabulary}


def _renumber_processor(processor: dict[str, Any], new_ids: dict[int, int]) -> None:
    for inner in processor.get("processors", ()):
        _renumber_processor(inner, new_ids)
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = [new_ids[number] for number in token["ids"]]
    for role in processor.keys() & {"cls", "sep"}:
        processor[role][1] = new_ids[processor[role][1]]


def _renumber(stored: dict[str, Any], new_ids: dict[int, int]) -> None:
    """Changes the content of a tokenizer.json to have only the tokens of `new_ids`."""
    model = stored["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for number, entry in enumerate(model["vocab"]) if number in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = {token: new_ids[number] for token, number in model["vocab"].items() if number in new_ids}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if {*pair, _merged(model, pair)} <= model["vocab"].keys()]
    for token in stored["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    _renumber_processor(stored["post_processor"] or {}, new_ids)
    stored["padding"] = None


def trimmed_tokenizer(tokenizer: Tokenizer, texts: Iterable[str]) -> tuple[Tokenizer, list[int]]:
    """Returns the smaller tokenizer, and the old id of each of its tokens."""
    stored, spelling = json.loads(tokenizer.pretrained.backend_tokenizer.to_str()), Spelling(tokenizer)
    model = stored["model"]
    usage = _usage(tokenizer, iter(texts), keeps_unknown_words=model["type"] == "WordPiece")
    special, suffix = {*tokenizer.special_ids}, model.get("end_of_word_suffix") or ""
    spelt = {
        number: "" if number in special else spelling.piece(token.removesuffix(suffix)).text.decode(errors="ignore")
        for token, number in spelling.vocabulary.items()
    }
    scripts = _scripts(usage.counts, spelt)
    used = np.flatnonzero(usage.counts).tolist()
    kept = {*used, *special, *(token["id"] for token in stored["added_tokens"]), *_alphabet(spelling, spelt, scripts)}
    kept |= _tried_in_vain(tokenizer, spelling, usage.unknown_words)
    if model["type"] == "BPE":
        kept = _with_parts(model, kept)
    elif model["type"] == "Unigram":  # The lowest score sets that of an unknown character.
        kept.add(int(np.argmin([score for _, score in model["vocab"]])))
    old_ids = sorted(kept)
    _renumber(stored, {old: new for new, old in enumerate(old_ids)})
    trimmed = edited(tokenizer, f"{tokenizer.name}, trimmed", stored)
    before, after = (np.concatenate([[], *each.encode(usage.first_texts)]) for each in (tokenizer, trimmed))
    if not np.array_equal(np.array(old_ids)[after.astype(int)], before):
        raise UserError(f"Trimmed, {tokenizer.name} would split the text in another way. Use --tokenizer instead.")
    names = ", ".join(sorted(map(script_name, scripts)))
    say(
        f"vocabulary: from {tokenizer.size:,} to {trimmed.size:,} tokens; the text has {len(used):,}, "
        f"and the others spell any word in {names}"
    )
    return trimmed, old_ids


def trim(trained: Trained, texts: Iterable[str]) -> Trained:
    old = trained.tokenizer
    assert old
    if trained.source.is_encoder_decoder:
        raise UserError(f"{trained.source.path} may write any of its tokens, so it cannot be trimmed. Use an encoder.")
    head = sentence_head_of(trained.source) or SentenceHead()
    prompts = head.settings.prompts.get("prompts", {}).values()
    new, old_ids = trimmed_tokenizer(old, map(head.prepared, itertools.chain(prompts, texts)))
    trimmed = with_vocabulary(trained, old, new, Matches([[number] for number in old_ids], [True] * new.size))
    before, after = (each.model.num_parameters() for each in (trained, trimmed))
    say(f"parameters: from {before:,} to {after:,}, which is {1 - after / before:.0%} fewer")
    return trimmed
