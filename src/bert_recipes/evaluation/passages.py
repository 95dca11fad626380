"""Held-out text as the scorers take it: streams of passages, cut into chunks that fit a model, and into words.

Where a script has no spaces, no word can be found without a dictionary. Each token then stands for a word.
"""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bert_recipes.data.masking import Words
from bert_recipes.errors import UserError
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import unknown_tokens_doubt
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

# Thai, Lao, Tibetan, Myanmar, Khmer, the kana, Han and Yi.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\ua000-\ua48f\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_INCOMPLETE = "\ufffd"  # Decoding gives this for a part of a UTF-8 character.
_MOST_BYTES_A_CHARACTER = 4
FEWEST_DOCUMENTS = 20  # Fewer say too little of how documents vary, so then the passages are resampled.


class Word(NamedTuple):
    start: int
    stop: int
    text: str  # It has no white space and no marks of the tokenizer. It is empty for a special or unknown token.
    folded: str  # The text without case and accents, on which different tokenizers agree.
    form: tuple[bool, bool]  # Whether its first token has a space before it, and whether it has WordPiece's ##.


class Segmenter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.pretrained.backend_tokenizer
        self._prefix: str = getattr(self._backend.model, "continuing_subword_prefix", None) or ""
        self._special = {*tokenizer.special_ids}
        self._text = functools.lru_cache(1 << 16)(self._decode)
        try:
            self._words: Words | None = Words(tokenizer)
        except UserError:  # A vocabulary of whole words or of characters marks no beginnings, so each token is a word.
            self._words = None

    def _decode(self, ids: tuple[int, ...]) -> tuple[str, str]:
        """Returns the tokens' text, and its folded form."""
        if self._special.intersection(ids):
            return "", ""
        if self._prefix:
            text = "".join(self._backend.id_to_token(token).removeprefix(self._prefix) for token in ids)
        else:
            text = self._backend.decode([*ids]).replace("▁", "")
        text = unicodedata.normalize("NFC", "".join(text.split()))
        letters = unicodedata.normalize("NFKD", text.casefold())
        return text, "".join(letter for letter in letters if not unicodedata.combining(letter))

    def _begins_unspaced(self, ids: list[int], place: int) -> bool:
        """Returns whether the token begins with a letter of a script that has no spaces. Its bytes may go on."""
        for size in range(1, _MOST_BYTES_A_CHARACTER + 1):
            text, _ = self._text(tuple(ids[place : place + size]))
            if not text.startswith(_INCOMPLETE):
                return bool(UNSPACED.match(text)) and unicodedata.category(text[0])[0] != "M"
        return False

    def _form(self, token: int) -> tuple[bool, bool]:
        name = self._backend.id_to_token(token) or ""
        return name.startswith(("▁", "Ġ")), bool(self._prefix) and name.startswith(self._prefix)

    def words(self, tokens: Ids) -> list[Word]:
        """Returns the words, which cover all the tokens. A punctuation mark is one too."""
        ids = tokens.tolist()
        places = np.arange(len(ids))
        begins = (self._words.starts(tokens.astype(np.int64), places) if self._words else places) == places
        starts = [place for place, is_start in enumerate(begins) if is_start or self._begins_unspaced(ids, place)]
        return [
            Word(start, stop, *self._text(tuple(ids[start:stop])), self._form(ids[start]))
            for start, stop in itertools.pairwise([*starts, len(ids)])
        ]


@dataclass(frozen=True)
class Stream:
    """The text of one file or corpus.

    Args:
        passages: Texts, or token ids with or without the special tokens around them.
        documents: A number for each passage, which those of one document share. Without it, each is a document.
        tokenizer: The one that made the ids, if that may be another than the scorer's.
    """

    name: str
    passages: Sequence[str] | Sequence[Ids]
    documents: Sequence[int] | None = None
    tokenizer: Tokenizer | None = None
    is_training_split: bool = False

    def needs_decoding(self, tokenizer: Tokenizer) -> bool:
        return self.tokenizer is not None and self.tokenizer.fingerprint != tokenizer.fingerprint


@dataclass(frozen=True)
class Chunk:
    """A passage, or a part of one that fits the model."""

    ids: Ids  # With the special tokens around them.
    words: list[Word]
    stream: str
    passage: int  # The passage's number in its stream, which is the same for every tokenizer.
    unit: int  # Chunks with the same number are resampled together.


def _passage_ids(passage: str | Ids, stream: Stream, tokenizer: Tokenizer) -> Ids:
    """Returns a passage in the ids of `tokenizer`, without special tokens or padding around it."""
    if isinstance(passage, str):
        return tokenizer.encode([passage])[0]
    maker = stream.tokenizer or tokenizer
    ids = np.asarray(passage)
    inside = np.flatnonzero(~np.isin(ids, [*maker.prefix, *maker.suffix, maker.pad_id]))
    ids = ids[inside[0] : inside[-1] + 1] if len(inside) else ids[:0]
    if not stream.needs_decoding(tokenizer):
        return ids
    text = maker.pretrained.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=True)
    return tokenizer.encode([text.removeprefix("##")])[0]


def _fitting(ids: Ids, room: int, segmenter: Segmenter) -> Iterator[Ids]:
    """Yields parts of at most `room` tokens, which end between words where they can."""
    starts = [word.start for word in segmenter.words(ids)] if len(ids) > room else []
    start = 0
    while len(ids) - start > room:
        stop = starts[bisect.bisect_right(starts, start + room) - 1]
        stop = stop if stop > start else start + room
        yield ids[start:stop]
        start = stop
    if len(ids):
        yield ids[start:]


def doubt_of(chunks: Sequence[Chunk], tokenizer: Tokenizer) -> str | None:
    """Returns a scorer's `doubt` if any stream has many unknown tokens."""
    streams = itertools.groupby(chunks, key=lambda chunk: chunk.stream)
    doubts = [unknown_tokens_doubt((chunk.ids for chunk in own), tokenizer) for _, own in streams]
    doubt = next(filter(None, doubts), None)
    return doubt and (doubt if len(doubts) == 1 else f"in one of the texts, {doubt}")


def chunks_of(streams: Sequence[Stream], tokenizer: Tokenizer, max_seq_len: int, limit: int | None) -> list[Chunk]:
    """Returns all the text of an even sample of at most `limit` passages from each stream."""
    room = tokenizer.room(max_seq_len)
    segmenter = Segmenter(tokenizer)
    new_units = itertools.count()
    chunks = []
    for stream in streams:
        numbers = spread_numbers(len(stream.passages), limit)
        documents = numbers if stream.documents is None else [stream.documents[number] for number in numbers]
        if len({*documents}) < FEWEST_DOCUMENTS:
            documents = numbers
        units = {document: next(new_units) for document in dict.fromkeys(documents)}
        for number, document in zip(numbers, documents, strict=True):
            for part in _fitting(_passage_ids(stream.passages[number], stream, tokenizer), room, segmenter):
                ids = tokenizer.frame(part)
                chunks.append(Chunk(ids, segmenter.words(ids), stream.name, number, units[document]))
    return chunks
