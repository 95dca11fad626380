"""Word order: how often a model prefers a sentence to the same one with two neighbouring words swapped.

Only the two words differ, so only they are scored. With both masked, the two orders are the same input, and one
forward pass of one sentence gives the log-probability of each. A model that knows word frequencies alone scores
both alike, which is a tie.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate, part_key, proportion, wins_and_ties
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.evaluation.sampling import draw
from bert_recipes.evaluation.segmenting import Word
from bert_recipes.evaluation.streams import Stream, Window, windows_of
from bert_recipes.tokenization.tokenizer import Tokenizer

_SENTENCE_END = re.compile("[.!?。！？؟۔।॥։።။។།]")
_LONGEST_SENTENCE = 32  # In words and punctuation marks. A longer one is cut, which bounds the cost of an item.


class _Swap(NamedTuple):
    rank: float  # The swaps of lowest rank are scored.
    window: Window
    sentence: list[Word]
    first: Word
    second: Word


def _sentences(words: Sequence[Word]) -> Iterator[list[Word]]:
    sentence: list[Word] = []
    for word in words:
        sentence.append(word)
        if len(sentence) == _LONGEST_SENTENCE or _SENTENCE_END.match(word.text):
            yield sentence
            sentence = []
    yield sentence


def _is_made_of_letters(word: Word) -> bool:
    kinds = [unicodedata.category(character) for character in word.text]
    return any(kind[0] == "L" for kind in kinds) and all(kind[0] in "LMN" or kind == "Cf" for kind in kinds)


def _can_swap(first: Word, second: Word) -> bool:
    """Returns False where the swap would change nothing, or would give tokens that no text is encoded as."""
    are_words = _is_made_of_letters(first) and _is_made_of_letters(second)
    return are_words and first.form == second.form and first.folded + second.folded != second.folded + first.folded


def _swaps(window: Window, tokenizer: Tokenizer) -> Iterator[_Swap]:
    """Yields one swap for each sentence. It is chosen by the words' text, so that most are alike for any tokenizer."""
    for sentence in _sentences(window.words[len(tokenizer.prefix) : len(window.words) - len(tokenizer.suffix)]):
        # The first word stays, since its capital letter would give the answer away.
        movable = [*itertools.dropwhile(lambda word: not _is_made_of_letters(word), sentence)][1:]
        options = [
            _Swap(draw(window.passage, first.folded, second.folded), window, sentence, first, second)
            for first, second in itertools.pairwise(movable)
            if _can_swap(first, second)
        ]
        if options:
            yield min(options, key=lambda swap: swap.rank)


def _query(swap: _Swap, tokenizer: Tokenizer) -> Query:
    """Returns the sentence with both words masked. The first candidates are the true order, the second the swapped."""
    ids = swap.window.ids
    first, second = (ids[word.start : word.stop] for word in (swap.first, swap.second))
    start = swap.sentence[0].start
    sentence = tokenizer.frame(ids[start : swap.sentence[-1].stop])
    places = np.arange(swap.first.start, swap.second.stop) - start + len(tokenizer.prefix)
    sentence[places] = tokenizer.mask_id
    return Query(sentence, places, np.stack([np.concatenate([first, second]), np.concatenate([second, first])], 1))


class WordOrder:
    """Gives `word_order`, also by stream if there are several, and the share of ties as `word_order_ties`.

    For the sequences of evaluation shards, pass `[Stream("val", sequences)]`.

    Args:
        limit: The most sentences to score in each stream. They come from as many evenly spread passages.
    """

    def __init__(
        self, streams: Sequence[Stream], tokenizer: Tokenizer, max_seq_len: int, limit: int | None = None
    ) -> None:
        by_stream: dict[str, list[_Swap]] = {}
        for window in windows_of(streams, tokenizer, max_seq_len, limit):
            by_stream.setdefault(window.stream, []).extend(_swaps(window, tokenizer))
        swaps = [swap for own in by_stream.values() for swap in sorted(own, key=lambda swap: swap.rank)[:limit]]
        if not swaps:
            raise UserError(
                f"{', '.join(stream.name for stream in streams)} has no sentence with two words to swap after its "
                f"first, among those that {tokenizer.name} knows. Give running text in the model's language."
            )
        self._vocabulary = tokenizer.size
        self._queries = [_query(swap, tokenizer) for swap in swaps]
        self._units = np.array([swap.window.unit for swap in swaps])
        self._streams = np.array([swap.window.stream for swap in swaps])
        self._parts = [name for name, own in by_stream.items() if own and len(streams) > 1]
        self.tokens = token_count(self._queries)  # What one `score` passes through the model.
        self.counts = {"word_order_sentences": len(swaps)}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        with evaluating(encoder):
            predictions = Runner(encoder, self.tokens, progress).predictions(self._queries, self._vocabulary)
            true, swapped = np.array([scores.sum(0) for scores, _ in predictions]).T
        wins, ties = wins_and_ties(true, swapped)
        scores = {"word_order": proportion(wins, 1, self._units), "word_order_ties": proportion(ties, 1, self._units)}
        for name in self._parts:
            own = self._streams == name
            scores[part_key("word_order", "stream", name)] = proportion(wins[own], 1, self._units[own])
        return scores
