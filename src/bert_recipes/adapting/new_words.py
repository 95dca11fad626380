"""Adds to a tokenizer the words of a text that save the most tokens. Every old token keeps its id.

The words go into the vocabulary itself. `add_tokens` of transformers would also cut them out of longer words, and
would lose the space before them.
"""

import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer as Backend

from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_FEWEST_USES = 2
_LONGEST_WORD = 40  # In characters. A longer run of letters is a phrase in a script without spaces.
_WORDS_SHOWN = 8


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def _word_counts(backend: Backend, spelling: Spelling, texts: Sequence[str]) -> Counter[str]:
    """Counts the words, each spelt as the vocabulary would have it."""
    chunks: Counter[str] = Counter()
    for text in texts:
        normalized = backend.normalizer.normalize_str(text) if backend.normalizer else text
        chunks.update(chunk for chunk, _ in backend.pre_tokenizer.pre_tokenize_str(normalized))
    words: Counter[str] = Counter()
    for chunk, count in chunks.items():
        # SentencePiece leaves the punctuation after a word in the same chunk.
        word = "▁" + "".join(itertools.takewhile(_is_letter, chunk[1:])) if chunk.startswith("▁") else chunk
        text = spelling.piece(word).text.decode(errors="replace")
        if 0 < len(text) <= _LONGEST_WORD and all(map(_is_letter, text)):
            words[word] += count
    return words


def _most_useful(tokenizer: Tokenizer, texts: Sequence[str], count: int) -> dict[str, list[int]]:
    """Returns the words with their old tokens. An unknown word counts as if it took a token for each letter."""
    backend, spelling = tokenizer.pretrained.backend_tokenizer, Spelling(tokenizer)
    if backend.pre_tokenizer is None:
        raise UserError(f"The tokenizer {tokenizer.name} does not split text into words. Use --tokenizer instead.")
    pieces, saved = {}, Counter[str]()
    for word, uses in sorted(_word_counts(backend, spelling, texts).items()):
        if uses >= _FEWEST_USES and word not in spelling.vocabulary:
            pieces[word] = [token.id for token in backend.model.tokenize(word)]
            saved[word] = uses * (len(word) if tokenizer.unknown_id in pieces[word] else len(pieces[word]) - 1)
    return {word: pieces[word] for word, _ in saved.most_common(count)}


def _append(stored: dict[str, Any], size: int, words: dict[str, list[int]]) -> None:
    """Changes the content of a tokenizer.json, whose ids end before `size`."""
    model = stored["model"]
    # An added token that the model's own vocabulary lacks would be numbered anew, after the new words.
    added = sorted((token["id"], token["content"]) for token in stored["added_tokens"])
    if model["type"] == "Unigram":
        entries = model["vocab"]
        lowest = min(score for _, score in entries)
        entries += [[token, lowest] for number, token in added if number >= len(entries)]
        # A word must be likelier than its pieces in a row, and is no likelier than the rarest of them.
        entries += [[word, min(entries[number][1] for number in ids)] for word, ids in words.items()]
        return
    model["vocab"] |= {token: number for number, token in added}
    model["vocab"] |= {word: number for number, word in enumerate(words, size)}
    if model["type"] == "BPE":
        model["ignore_merges"] = True  # A whole word is then looked up before any merge is tried.


def with_new_words(tokenizer: Tokenizer, texts: Sequence[str], count: int) -> Tokenizer:
    words = _most_useful(tokenizer, texts, count)
    if not words:
        raise UserError(f"The text has no repeated word that {tokenizer.name} lacks. Give more, or other, text.")
    if len(words) < count:
        notice(f"The text has only {len(words):,} repeated words that the vocabulary lacks, not {count:,}.")
    files = tokenizer.to_files()
    stored = json.loads(files["tokenizer.json"])
    _append(stored, tokenizer.size, words)
    # A model's own tokenizer class may build its parts anew from the vocabulary, and the generic one does not.
    settings = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    files |= {"tokenizer.json": json.dumps(stored), "tokenizer_config.json": json.dumps(settings)}
    extended = Tokenizer.from_files(f"{tokenizer.name} with {len(words):,} more words", files)
    if not tokenizer.pretrained.get_vocab().items() <= extended.pretrained.get_vocab().items():
        raise UserError(f"New words would change the ids of {tokenizer.name}. Train a new one, and use --tokenizer.")
    first_ids = range(tokenizer.size, extended.size)[:_WORDS_SHOWN]
    shown = ", ".join(extended.pretrained.decode([number]).strip() for number in first_ids)
    say(f"new words: {len(words):,}, beginning with {shown}")
    return extended
