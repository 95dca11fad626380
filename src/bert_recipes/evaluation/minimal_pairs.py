"""Minimal pairs: how often a model prefers an acceptable sentence to a nearly equal, unacceptable one.

A sentence's score is its pseudo-log-likelihood (Salazar et al., 2020): each token is masked in turn, and the
log-probabilities of the masked tokens are summed.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import part_key, proportion, wins_and_ties
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import Measurement, Premise, Scorer, unknown_tokens_doubt
from bert_recipes.inference.running import MaskedInput, Progress, scoring
from bert_recipes.labelled.columns import ColumnSpec, MissingColumns
from bert_recipes.labelled.load import read_file
from bert_recipes.labelled.rows import NoRows, Sheet, label_of, text_of
from bert_recipes.readers.options import ReadOptions
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

# Each has the columns of the acceptable sentence, the unacceptable one and the paradigm, which a file may lack.
_LAYOUTS = (("sentence_good", "sentence_bad", "UID"), ("sen", "wrong_sen", "phenomenon"))


class Pair(NamedTuple):
    good: str
    bad: str
    paradigm: str = ""


def _each_token_masked(ids: Ids, tokenizer: Tokenizer) -> Iterator[MaskedInput]:
    framed = tokenizer.frame(ids)
    for place in range(len(tokenizer.prefix), len(tokenizer.prefix) + len(ids)):
        masked = framed.copy()
        masked[place] = tokenizer.mask_id
        yield MaskedInput(masked, (place,), framed[place : place + 1, None])


def pseudo_log_likelihoods(
    encoder: Encoder, tokenizer: Tokenizer, sentences: Sequence[Ids], progress: Progress | None = None
) -> NDArray[np.float64]:
    """Returns a score for each sentence of token ids. The special tokens are added here, and are not scored."""
    framing = len(tokenizer.prefix) + len(tokenizer.suffix)
    tokens = sum(len(ids) * (len(ids) + framing) for ids in sentences)
    order = sorted(range(len(sentences)), key=lambda number: -len(sentences[number]))
    inputs = (masked for number in order for masked in _each_token_masked(sentences[number], tokenizer))
    totals = np.zeros(len(sentences))
    with scoring(encoder, tokens, progress) as runner:
        predictions = runner.mask_scores(inputs, tokenizer.size)
        for number in order:
            totals[number] = sum(scores[0, 0] for scores, _ in itertools.islice(predictions, len(sentences[number])))
    return totals


class MinimalPairs(Scorer):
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
        scored = []
        for pair, *sides in zip(sample, goods, bads, strict=True):
            if all(0 < len(ids) <= room for ids in sides):
                kept.append([numbers.setdefault(tuple(ids.tolist()), len(numbers)) for ids in sides])
                scored.append(pair)
        if not kept:
            raise UserError(f"No pair has two sentences that fit in {max_seq_len} tokens. Raise max_seq_len.")
        self._tokenizer = tokenizer
        self._sentences = [np.array(ids) for ids in numbers]
        self._good, self._bad = np.array(kept).T
        self._paradigms = np.array([pair.paradigm for pair in scored])
        # MultiBLiMP makes several pairs of one sentence, and those are resampled together.
        _, self._units = np.unique([pair.good for pair in scored], return_inverse=True)
        self.doubt = unknown_tokens_doubt(self._sentences, tokenizer)
        self.premises = {"pairs_accuracy": Premise(tuple(scored), "other pairs are left out for each")}
        self.counts = {"pairs": len(kept), "pairs_left_out": len(sample) - len(kept)}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        totals = pseudo_log_likelihoods(encoder, self._tokenizer, self._sentences, progress)
        wins, ties = wins_and_ties(totals[self._good], totals[self._bad])
        units = self._units
        scores = {"pairs_accuracy": proportion(wins, 1, units), "pairs_ties": proportion(ties, 1, units)}
        names = np.unique(self._paradigms).tolist()
        for name in names if len(names) > 1 else []:
            chosen = self._paradigms == name
            scores[part_key("pairs_accuracy", "paradigm", name)] = proportion(wins[chosen], 1, units[chosen])
        return Measurement(scores)


def _sheet(name: str, options: ReadOptions) -> Sheet:
    """Reads the file in the first layout that fits it."""
    wanted = ", or ".join(f"'{good}' and '{bad}'" for good, bad, _ in _LAYOUTS)
    found = ""
    for good, bad, paradigm in _LAYOUTS:
        for labels in ((paradigm,), ()):
            try:
                return read_file(name, options, ColumnSpec(good, bad, labels, unlabelled=True))
            except MissingColumns as error:
                found = error.listed
            except NoRows:
                raise UserError(f"{name} has no pairs. Give a file with the columns {wanted}.") from None
    raise UserError(f"{name} has the columns {found}. Minimal pairs need {wanted}. Rename the columns.")


def read_pairs(name: str, options: ReadOptions | None = None) -> list[Pair]:
    """Returns a file's pairs. One that names no paradigm belongs to a paradigm with the file's name."""
    sheet = _sheet(name, options or ReadOptions())
    pairs = []
    for row in sheet.rows:
        good, bad = (text_of(text, row.where) for text in row.texts)
        if not good or not bad:
            raise UserError(f"{row.where} has an empty sentence. Fill it in, or remove the row.")
        paradigm = label_of(row.labels[0], row.where) if row.labels else ""
        pairs.append(Pair(good, bad, paradigm or Path(name).name))
    return pairs
