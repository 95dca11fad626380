"""Masked-LM loss and accuracy on fixed masks, and a figure in bits a character that compares across tokenizers.

The loss masks tokens as training's evaluation does. Its size depends on the tokenizer, as small tokens are easier to
guess. The figure by character masks whole words, chosen by their text so that all tokenizers get the same ones. A
word's probability is then that of its first token, times that of its second given the first, and so on.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.masking import Masker
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import mean_loss, part_key, proportion
from bert_recipes.evaluation.passages import Chunk, Stream, Word, chunks_of, doubt_of
from bert_recipes.evaluation.sampling import draw
from bert_recipes.evaluation.scorer import Measurement, Premise, Scorer
from bert_recipes.inference.running import MaskedInput, Progress, Runner, scoring, token_count
from bert_recipes.tokenization.tokenizer import Tokenizer

MASK_RATE = 0.15
_SHORTEST_BUCKET = 16


def _length_bucket(length: int) -> str:
    top = max(1 << (length - 1).bit_length(), _SHORTEST_BUCKET)
    return f"{1 if top == _SHORTEST_BUCKET else top // 2 + 1}-{top}"


def _token_by_token(chunk: Chunk, words: Sequence[Word], mask_id: int) -> list[MaskedInput]:
    """Returns inputs for all the words' first tokens, then for their second tokens with the first shown, and so on."""
    inputs = []
    for shown in range(max((word.stop - word.start for word in words), default=0)):
        ids = chunk.ids.copy()
        for word in words:
            ids[word.start + shown : word.stop] = mask_id
        places = [word.start + shown for word in words if word.start + shown < word.stop]
        inputs.append(MaskedInput(ids, places, chunk.ids[places, None]))
    return inputs


class TextLoss(Scorer):
    """Gives `loss`, `accuracy` and `bits_per_character`, and each by length and, among several, by stream.

    Args:
        limit: The most passages to take from each stream.
        per_character: Whether to give `bits_per_character`, which takes about three quarters of the time.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        tokenizer: Tokenizer,
        max_seq_len: int,
        limit: int | None = None,
        per_character: bool = True,
    ) -> None:
        self._vocabulary = tokenizer.size
        self._chunks = chunks_of(streams, tokenizer, max_seq_len, limit)
        self._token_inputs: list[tuple[int, MaskedInput]] = []  # Each has the number of its chunk.
        self._word_inputs: list[tuple[int, MaskedInput]] = []
        self._masked_tokens = np.zeros(len(self._chunks))
        self._masked_characters = np.zeros(len(self._chunks))
        self._mask_tokens(tokenizer)
        if per_character:
            self._mask_words(tokenizer)
        scored = {self._chunks[number].stream for number, _ in self._token_inputs}
        if name := next((stream.name for stream in streams if stream.name not in scored), None):
            raise UserError(f"{name} has too little text that {tokenizer.name} knows to mask any of it. Give more.")
        framing = len(tokenizer.prefix) + len(tokenizer.suffix)
        self.doubt = doubt_of(self._chunks, tokenizer)
        same_tokens = Premise(tokenizer.fingerprint, "it is a mean over tokens, and the tokenizers differ")
        self.premises = {"loss": same_tokens, "accuracy": same_tokens}
        self.counts = {
            "sequences": len(self._chunks),
            "tokens": sum(len(chunk.ids) - framing for chunk in self._chunks),
            "unknown_tokens": sum(int(np.sum(chunk.ids == tokenizer.unknown_id)) for chunk in self._chunks),
            "masked_tokens": int(self._masked_tokens.sum()),
        }

    def _mask_tokens(self, tokenizer: Tokenizer) -> None:
        masker = Masker(tokenizer, MASK_RATE, seed=0)
        seen: Counter[str] = Counter()  # Counting within a stream keeps its masks the same beside any other stream.
        for number, chunk in enumerate(self._chunks):
            batch = masker(chunk.ids.astype(np.int64), [len(chunk.ids)], [seen[chunk.stream]], step=0)
            seen[chunk.stream] += 1
            self._masked_tokens[number] = batch.target_count
            if batch.target_count:
                self._token_inputs.append(
                    (number, MaskedInput(batch.input_ids, batch.positions, batch.targets[:, None]))
                )

    def _mask_words(self, tokenizer: Tokenizer) -> None:
        seen: Counter[tuple[str, int, str]] = Counter()
        for number, chunk in enumerate(self._chunks):
            picked = []
            for word in chunk.words:
                key = (chunk.stream, chunk.passage, word.folded)
                seen[key] += 1
                if word.text and draw(chunk.passage, word.folded, seen[key]) < MASK_RATE:
                    picked.append(word)
            self._masked_characters[number] = sum(len(word.text) for word in picked)
            self._word_inputs += [(number, masked) for masked in _token_by_token(chunk, picked, tokenizer.mask_id)]

    def _totals(self, runner: Runner, numbered: list[tuple[int, MaskedInput]]) -> NDArray[np.float64]:
        """Returns each chunk's summed loss, and its number of right guesses: (2, chunks)."""
        totals = np.zeros((2, len(self._chunks)))
        predictions = runner.mask_scores((masked for _, masked in numbered), self._vocabulary)
        for (number, masked), (scores, best) in zip(numbered, predictions, strict=True):
            totals[:, number] += -scores.sum(), np.sum(best[:, None] == masked.tokens)
        return totals

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        tokens = token_count(masked for _, masked in self._token_inputs + self._word_inputs)
        with scoring(encoder, tokens, progress) as runner:
            losses, hits = self._totals(runner, self._token_inputs)
            word_losses, _ = self._totals(runner, self._word_inputs)
        measures = {
            "loss": (mean_loss, losses, self._masked_tokens),
            "accuracy": (proportion, hits, self._masked_tokens),
            "bits_per_character": (mean_loss, word_losses / math.log(2), self._masked_characters),
        }
        units = np.array([chunk.unit for chunk in self._chunks])
        scores = {}
        for name, (estimate, totals, counts) in measures.items():
            for key, chosen in self._parts(name).items():
                if counts[chosen].any():
                    scores[key] = estimate(totals[chosen], counts[chosen], units[chosen])
        return Measurement(scores)

    def _parts(self, score: str) -> dict[str, list[int]]:
        """Returns the numbers of the chunks that each of a score's keys stands for."""
        numbered = [*enumerate(self._chunks)]
        parts = {score: [number for number, _ in numbered]}
        if len({chunk.stream for chunk in self._chunks}) > 1:
            for number, chunk in numbered:
                parts.setdefault(part_key(score, "stream", chunk.stream), []).append(number)
        for number, chunk in sorted(numbered, key=lambda entry: len(entry[1].ids)):
            parts.setdefault(part_key(score, "length", _length_bucket(len(chunk.ids))), []).append(number)
        return parts
