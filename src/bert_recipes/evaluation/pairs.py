"""Minimal pairs: how often a model prefers an acceptable sentence to a nearly equal, unacceptable one.

A sentence's score is its pseudo-log-likelihood (Salazar et al., 2020): each token is masked in turn, and the
log-probabilities of the masked tokens are summed.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate, part_key, proportion, wins_and_ties
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer


class Pair(NamedTuple):
    good: str
    bad: str
    paradigm: str = ""


def _each_token_masked(ids: Ids, tokenizer: Tokenizer) -> Iterator[Query]:
    framed = tokenizer.frame(ids)
    for place in range(len(tokenizer.prefix), len(tokenizer.prefix) + len(ids)):
        masked = framed.copy()
        masked[place] = tokenizer.mask_id
        yield Query(masked, (place,), framed[place : place + 1, None])


def pseudo_log_likelihoods(
    encoder: Encoder, tokenizer: Tokenizer, sentences: Sequence[Ids], progress: Progress | None = None
) -> NDArray[np.float64]:
    """Returns a score for each sentence of token ids. The special tokens are added here, and are not scored."""
    framing = len(tokenizer.prefix) + len(tokenizer.suffix)
    runner = Runner(encoder, sum(len(ids) * (len(ids) + framing) for ids in sentences), progress)
    order = sorted(range(len(sentences)), key=lambda number: -len(sentences[number]))
    queries = (query for number in order for query in _each_token_masked(sentences[number], tokenizer))
    totals = np.zeros(len(sentences))
    with evaluating(encoder):
        predictions = runner.predictions(queries, tokenizer.size)
        for number in order:
            totals[number] = sum(scores[0, 0] for scores, _ in itertools.islice(predictions, len(sentences[number])))
    return totals


class MinimalPairs:
    """Gives `pairs_accuracy`, also by paradigm if there are several, and the share of ties as `pairs_ties`.

    A pair is left out if a sentence has no tokens or too many, and `counts["pairs_left_out"]` says how many are.

    Args:
        limit: The most pairs to score.
    """

    def __init__(self, pairs: Sequence[Pair], tokenizer: Tokenizer, max_seq_len: int, limit: int | None = None) -> None:
        sample = [pairs[number] for number in spread_numbers(len(pairs), limit)]
        goods, bads = (tokenizer.encode([pair[side] for pair in sample]) for side in (0, 1))
        room = tokenizer.room(max_seq_len)
        numbers: dict[tuple[int, ...], int] = {}  # Equal sentences are scored once, so that they tie exactly.
        kept = []
        paradigms = []
        for pair, *sides in zip(sample, goods, bads, strict=True):
            if all(0 < len(ids) <= room for ids in sides):
                kept.append([numbers.setdefault(tuple(ids.tolist()), len(numbers)) for ids in sides])
                paradigms.append(pair.paradigm)
        if not kept:
            raise UserError(f"No pair has two sentences that fit in {max_seq_len} tokens. Raise max_seq_len.")
        self._tokenizer = tokenizer
        self._sentences = [np.array(ids) for ids in numbers]
        self._good, self._bad = np.array(kept).T
        self._paradigms = np.array(paradigms)
        self.counts = {"pairs": len(kept), "pairs_left_out": len(sample) - len(kept)}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        totals = pseudo_log_likelihoods(encoder, self._tokenizer, self._sentences, progress)
        wins, ties = wins_and_ties(totals[self._good], totals[self._bad])
        units = self._good  # MultiBLiMP makes several pairs of one sentence, and those are resampled together.
        scores = {"pairs_accuracy": proportion(wins, 1, units), "pairs_ties": proportion(ties, 1, units)}
        names = np.unique(self._paradigms).tolist()
        for name in names if len(names) > 1 else []:
            own = self._paradigms == name
            scores[part_key("pairs_accuracy", "paradigm", name)] = proportion(wins[own], 1, units[own])
        return scores
