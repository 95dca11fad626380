"""Mines hard negatives: the documents that rank highest for a query, and still clearly below its positives.

One that scores about as well as a positive is often a right answer that nobody has marked (Moreira et al., 2024).
"""

import numpy as np
import torch

from bert_recipes.labelled.overlap import key_of
from bert_recipes.tasks.search.data import Retrieval
from bert_recipes.tasks.search.ranking import first_results, in_blocks, similarities_by


def mine(data: Retrieval, miner: str, count: int, margin: float | None, device: str) -> list[list[int]]:
    """Returns up to `count` documents for each query. Each scores below its weakest positive, by `margin` of that."""
    _, copies = np.unique(np.array([*map(key_of, data.documents)], np.uint64), return_inverse=True)
    found = []
    for chosen, similarities in in_blocks(similarities_by(miner, data, device), data):
        for row, relevant in zip(similarities, data.gains[chosen], strict=True):
            weakest = float(row[[*relevant]].min())
            if margin is not None:
                row[row >= weakest - margin * abs(weakest)] = -torch.inf
            row[torch.from_numpy(np.isin(copies, copies[[*relevant]]))] = -torch.inf
        found += first_results(similarities, count)
    return found
