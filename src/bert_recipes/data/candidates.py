"""Chooses the tokens that a sampled softmax scores (Jean et al., 2015), which spares most of the decoder."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.model.configuration import VOCAB_MULTIPLE

STRIDE = 8  # Beside the batch's targets, one token in this many is scored.
_IMPOSSIBLE = -1e4  # It is finite in fp16, and its exp() is 0.


class Candidates(NamedTuple):
    ids: NDArray[np.int64]  # They are in ascending order.
    log_weights: NDArray[np.float32]  # Each is added to its token's logit.

    def places_of(self, targets: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.ids, targets)


def choose_candidates(targets: NDArray[np.int64], vocabulary: int, step: int) -> Candidates:
    """Returns all of `targets`, and the step's share of the other tokens, each of which stands for `STRIDE` tokens.

    Over `STRIDE` steps every token has its turn, so the softmax's denominator is right on average.
    """
    ids = np.union1d(targets, np.arange(step % STRIDE, vocabulary, STRIDE))
    log_weights = np.where(np.isin(ids, targets), 0, np.log(STRIDE)).astype(np.float32)
    filler = (0, -len(ids) % VOCAB_MULTIPLE)  # It repeats the last id, so that the product has few shapes.
    return Candidates(np.pad(ids, filler, "edge"), np.pad(log_weights, filler, constant_values=_IMPOSSIBLE))
