"""Turns tokens into inputs and targets: masked tokens, words or spans, next tokens, and a sampled softmax's candidates.

A mask is a pure function of the seed, the step, the sample's id and the position in the sample.
"""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bert_recipes.data.batch import Batch, Candidates
from bert_recipes.data.order import scramble
from bert_recipes.errors import UserError
from bert_recipes.model.configuration import VOCAB_MULTIPLE
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.spelling import BYTE_OF, FALLBACK_BYTE, HAN, Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

STRIDE = 8  # Beside the batch's targets, one token in this many is scored.
_IMPOSSIBLE = -1e4  # It is finite in fp16, and its exp() is 0.

_INCOMPLETE = "\ufffd"  # Decoding gives this for an incomplete UTF-8 character.


def _decode_completed(data: bytes) -> str:
    """Decodes a token's bytes, completing a last character that is cut short.

    The completed character is in the same Unicode block, which is enough to tell letters from punctuation.
    """
    for filler in (b"", b"\x81", b"\x81\x81", b"\x9f\x98\x81"):
        if not (text := (data + filler).decode(errors="replace")).endswith(_INCOMPLETE):
            return text
    return data.decode(errors="replace")


def _in_word(character: str) -> bool:
    return character in (_INCOMPLETE, "\u200c", "\u200d") or unicodedata.category(character)[0] in "LMN"


class Words:
    """Groups tokens into words as BERT does: white space and punctuation end a word, and a Chinese token is one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelling = Spelling(tokenizer)
        prefix = spelling.prefix
        self._begins = np.ones(tokenizer.size, bool)  # Whether each token always begins a word.
        self._ends = np.zeros(tokenizer.size, bool)  # Whether each token always ends one.
        if not prefix and not spelling.marks_spaces:
            raise UserError(f"The tokens of {tokenizer.name} do not show where words begin. Drop whole_word_masking.")
        for token, number in spelling.vocabulary.items():
            if prefix:
                self._begins[number] = not token.startswith(prefix) or token == prefix
                continue
            if spelling.is_byte_level and {*token} <= BYTE_OF.keys():
                text = _decode_completed(bytes(map(BYTE_OF.__getitem__, token)))
                is_cut = not text.encode().endswith(bytes([BYTE_OF[token[-1]]])) or len(text.encode()) != len(token)
            elif byte := FALLBACK_BYTE.fullmatch(token):
                text = _decode_completed(bytes.fromhex(byte[1]))
                is_cut = int(byte[1], 16) > 127
            else:
                text = token.replace("▁", " ")
                is_cut = False
            self._begins[number] = not _in_word(text[0]) or bool(HAN.match(text))
            self._ends[number] = (
                not is_cut and text[-1] != " " and (not _in_word(text[-1]) or bool(HAN.match(text[-1])))
            )
        self._begins[tokenizer.special_ids] = self._ends[tokenizer.special_ids] = True

    def starts(self, tokens: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the index of the first token of each token's word. `positions` count from each sequence's start."""
        begins = self._begins[tokens] | np.roll(self._ends[tokens], 1) | (positions == 0)
        return np.maximum.accumulate(np.where(begins, np.arange(len(tokens)), 0))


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
        indices = np.arange(len(tokens))
        leaders = self._words.starts(tokens, positions) if self._words else indices
        if self._span_length == 1:
            return leaders
        begins_span = (leaders == indices) & ((scramble(bits) / 2**64 < 1 / self._span_length) | (positions == 0))
        return np.maximum.accumulate(np.where(begins_span, indices, 0))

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


def next_token_batch(tokens: NDArray[np.int64], lengths: list[int]) -> Batch:
    """Labels each token with the next one of its sequence. A sequence's last token has no label."""
    labels = np.roll(tokens, -1)
    labels[np.cumsum(lengths, dtype=np.int64) - 1] = IGNORED_LABEL
    return Batch(tokens, labels, lengths, is_causal=True)


def choose_candidates(targets: NDArray[np.int64], vocabulary: int, step: int) -> Candidates:
    """Returns all of `targets`, and the step's share of the other tokens, each of which stands for `STRIDE` tokens.

    This sampled softmax (Jean et al., 2015) spares most of the decoder. Over `STRIDE` steps every token has its turn,
    so its denominator is right on average.
    """
    return _candidates(targets, np.arange(step % STRIDE, vocabulary, STRIDE))


def joint_candidates(parts: Sequence[Candidates]) -> Candidates:
    """Returns the candidates of a whole batch, from those of its parts."""
    ids, log_weights = map(np.concatenate, zip(*parts, strict=True))
    return _candidates(ids[log_weights == 0], ids[log_weights > 0])


def _candidates(targets: NDArray[np.int64], others: NDArray[np.int64]) -> Candidates:
    ids = np.union1d(targets, others)
    log_weights = np.where(np.isin(ids, targets), 0, np.log(STRIDE)).astype(np.float32)
    filler = (0, -len(ids) % VOCAB_MULTIPLE)  # It repeats the last id, so that the product has few shapes.
    return Candidates(np.pad(ids, filler, "edge"), np.pad(log_weights, filler, constant_values=_IMPOSSIBLE))
