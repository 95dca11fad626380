"""Makes ALBERT's examples: two runs of whole sentences that follow each other, swapped half of the time."""

import numpy as np

from bert_recipes.data.masking import scramble
from bert_recipes.data.samples import Row
from bert_recipes.tokenization.spelling import Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_SENTENCE_ENDS = tuple(mark.encode() for mark in ".!?。！？।؟۔።։")
_KEY = 0x50B  # It keeps these draws apart from those of the masks.


class SentenceOrder:
    def __init__(self, tokenizer: Tokenizer, max_seq_len: int, seed: int) -> None:
        self._tokenizer = tokenizer
        self._seed = seed
        self._room = max_seq_len - len(tokenizer.frame_pair(np.empty(0), np.empty(0))[0])
        spelling = Spelling(tokenizer)
        self._ends_sentence = np.zeros(tokenizer.size, bool)
        for token, number in spelling.vocabulary.items():
            self._ends_sentence[number] = spelling.piece(token).text.endswith(_SENTENCE_ENDS)

    def __call__(self, row: Row, step: int) -> Row:
        """Returns the pair, whose label is 1 if it is swapped. A row with too few sentences stays as it is.

        The broken sentences at a row's two ends are left out, since they would give the order away.
        """
        tokenizer = self._tokenizer
        ids = row.ids[len(tokenizer.prefix) : len(row.ids) - len(tokenizer.suffix)]
        ends = np.flatnonzero(self._ends_sentence[ids]) + 1
        ends = ends[np.diff(ends, append=len(ids) + 2) > 1]  # Of a run of marks, such as "?!", the last one counts.
        ends = ends[ends <= ends[0] + self._room] if len(ends) else ends
        if len(ends) < 3:
            return row
        choice, is_swapped = divmod(int(scramble(self._seed, _KEY, step, row.key)[0]), 2)
        cut = ends[1 + choice % (len(ends) - 2)]
        first, second = ids[ends[0] : cut], ids[cut : ends[-1]]
        pair, second_from = tokenizer.frame_pair(*((second, first) if is_swapped else (first, second)))
        return Row(pair, row.key, (np.arange(len(pair)) >= second_from).astype(np.uint8), is_swapped)
