"""Labelled rows as sequences in memory, in the form that the loader reads."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from bert_recipes.console import notice
from bert_recipes.data.dataset import Request
from bert_recipes.data.inputs import Encoded, encode_texts, encode_words
from bert_recipes.data.masking import Batch
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.labelled.cells import text_of
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.marked import items_of
from bert_recipes.labelled.rows import Sheet
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.tokenizer import Tokenizer

_MANY_UNKNOWN = 0.05


def encode_sheet(sheet: Sheet, tokenizer: Tokenizer, longest: int, tagging: bool) -> list[Encoded]:
    if tagging:
        sentences = ([text_of(word, row.where) for word in items_of(row.texts[0])] for row in sheet.rows)
        sequences = [window for words in sentences for window in encode_words(tokenizer, words, longest)]
    else:
        rows = [[text_of(text, row.where) for text in row.texts] for row in sheet.rows]
        sequences = list(encode_texts(tokenizer, rows, longest))
    if cut := sum(sequence.is_cut for sequence in sequences):
        notice(f"{cut:,} of the {len(sequences):,} rows of {sheet.name} are cut to max_seq_len={longest} tokens.")
    ids = np.concatenate([[], *(sequence.ids for sequence in sequences)])
    if (unknown := np.count_nonzero(ids == tokenizer.unknown_id)) > _MANY_UNKNOWN * len(ids):
        notice(f"{unknown / len(ids):.0%} of the tokens of {sheet.name} are unknown to {tokenizer.name}.")
    return sequences


class Examples:
    """A batch's `labels` are not the targets themselves but their indices in `Labels.targets`, from `first` on.

    One kind of batch then serves classes, numbers and tags, and an evaluation knows which rows it has seen.
    Index `len(targets) + n` stands for a later token of a word with tag n.
    """

    predownload: int | None = 0

    def __init__(self, sequences: Sequence[Encoded], labels: Labels, first: int, shuffle_seed: int | None) -> None:
        """With `shuffle_seed`, it is for training."""
        self._sequences, self._targets = sequences, labels.targets
        self._tags_every_token = labels.problem == "tagging" and shuffle_seed is not None
        self._firsts = [*itertools.accumulate((len(sequence.places) for sequence in sequences), initial=first)]
        self.max_seq_len = max(len(sequence.ids) for sequence in sequences)
        self.mix = Mix([StreamOrder([0], [len(sequences)], shuffle_seed)], [len(sequences)])
        digest = hashlib.sha256(repr((labels.problem, labels.names, shuffle_seed)).encode())
        for part in (*(sequence.ids for sequence in sequences), labels.targets[first : self.end]):
            digest.update(part.tobytes())
        self.fingerprint = digest.hexdigest()

    @property
    def end(self) -> int:
        """The index after its last target."""
        return self._firsts[-1]

    def batch(self, request: Request) -> Batch:
        numbers = sorted(request.sample_ids, key=lambda number: -len(self._sequences[number].ids))
        rows = [self._sequences[number] for number in numbers]
        labels = [np.full(len(row.ids), IGNORED_LABEL) for row in rows]
        for number, row, own in zip(numbers, rows, labels, strict=True):
            own[[*row.places]] = range(self._firsts[number], self._firsts[number + 1])
            if self._tags_every_token:  # In a raw text, what was one word here may be several, as "U.S." is.
                inner = np.setdiff1d(np.arange(row.places[0], row.text_end), row.places)
                words = self._firsts[number] + np.searchsorted(row.places, inner) - 1
                own[inner] = len(self._targets) + self._targets[words]
        parts = ([row.ids for row in rows], labels, [row.segments for row in rows])
        ids, indices, segments = (np.concatenate([np.empty(0, np.int64), *part]) for part in parts)
        return Batch(ids, indices, [len(row.ids) for row in rows], segments)

    __getitem__ = batch

    def worst_case(self, rows: int) -> Batch:
        longest = max(range(len(self._sequences)), key=lambda number: len(self._sequences[number].ids))
        return self.batch(Request([longest] * rows, 0, 0))

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        return set()
