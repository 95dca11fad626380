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
from bert_recipes.evaluation.estimates import part_key, proportion, wins_and_ties
from bert_recipes.evaluation.passages import Chunk, Stream, Word, chunks_of, doubt_of
from bert_recipes.evaluation.sampling import draw
from bert_recipes.evaluation.scorer import Measurement, Scorer
from bert_recipes.inference.running import MaskedInput, Progress, scoring, token_count
from bert_recipes.tokenization.tokenizer import Tokenizer

_SENTENCE_END = re.compile("[.!?。！？؟۔।॥։።။។།]")
_LONGEST_SENTENCE = 32  # In words and punctuation marks. A longer one is cut, which bounds the cost of an item.


class _Swap(NamedTuple):
    rank: float  # The swaps of lowest rank are scored.
    chunk: Chunk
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


def _swaps(chunk: Chunk, tokenizer: Tokenizer) -> Iterator[_Swap]:
    """Yields one swap for each sentence. It is chosen by the words' text, so that most are alike for any tokenizer."""
    for sentence in _sentences(chunk.words[len(tokenizer.prefix) : len(chunk.words) - len(tokenizer.suffix)]):
        # The first word stays, since its capital letter would give the answer away.
        movable = [*itertools.dropwhile(lambda word: not _is_made_of_letters(word), sentence)][1:]
        options = [
            _Swap(draw(chunk.passage, first.folded, second.folded), chunk, sentence, first, second)
            for first, second in itertools.pairwise(movable)
            if _can_swap(first, second)
        ]
        if options:
            yield min(options, key=lambda swap: swap.rank)


def _masked(swap: _Swap, tokenizer: Tokenizer) -> MaskedInput:
    """Returns the sentence with both words masked. The first candidates are the true order, the second the swapped."""
    ids = swap.chunk.ids
    first, second = (ids[word.start : word.stop] for word in (swap.first, swap.second))
    start = swap.sentence[0].start
    sentence = tokenizer.frame(ids[start : swap.sentence[-1].stop])
    places = np.arange(swap.first.start, swap.second.stop) - start + len(tokenizer.prefix)
    sentence[places] = tokenizer.mask_id
    return MaskedInput(
        sentence, places, np.stack([np.concatenate([first, second]), np.concatenate([second, first])], 1)
    )


class WordOrder(Scorer):
    """Gives `word_order`, also by stream if there are several, and the share of ties as `word_order_ties`.

    For the sequences of evaluation shards, pass `[Stream("val", sequences)]`.

    Args:
        limit: The most sentences to score in each stream. They come from as many evenly spread passages.
    """

    def __init__(
        self, streams: Sequence[Stream], tokenizer: Tokenizer, max_seq_len: int, limit: int | None = None
    ) -> None:
        by_stream: dict[str, list[_Swap]] = {}
        chunks = chunks_of(streams, tokenizer, max_seq_len, limit)
        for chunk in chunks:
            by_stream.setdefault(chunk.stream, []).extend(_swaps(chunk, tokenizer))
        swaps = [swap for found in by_stream.values() for swap in sorted(found, key=lambda swap: swap.rank)[:limit]]
        if not swaps:
            raise UserError(
                f"{', '.join(stream.name for stream in streams)} has no sentence with two words to swap after its "
                f"first, among those that {tokenizer.name} knows. Give running text in the model's language."
            )
        self._vocabulary = tokenizer.size
        self._inputs = [_masked(swap, tokenizer) for swap in swaps]
        self._units = np.array([swap.chunk.unit for swap in swaps])
        self._streams = np.array([swap.chunk.stream for swap in swaps])
        self._parts = [name for name, found in by_stream.items() if found and len(streams) > 1]
        self.tokens = token_count(self._inputs)  # What one `score` passes through the model.
        self.doubt = doubt_of(chunks, tokenizer)
        self.counts = {"word_order_sentences": len(swaps)}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        with scoring(encoder, self.tokens, progress) as runner:
            predictions = runner.mask_scores(self._inputs, self._vocabulary)
            true, swapped = np.array([scores.sum(0) for scores, _ in predictions]).T
        wins, ties = wins_and_ties(true, swapped)
        scores = {"word_order": proportion(wins, 1, self._units), "word_order_ties": proportion(ties, 1, self._units)}
        for name in self._parts:
            chosen = self._streams == name
            scores[part_key("word_order", "stream", name)] = proportion(wins[chosen], 1, self._units[chosen])
        return Measurement(scores)
