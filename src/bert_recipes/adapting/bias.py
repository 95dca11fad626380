"""Fits the output bias of the new tokens to the user's text.

The mean of a word's pieces says what the word is like, but not how common it is. A few thousand masked tokens are too
few to fit each token's own bias. So the correction is a linear function of a few facts about each token.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.adapting.matching import Matches
from bert_recipes.data.masking import Masker
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.evaluation.text_loss import MASK_RATE
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_MOST_TARGETS = 2000
_MOST_LOGITS = 1 << 26  # This many take 256 MB.
_ITERATIONS = 30
_UNSEEN_COUNT = 0.5
_SHRINKAGE = 0.1  # It keeps the coefficients finite when hardly any target is a new token.


def _queries(tokenizer: Tokenizer, passages: list[Ids], length: int) -> list[Query]:
    masker = Masker(tokenizer, MASK_RATE, seed=0)
    room = min(_MOST_TARGETS, _MOST_LOGITS // tokenizer.size)
    queries = []
    for number, passage in enumerate(passages):
        ids = tokenizer.frame(passage[: tokenizer.room(length)]).astype(np.int64)
        batch = masker(ids, [len(ids)], [number], step=0)
        if batch.target_count:
            queries.append(Query(batch.input_ids, batch.positions, batch.targets))
        room -= batch.target_count
        if room <= 0:
            break
    return queries


def _facts(logits: Tensor, counts: Tensor, matches: Matches) -> Tensor:
    """Returns for each token 1, how common it is, how likely the model finds it, and whether it had several pieces."""
    log_probabilities = logits.log_softmax(1)
    is_joined = torch.tensor([len(ids) > 1 for ids in matches.sources])
    facts = [(counts + _UNSEEN_COUNT).log(), log_probabilities.logsumexp(0), log_probabilities.mean(0), is_joined]
    table = torch.stack([fact.float() for fact in facts], 1)
    return F.pad((table - table.mean(0)) / table.std(0).clamp(min=1e-6), (1, 0), value=1)


def fitted_correction(
    encoder: Encoder, tokenizer: Tokenizer, matches: Matches, passages: list[Ids], length: int, progress: Progress
) -> Tensor:
    """Returns what to add to each token's bias. It is 0 for the tokens that the old vocabulary had."""
    queries = _queries(tokenizer, passages, length)
    if not queries:
        return torch.zeros(tokenizer.size)
    with evaluating(encoder):
        rows = Runner(encoder, token_count(queries), progress).logits(queries)
        logits = torch.from_numpy(np.concatenate([own[:, : tokenizer.size] for own in rows]))
    targets = torch.from_numpy(np.concatenate([query.tokens for query in queries if query.tokens is not None]))
    counts = torch.from_numpy(np.bincount(np.concatenate(passages), minlength=tokenizer.size))
    facts = _facts(logits, counts, matches)
    facts[torch.tensor(matches.is_shared)] = 0

    coefficients = torch.zeros(facts.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([coefficients], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(logits + facts @ coefficients, targets, reduction="sum")
        mean = (total + _SHRINKAGE * coefficients.square().sum()) / len(targets)
        mean.backward()
        return mean

    optimizer.step(loss)
    return facts @ coefficients.detach()
