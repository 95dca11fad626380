"""Makes word vectors from counts of each token's neighbours, in the manner of Levy and Goldberg (2014).

Counting a token costs about a hundredth of training on it. So they can use more text than a short run sees.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.data.batch import Batch

_REACH = 5  # Tokens further apart than this are not counted together.
_LEFT, _RIGHT, _NEARBY = _SIDES = range(3)  # The first two are for adjacent tokens, and the third is for the others.
_MOST_CONTEXTS = 2048
_MOST_COUNTS = 1 << 26  # This many take 256 MB. A larger vocabulary gets fewer contexts.
_SPARE_DIRECTIONS = 32  # A randomized SVD is accurate only in the leading directions that it looks for.


def count_neighbours(batches: Iterable[Batch], frequencies: NDArray[np.int64]) -> Tensor:
    """Returns how often each token has each context on each side: (vocabulary, sides, contexts).

    The contexts are the commonest tokens by `frequencies`, in falling order. No pair spans two sequences.
    """
    vocabulary = len(frequencies)
    contexts = min(_MOST_CONTEXTS, _MOST_COUNTS // (len(_SIDES) * vocabulary), vocabulary)
    gap = vocabulary  # This id stands between sequences.
    # All other tokens share one more column, and the gap has one more row. Both are thrown away.
    column = np.full(vocabulary + 1, contexts)
    column[np.argsort(-frequencies, kind="stable")[:contexts]] = np.arange(contexts)
    counts = np.zeros((vocabulary + 1, len(_SIDES), contexts + 1), np.int32)

    def add(tokens: NDArray[np.int64], side: int, columns: NDArray[np.int64]) -> None:
        np.add.at(counts.reshape(-1), (tokens * len(_SIDES) + side) * (contexts + 1) + columns, np.int32(1))

    for batch in batches:
        tokens = np.insert(batch.input_ids, np.repeat(batch.starts, _REACH), gap)
        columns = column[tokens]
        for distance in range(1, _REACH + 1):
            add(tokens[distance:], _LEFT if distance == 1 else _NEARBY, columns[:-distance])
            add(tokens[:-distance], _RIGHT if distance == 1 else _NEARBY, columns[distance:])
    return torch.from_numpy(counts)[:vocabulary, :, :contexts]


def _associations(counts: Tensor) -> Tensor:
    """Returns a row of length 1 for each token, with a smoothed mutual information for each context on each side."""
    table = counts.float()
    of_token = table.sum(2, keepdim=True) + 1
    of_context = table.sum(0, keepdim=True) + 1
    share_of_context = of_context / of_context.sum(2, keepdim=True)
    table.div_(of_token).div_(share_of_context).log1p_()
    rows = table.mul_(share_of_context**0.125).flatten(1)  # A rare context is noisy, so it counts for less.
    return F.normalize(rows, out=rows)


def word_vectors(counts: Tensor, width: int) -> Tensor:
    """Returns a vector of length 1 for each token. Tokens with similar neighbours get similar vectors.

    A token that was never counted gets a random direction.
    """
    totals = counts.sum(2, dtype=counts.dtype).sum(1, keepdim=True)
    weights = (totals + 1) ** 0.25  # Common tokens have more say in the choice of directions.
    rows = _associations(counts)
    rows.sub_(weights.square().T @ rows / weights.square().sum()).mul_(weights)
    left, strengths, _ = torch.svd_lowrank(rows, min(width + _SPARE_DIRECTIONS, *rows.shape))
    vectors = left[:, :width] * strengths[:width] ** 0.25  # The root keeps the first directions from dominating.
    # A random rotation spreads the strong directions over all channels. A tiny vocabulary has fewer than `width`.
    rotation = torch.linalg.qr(torch.randn(width, width)).Q
    vectors = vectors @ rotation[: vectors.shape[1]]
    return F.normalize(torch.where(totals > 0, vectors, torch.randn_like(vectors)))
