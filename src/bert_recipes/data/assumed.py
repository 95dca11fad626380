"""A stand-in for a corpus that is not on this machine, so that a run can be planned without it."""

from collections.abc import Sequence

import numpy as np

from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.masking import worst_case
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.model.modeling import IGNORED_LABEL

_SAMPLES = 2**50


class AssumedCorpus:
    """It has full rows without end."""

    predownload: int | None = 0
    stream_names: Sequence[str] = ()

    def __init__(self, length: int, mask_rate: float, token: int, fingerprint: str) -> None:
        self.max_seq_len = length
        self.fingerprint = fingerprint
        self.mix = Mix([StreamOrder([0], [_SAMPLES], None)], [_SAMPLES])
        self._mask_rate = mask_rate
        self._token = token

    def batch(self, request: Request) -> Batch:
        tokens = len(request.sample_ids) * self.max_seq_len
        is_masked = np.diff((np.arange(tokens + 1) * self._mask_rate).astype(int)) > 0
        labels = np.where(is_masked, self._token, IGNORED_LABEL)
        return Batch(np.full(tokens, self._token), labels, [self.max_seq_len] * len(request.sample_ids))

    def worst_case(self, rows: int) -> Batch:
        return worst_case(rows, self.max_seq_len, self._mask_rate, self._token)

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        return set()
