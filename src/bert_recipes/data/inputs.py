"""Encodes texts, pairs and words as model inputs. Fine-tuning and prediction share this code, so that they agree."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bert_recipes.readers.plain import cut_point
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.word_breaks import UNSPACED

Role = Literal["query", "document"]

MARGINS_A_WINDOW = 8
SPACE_TOKENS = ("▁", "Ġ")  # Those of SentencePiece and of byte-level BPE.
_ROWS_AT_ONCE = 128
_CHARACTERS_READ_FIRST = 20_000  # Encoding takes over 100 bytes a character.


@dataclass(slots=True)
class Encoded:
    """One input sequence, with its special tokens."""

    ids: NDArray[np.integer]
    second_from: int  # The position where segment 1 begins, or the length if there is only one segment.
    places: Sequence[int] = (0,)  # The positions to predict at.
    is_cut: bool = False
    text_end: int = 0  # For words only: the position after the last token of the last word that is predicted.

    @property
    def segments(self) -> NDArray[np.int64]:
        return (np.arange(len(self.ids)) >= self.second_from).astype(np.int64)


@dataclass(frozen=True)
class Prompting:
    """What an embedder does to a text before it is tokenized."""

    prompt: str = ""  # For a text that has no role.
    lowercase: bool = False
    query: str = ""
    document: str = ""
    pools_prompt: bool = True

    def _prompt_for(self, role: Role | None) -> str:
        return self.query if role == "query" else self.document if role else self.prompt

    def __call__(self, text: str, role: Role | None = None) -> str:
        whole = self._prompt_for(role) + text
        return whole.lower() if self.lowercase else whole

    def _first_pooled(self, tokenizer: Tokenizer, role: Role | None, longest: int) -> int:
        if self.pools_prompt or not self._prompt_for(role):
            return 0
        return len(next(encode_texts(tokenizer, [[self("", role)]], longest)).ids) - bool(tokenizer.suffix)

    def encode(self, tokenizer: Tokenizer, texts: Sequence[tuple[str, Role | None]], longest: int) -> list[Encoded]:
        """Returns sequences whose one place is the first token that is pooled."""
        sequences = encode_texts(tokenizer, [[self(text, role)] for text, role in texts], longest)
        firsts = {role: self._first_pooled(tokenizer, role, longest) for role in {role for _, role in texts}}
        return [
            replace(sequence, places=(min(firsts[role], len(sequence.ids) - 1),)) if firsts[role] else sequence
            for sequence, (_, role) in zip(sequences, texts, strict=True)
        ]


def _token_ids(tokenizer: Tokenizer, texts: Sequence[str], longest: int) -> list[list[int]]:
    """Returns each text's tokens. Of a long text, only a start that has more than `longest` is encoded."""

    def encode(texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.stock_encodings(texts)]

    most = max(_CHARACTERS_READ_FIRST, 32 * longest)
    keeps_start = tokenizer.keeps_start
    starts = [text[: cut_point(text, 0, most)] if keeps_start else text for text in texts]
    return [
        ids if len(ids) > longest or len(start) == len(text) else encode([text])[0]
        for text, start, ids in zip(texts, starts, encode(starts), strict=True)
    ]


def _truncated(tokenizer: Tokenizer, texts: Sequence[list[int] | NDArray[np.int32]], longest: int) -> Encoded:
    """Cuts as the tokenizer's `longest_first` does. That also builds every pair of the parts that it cuts off."""
    if len(texts) == 1:
        sizes = [tokenizer.room(longest)]
    else:
        room = max(longest - len(tokenizer.frame_pair(np.zeros(0), np.zeros(0))[0]), 0)
        shorter = min(*map(len, texts), room // 2)
        sizes = [shorter, room - shorter] if len(texts[0]) <= len(texts[1]) else [room - shorter, shorter]
    keeps_start = tokenizer.keeps_start
    kept = [
        np.array(ids[:size] if keeps_start else ids[max(len(ids) - size, 0) :], np.int32)
        for ids, size in zip(texts, sizes, strict=True)
    ]
    if len(kept) == 1:
        framed = tokenizer.frame(kept[0])
        second_from = len(framed)
    else:
        framed, second_from = tokenizer.frame_pair(*kept)
    return Encoded(framed.astype(np.int32), second_from, is_cut=sum(map(len, kept)) < sum(map(len, texts)))


def encode_texts(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], longest: int) -> Iterator[Encoded]:
    """Encodes rows of one or two texts. Overlong rows are truncated, starting with the longer text of a pair."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        chunk = rows[start : start + _ROWS_AT_ONCE]
        ids = iter(_token_ids(tokenizer, [text for row in chunk for text in row], longest))
        yield from (_truncated(tokenizer, [next(ids) for _ in row], longest) for row in chunk)


def encode_pairs(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], longest: int) -> list[Encoded]:
    """Does what `encode_texts` does, and tokenizes a text that is in many pairs once."""
    texts = [*dict.fromkeys(text for pair in pairs for text in pair)]
    chunks = (texts[start : start + _ROWS_AT_ONCE] for start in range(0, len(texts), _ROWS_AT_ONCE))
    encoded = (np.array(ids, np.int32) for chunk in chunks for ids in _token_ids(tokenizer, chunk, longest))
    ids_of = dict(zip(texts, encoded, strict=True))
    return [_truncated(tokenizer, [ids_of[first], ids_of[second]], longest) for first, second in pairs]


def _without_bare_spaces(tokenizer: Tokenizer, word: str, ids: NDArray[np.integer]) -> NDArray[np.integer]:
    """In a script without spaces, a word's first token would often be only the space that was put before it."""
    if not UNSPACED.search(word):
        return ids
    return ids[np.array([tokenizer.token(number) not in SPACE_TOKENS for number in ids.tolist()], bool)]


def encode_words(
    tokenizer: Tokenizer, words: Sequence[str], longest: int, is_unspaced: bool = False, overlaps: bool = True
) -> list[Encoded]:
    """Encodes a sentence for tagging, with a space between any two words. A long one becomes several sequences."""
    pieces = tokenizer.encode([f" {word}" if number else word for number, word in enumerate(words)])
    if is_unspaced:
        pieces = [_without_bare_spaces(tokenizer, word, ids) for word, ids in zip(words, pieces, strict=True)]
    # A word that the normalizer removes completely still needs a token to predict at.
    placeholder = np.array([tokenizer.mask_id if tokenizer.unknown_id < 0 else tokenizer.unknown_id])
    margin = tokenizer.room(longest) // MARGINS_A_WINDOW if overlaps else 0
    return [*_in_windows(tokenizer, [piece if len(piece) else placeholder for piece in pieces], longest, margin)]


def _in_windows(
    tokenizer: Tokenizer, words: Sequence[NDArray[np.integer]], longest: int, margin: int
) -> Iterator[Encoded]:
    """Each word is predicted once, at its first token. A window also has `margin` tokens of each neighbour's words."""
    room = tokenizer.room(longest)
    words = [word[: room - margin] for word in words]
    starts = [*itertools.accumulate(map(len, words), initial=0)]
    begin = 0
    while begin < len(words):
        first = bisect.bisect_left(starts, starts[begin] - margin)
        last = bisect.bisect_right(starts, starts[first] + room) - 1
        stop = last if last == len(words) else max(bisect.bisect_left(starts, starts[last] - margin), begin + 1)
        ids = tokenizer.frame(np.concatenate(words[first:last])).astype(np.int32)
        *places, end = (start - starts[first] + len(tokenizer.prefix) for start in starts[begin : stop + 1])
        yield Encoded(ids, len(ids), places, text_end=end)
        begin = stop
