"""Held-out text as the scorers take it: streams of passages, which become sequences for one tokenizer."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.segmenting import Segmenter, Word
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

FEWEST_DOCUMENTS = 20  # Fewer say too little of how documents vary, so then the passages are resampled.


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

    def needs_decoding(self, tokenizer: Tokenizer) -> bool:
        return self.tokenizer is not None and self.tokenizer.fingerprint != tokenizer.fingerprint


@dataclass(frozen=True)
class Window:
    """A passage, or a part of one that fits the model."""

    ids: Ids  # With the special tokens around them.
    words: list[Word]
    stream: str
    passage: int  # The passage's number in its stream, which is the same for every tokenizer.
    unit: int  # Windows with the same number are resampled together.


def _own_tokens(passage: str | Ids, stream: Stream, tokenizer: Tokenizer) -> Ids:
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


def windows_of(streams: Sequence[Stream], tokenizer: Tokenizer, max_seq_len: int, limit: int | None) -> list[Window]:
    """Returns all the text of an even sample of at most `limit` passages from each stream."""
    room = tokenizer.room(max_seq_len)
    segmenter = Segmenter(tokenizer)
    new_units = itertools.count()
    windows = []
    for stream in streams:
        numbers = spread_numbers(len(stream.passages), limit)
        documents = numbers if stream.documents is None else [stream.documents[number] for number in numbers]
        if len({*documents}) < FEWEST_DOCUMENTS:
            documents = numbers
        units = {document: next(new_units) for document in dict.fromkeys(documents)}
        for number, document in zip(numbers, documents, strict=True):
            for part in _fitting(_own_tokens(stream.passages[number], stream, tokenizer), room, segmenter):
                ids = tokenizer.frame(part)
                windows.append(Window(ids, segmenter.words(ids), stream.name, number, units[document]))
    return windows
