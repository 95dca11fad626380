"""Turns stored samples, in any shard format, into sequences that fit the model, or into pairs of sentences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_recipes.data.batch import NO_SENTENCE_LABEL
from bert_recipes.data.order import scramble
from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Spelling
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_SENTENCE_ENDS = tuple(mark.encode() for mark in ".!?。！？।؟۔።։")
_SENTENCE_KEY = 0x50B  # It keeps these draws apart from those of the masks.


def _stored_ids(sample: dict[str, Any], tokenizer: Tokenizer) -> Ids:
    """Returns a sample's token ids without padding. It raises if they are outside the tokenizer's vocabulary."""
    value = sample["input_ids"] if "input_ids" in sample else sample["tokens"]
    if isinstance(value, bytes) and len(value) % 8:
        raise UserError("A sample's token bytes are not 64-bit integers. Convert the text again.")
    ids = np.frombuffer(value, np.int64) if isinstance(value, bytes) else np.asarray(value).reshape(-1)
    if len(ids) and (ids.min() < 0 or ids.max() >= tokenizer.size):
        raise UserError(
            f"The shards hold token ids from {ids.min()} to {ids.max()}, which do not match the {tokenizer.size:,} of "
            f"the tokenizer {tokenizer.name}. Set tokenizer_name to the one that made the shards."
        )
    if len(ids) and tokenizer.pad_id in (ids[0], ids[-1]) and tokenizer.pad_id not in tokenizer.suffix:
        ids = ids[ids != tokenizer.pad_id]
    return ids


def _unframed(ids: Ids, tokenizer: Tokenizer) -> Ids:
    """Returns `ids` without the special tokens before and after them."""
    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    if ids[: len(prefix)].tolist() == prefix:
        ids = ids[len(prefix) :]
    return ids[: len(ids) - len(suffix)] if ids[len(ids) - len(suffix) :].tolist() == suffix else ids


def _window(ids: Ids, room: int, sample_id: int, epoch: int) -> Ids:
    """Returns at most `room` consecutive ids. Each epoch takes the next window, so in time all ids are seen."""
    if len(ids) <= room:
        return ids
    turn = (int(scramble(sample_id)[0]) + epoch) % -(-len(ids) // room)
    start = min(turn * room, len(ids) - room)
    return ids[start : start + room]


class Row(NamedTuple):
    """One sequence of a batch, before masking."""

    ids: Ids
    key: int  # It seeds the mask. The low 44 bits are the sample's id, and the rest is the index in a packed sample.
    segments: Ids | None = None
    sentence_label: int = NO_SENTENCE_LABEL

    @property
    def sample(self) -> int:
        return self.key % (1 << 44)


def _stored_rows(sample: dict[str, Any], sample_id: int, tokenizer: Tokenizer) -> list[Row]:
    """Returns the sequences of a tokenized sample, of which a packed one has several."""
    ids = _stored_ids(sample, tokenizer)
    if "lengths" in sample and np.sum(sample["lengths"]) == len(ids):
        pieces = np.split(ids, np.cumsum(sample["lengths"], dtype=np.int64)[:-1])
        return [Row(piece, sample_id + (place << 44)) for place, piece in enumerate(pieces)]
    segments = sample.get("token_type_ids")
    segments = segments[: len(ids)] if isinstance(segments, np.ndarray) else None
    return [Row(ids, sample_id, segments, int(sample.get("next_sentence_label", NO_SENTENCE_LABEL)))]


def _fitted(row: Row, epoch: int, tokenizer: Tokenizer, max_seq_len: int) -> Row:
    """Returns the row as it is if it fits, or else this epoch's window of it, with special tokens around it."""
    if 0 < len(row.ids) <= max_seq_len:
        return row
    room = tokenizer.room(max_seq_len)
    ids = tokenizer.frame(_window(_unframed(row.ids, tokenizer), room, row.key, epoch))
    segments = row.segments
    if segments is not None:
        before, after = len(tokenizer.prefix), len(tokenizer.suffix)
        inner = segments[before : len(segments) - after]
        segments = np.pad(_window(inner, room, row.key, epoch), (before, after), "edge")
    return Row(ids, row.key, segments if segments is not None and len(segments) == len(ids) else None)


def to_rows(
    samples: Sequence[dict[str, Any]], sample_ids: Sequence[int], epoch: int, tokenizer: Tokenizer, max_seq_len: int
) -> list[Row]:
    """Returns the samples' sequences. Stored tokens that fit are unchanged. Text and cut rows get special tokens."""
    is_text = ["input_ids" not in sample and "tokens" not in sample for sample in samples]
    texts = [sample["text"] for sample, text in zip(samples, is_text, strict=True) if text]
    encoded = iter(tokenizer.encode([t.decode() if isinstance(t, bytes) else t for t in texts]) if texts else ())
    room = tokenizer.room(max_seq_len)
    rows = []
    for sample, sample_id, text in zip(samples, sample_ids, is_text, strict=True):
        if text:
            rows.append(Row(tokenizer.frame(_window(next(encoded), room, sample_id, epoch)), sample_id))
        else:
            rows += [_fitted(row, epoch, tokenizer, max_seq_len) for row in _stored_rows(sample, sample_id, tokenizer)]
    return rows


class SentenceOrder:
    """Makes ALBERT's examples: two runs of whole sentences that follow each other, swapped half of the time."""

    def __init__(self, tokenizer: Tokenizer, max_seq_len: int, seed: int) -> None:
        self._tokenizer = tokenizer
        self._seed = seed
        self._room = max_seq_len - len(tokenizer.frame_pair(np.empty(0), np.empty(0))[0])
        spelling = Spelling(tokenizer)
        self._ends_sentence = np.zeros(tokenizer.size, bool)
        for token, number in spelling.vocabulary.items():
            self._ends_sentence[number] = spelling.piece(token).text.endswith(_SENTENCE_ENDS)

    def __call__(self, row: Row, step: int) -> Row:
        """Returns the pair, whose label is 1 if it is swapped. A row with too few sentences stays as it is.

        The broken sentences at a row's two ends are left out, since they would give the order away.
        """
        tokenizer = self._tokenizer
        ids = row.ids[len(tokenizer.prefix) : len(row.ids) - len(tokenizer.suffix)]
        ends = np.flatnonzero(self._ends_sentence[ids]) + 1
        ends = ends[np.diff(ends, append=len(ids) + 2) > 1]  # Of a run of marks, such as "?!", the last one counts.
        ends = ends[ends <= ends[0] + self._room] if len(ends) else ends
        if len(ends) < 3:
            return row
        choice, is_swapped = divmod(int(scramble(self._seed, _SENTENCE_KEY, step, row.key)[0]), 2)
        cut = ends[1 + choice % (len(ends) - 2)]
        first, second = ids[ends[0] : cut], ids[cut : ends[-1]]
        pair, second_from = tokenizer.frame_pair(*((second, first) if is_swapped else (first, second)))
        return Row(pair, row.key, (np.arange(len(pair)) >= second_from).astype(np.uint8), is_swapped)
