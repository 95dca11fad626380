"""Makes the new vocabulary: adds words to a tokenizer, and finds the old tokens that each new embedding starts from.

Added words go into the vocabulary itself, and every old token keeps its id. `add_tokens` of transformers would also cut
them out of longer words, and would lose the space before them.
"""

import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer as Backend

from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Piece, Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_OPENING = ("Ps", "Pi", "Sc")  # Brackets, quotes and currency signs, which usually have a space before them.
_FEWEST_USES = 2
_LONGEST_WORD = 40  # In characters. A longer run of letters is a phrase in a script without spaces.
_WORDS_SHOWN = 8


@dataclass(frozen=True)
class Matches:
    """Each list has an entry for every new id."""

    sources: list[list[int]]  # The old ids. There are none if the old tokenizer knows no part of the token.
    is_shared: list[bool]  # Whether the old vocabulary has the token itself.

    @property
    def new_ids(self) -> list[int]:
        return [number for number, is_shared in enumerate(self.is_shared) if not is_shared]


def _spelling(tokenizer: Tokenizer) -> Spelling:
    spelling = Spelling(tokenizer)
    if spelling.marks_word_ends:
        raise UserError(
            f"The tokenizer {tokenizer.name} marks where words end, and tokens are matched by where they begin. "
            "Use a WordPiece, byte-level BPE or Unigram tokenizer."
        )
    return spelling


def _is_usually_spaced(piece: Piece) -> bool:
    if piece.is_spaced is not None:
        return piece.is_spaced
    return unicodedata.category(piece.text.decode()) in _OPENING


class _OldVocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.spelling = _spelling(tokenizer)
        self._special = {*tokenizer.special_ids}
        entries = sorted(self.spelling.vocabulary.items(), key=lambda entry: -entry[1])  # The lowest id wins a tie.
        self._ids = {
            self.spelling.piece(token): number
            for token, number in entries
            if number not in self._special and not self.spelling.is_hardly_used(token)
        }
        self._bare_space = self._ids.get(Piece(b"", True))

    def id_of(self, piece: Piece) -> int | None:
        """Returns the token with the same text, at the same place in a word."""
        usual = _is_usually_spaced(piece)
        places = (None, usual, not usual) if piece.is_spaced is None else (usual, None)
        return next((self._ids[key] for place in places if (key := Piece(piece.text, place)) in self._ids), None)

    def _longest_first(self, text: bytes, is_spaced: bool) -> list[int]:
        """Splits bytes into the longest tokens from the left, and passes over what no token has."""
        ids = []
        start = 0
        while start < len(text):
            for stop in range(len(text), start, -1):
                if (found := self.id_of(Piece(text[start:stop], is_spaced and start == 0))) is not None:
                    ids.append(found)
                    break
            start = stop
        return ids

    def pieces_of(self, piece: Piece) -> list[int]:
        """Returns the tokens that the old tokenizer would have made of this text."""
        try:
            text = piece.text.decode()
        except UnicodeDecodeError:
            return self._longest_first(piece.text, bool(piece.is_spaced))
        is_spaced = _is_usually_spaced(piece)
        # With no space before it, `The` opens a text or a quotation. WordPiece spells that as any word's beginning.
        if is_spaced or (len(text) > 1 and text.istitle() and not self.spelling.marks_spaces):
            ids = self._tokenizer.encode([" " * is_spaced + text])[0].tolist()
            return [number for number in ids if number not in self._special and number != self._bare_space]
        normalized = self._tokenizer.normalized(text).strip().lstrip("▁")
        return self._longest_first(normalized.encode(), False)


def _special_tokens(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """Returns the old id for each new special token that has the same role, such as `<s>` for `[CLS]`."""
    pairs = [
        (getattr(new.pretrained, f"{role}_token_id"), getattr(old.pretrained, f"{role}_token_id"))
        for role in ("bos", "eos", "cls", "sep", "unk", "pad", "mask")
    ]
    pairs += [*zip(new.prefix, old.prefix, strict=False), *zip(new.suffix, old.suffix, strict=False)]
    return {new_id: old_id for new_id, old_id in pairs if new_id is not None and old_id is not None}


def match_tokens(old: Tokenizer, new: Tokenizer) -> Matches:
    known, spelling = _OldVocabulary(old), _spelling(new)
    by_role = _special_tokens(old, new)
    matches = Matches([[] for _ in range(new.size)], [False] * new.size)
    for token, number in spelling.vocabulary.items():
        piece = spelling.piece(token)
        is_unchanged = token in known.spelling.vocabulary and known.spelling.piece(token) == piece
        shared = by_role.get(number, known.spelling.vocabulary[token] if is_unchanged else known.id_of(piece))
        matches.is_shared[number] = shared is not None
        matches.sources[number] = known.pieces_of(piece) if shared is None else [shared]
    return matches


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


def edited(tokenizer: Tokenizer, name: str, stored: dict[str, Any]) -> Tokenizer:
    """Returns the tokenizer with `stored` as the content of its tokenizer.json."""
    files = tokenizer.to_files()
    # A model's own tokenizer class may build its parts anew from the vocabulary, and the generic one does not.
    settings = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings.pop("added_tokens_decoder", None)  # It has ids, and tokenizer.json says the same.
    files.pop("added_tokens.json", None)
    files |= {"tokenizer.json": json.dumps(stored), "tokenizer_config.json": json.dumps(settings)}
    return Tokenizer.from_files(name, files)


def with_new_words(tokenizer: Tokenizer, texts: Sequence[str], count: int) -> Tokenizer:
    words = _most_useful(tokenizer, texts, count)
    if not words:
        raise UserError(f"The text has no repeated word that {tokenizer.name} lacks. Give more, or other, text.")
    if len(words) < count:
        notice(f"The text has only {len(words):,} repeated words that the vocabulary lacks, not {count:,}.")
    stored = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
    _append(stored, tokenizer.size, words)
    extended = edited(tokenizer, f"{tokenizer.name} with {len(words):,} more words", stored)
    if not tokenizer.pretrained.get_vocab().items() <= extended.pretrained.get_vocab().items():
        raise UserError(f"New words would change the ids of {tokenizer.name}. Train a new one, and use --tokenizer.")
    first_ids = range(tokenizer.size, extended.size)[:_WORDS_SHOWN]
    shown = ", ".join(extended.pretrained.decode([number]).strip() for number in first_ids)
    say(f"new words: {len(words):,}, beginning with {shown}")
    return extended
