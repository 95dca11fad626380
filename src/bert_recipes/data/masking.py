"""Masked-LM corruption, as a pure function of seed, step, sample id and position in the sample."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bert_recipes.data.batch import Batch
from bert_recipes.data.words import Words
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.tokenizer import Tokenizer


def scramble(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Returns 64 random-looking bits for each combination of the keys, which broadcast. It is SplitMix64."""
    x = np.zeros(1, np.uint64)
    for key in keys:
        x = x + (np.atleast_1d(key).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        x = x ^ (x >> np.uint64(31))
    return x


def worst_case(rows: int, length: int, mask_rate: float, token: int) -> Batch:
    """Returns full rows, with as many masked tokens as the draw gives once in a billion batches."""
    tokens = rows * length
    masked = min(math.ceil(tokens * mask_rate + 6 * math.sqrt(tokens * mask_rate * (1 - mask_rate))), tokens)
    return Batch(np.full(tokens, token), np.where(np.arange(tokens) < masked, token, IGNORED_LABEL), [length] * rows)


def next_token_batch(tokens: NDArray[np.int64], lengths: list[int]) -> Batch:
    """Labels each token with the next one of its sequence. A sequence's last token has no label."""
    labels = np.roll(tokens, -1)
    labels[np.cumsum(lengths, dtype=np.int64) - 1] = IGNORED_LABEL
    return Batch(tokens, labels, lengths, is_causal=True)


class Masker:
    """Picks tokens, words or spans at `rate`. Of those, 80% become the mask token, 10% a random token, and 10% stay.

    A span has `span_length` tokens or words on average, and its length is geometrically distributed.
    """

    def __init__(
        self, tokenizer: Tokenizer, rate: float, seed: int, whole_words: bool = False, span_length: float = 1
    ) -> None:
        self._words = Words(tokenizer) if whole_words else None
        self._rate = rate
        self._seed = seed
        self._span_length = span_length
        self._mask_id = tokenizer.mask_id
        self._is_ordinary = np.ones(tokenizer.size, bool)
        self._is_ordinary[tokenizer.special_ids] = False
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)

    def _leaders(
        self, tokens: NDArray[np.int64], positions: NDArray[np.int64], bits: NDArray[np.uint64]
    ) -> NDArray[np.int64]:
        """Returns the index of the first token of each token's word or span. That token's draw counts for all."""
        own = np.arange(len(tokens))
        leaders = self._words.starts(tokens, positions) if self._words else own
        if self._span_length == 1:
            return leaders
        begins_span = (leaders == own) & ((scramble(bits) / 2**64 < 1 / self._span_length) | (positions == 0))
        return np.maximum.accumulate(np.where(begins_span, own, 0))

    def __call__(
        self, tokens: NDArray[np.int64], lengths: list[int], sample_ids: ArrayLike, step: int, rate: float | None = None
    ) -> Batch:
        rate = rate or self._rate
        counts = np.array(lengths, np.int64)
        positions = np.arange(len(tokens)) - np.repeat(np.cumsum(counts) - counts, counts)
        bits = scramble(np.repeat(scramble(self._seed, step, sample_ids), counts), positions)
        # The high half decides whether and how, and the low half picks the random token.
        draw = (bits >> np.uint64(32))[self._leaders(tokens, positions, bits)] / 2**32
        picked = (draw < rate) & self._is_ordinary[tokens]
        inputs = np.where(picked & (draw < 0.8 * rate), self._mask_id, tokens)
        swapped = picked & (draw >= 0.9 * rate)
        choice = (bits[swapped] & np.uint64(0xFFFFFFFF)).astype(np.int64) % len(self._ordinary_ids)
        inputs[swapped] = self._ordinary_ids[choice]
        return Batch(inputs, np.where(picked, tokens, IGNORED_LABEL), lengths)
