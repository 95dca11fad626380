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
from bert_recipes.evaluation.estimates import Estimate, mean_loss, part_key, proportion
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.evaluation.sampling import draw
from bert_recipes.evaluation.segmenting import Word
from bert_recipes.evaluation.streams import Stream, Window, windows_of
from bert_recipes.tokenization.tokenizer import Tokenizer

MASK_RATE = 0.15
_SHORTEST_BUCKET = 16


def _length_bucket(length: int) -> str:
    top = max(1 << (length - 1).bit_length(), _SHORTEST_BUCKET)
    return f"{1 if top == _SHORTEST_BUCKET else top // 2 + 1}-{top}"


def _token_by_token(window: Window, words: Sequence[Word], mask_id: int) -> list[Query]:
    """Returns queries for all the words' first tokens, then for their second tokens with the first shown, and so on."""
    queries = []
    for shown in range(max((word.stop - word.start for word in words), default=0)):
        ids = window.ids.copy()
        for word in words:
            ids[word.start + shown : word.stop] = mask_id
        places = [word.start + shown for word in words if word.start + shown < word.stop]
        queries.append(Query(ids, places, window.ids[places, None]))
    return queries


class TextLoss:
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
        self._windows = windows_of(streams, tokenizer, max_seq_len, limit)
        self._token_queries: list[tuple[int, Query]] = []  # Each has the number of its window.
        self._word_queries: list[tuple[int, Query]] = []
        self._masked_tokens = np.zeros(len(self._windows))
        self._masked_characters = np.zeros(len(self._windows))
        self._mask_tokens(tokenizer)
        if per_character:
            self._mask_words(tokenizer)
        scored = {self._windows[number].stream for number, _ in self._token_queries}
        if name := next((stream.name for stream in streams if stream.name not in scored), None):
            raise UserError(f"{name} has too little text that {tokenizer.name} knows to mask any of it. Give more.")
        framing = len(tokenizer.prefix) + len(tokenizer.suffix)
        self.counts = {
            "sequences": len(self._windows),
            "tokens": sum(len(window.ids) - framing for window in self._windows),
            "unknown_tokens": sum(int(np.sum(window.ids == tokenizer.unknown_id)) for window in self._windows),
            "masked_tokens": int(self._masked_tokens.sum()),
        }

    def _mask_tokens(self, tokenizer: Tokenizer) -> None:
        masker = Masker(tokenizer, MASK_RATE, seed=0)
        seen: Counter[str] = Counter()  # Counting within a stream keeps its masks the same beside any other stream.
        for number, window in enumerate(self._windows):
            batch = masker(window.ids.astype(np.int64), [len(window.ids)], [seen[window.stream]], step=0)
            seen[window.stream] += 1
            self._masked_tokens[number] = batch.target_count
            if batch.target_count:
                self._token_queries.append((number, Query(batch.input_ids, batch.positions, batch.targets[:, None])))

    def _mask_words(self, tokenizer: Tokenizer) -> None:
        seen: Counter[tuple[str, int, str]] = Counter()
        for number, window in enumerate(self._windows):
            picked = []
            for word in window.words:
                key = (window.stream, window.passage, word.folded)
                seen[key] += 1
                if word.text and draw(window.passage, word.folded, seen[key]) < MASK_RATE:
                    picked.append(word)
            self._masked_characters[number] = sum(len(word.text) for word in picked)
            self._word_queries += [(number, query) for query in _token_by_token(window, picked, tokenizer.mask_id)]

    def _totals(self, runner: Runner, numbered: list[tuple[int, Query]]) -> NDArray[np.float64]:
        """Returns each window's summed loss, and its number of right guesses: (2, windows)."""
        totals = np.zeros((2, len(self._windows)))
        predictions = runner.predictions((query for _, query in numbered), self._vocabulary)
        for (number, query), (scores, best) in zip(numbered, predictions, strict=True):
            totals[:, number] += -scores.sum(), np.sum(best[:, None] == query.tokens)
        return totals

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        runner = Runner(encoder, token_count(query for _, query in self._token_queries + self._word_queries), progress)
        with evaluating(encoder):
            losses, hits = self._totals(runner, self._token_queries)
            word_losses, _ = self._totals(runner, self._word_queries)
        measures = {
            "loss": (mean_loss, losses, self._masked_tokens),
            "accuracy": (proportion, hits, self._masked_tokens),
            "bits_per_character": (mean_loss, word_losses / math.log(2), self._masked_characters),
        }
        units = np.array([window.unit for window in self._windows])
        scores = {}
        for name, (estimate, totals, counts) in measures.items():
            for key, chosen in self._parts(name).items():
                if counts[chosen].any():
                    scores[key] = estimate(totals[chosen], counts[chosen], units[chosen])
        return scores

    def _parts(self, score: str) -> dict[str, list[int]]:
        """Returns the numbers of the windows that each of a score's keys stands for."""
        numbered = [*enumerate(self._windows)]
        parts = {score: [number for number, _ in numbered]}
        if len({window.stream for window in self._windows}) > 1:
            for number, window in numbered:
                parts.setdefault(part_key(score, "stream", window.stream), []).append(number)
        for number, window in sorted(numbered, key=lambda entry: len(entry[1].ids)):
            parts.setdefault(part_key(score, "length", _length_bucket(len(window.ids))), []).append(number)
        return parts
