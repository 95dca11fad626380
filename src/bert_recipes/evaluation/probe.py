"""A linear probe: logistic regression on an encoder's frozen final states.

A word is read at its first token. A text is the mean of its states, as the first position means nothing before
fine-tuning. The fit is that of scikit-learn's `StandardScaler` and `LogisticRegression(C=0.1)`. It is convex and
starts from zero, so it has no seed and no learning rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded, encode_texts, encode_words
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate, proportion
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.labelled.spans import spans
from bert_recipes.tokenization.tokenizer import Tokenizer

INVERSE_PENALTY = 0.1  # This is scikit-learn's C.
_MOST_STEPS = 500


class Example(NamedTuple):
    texts: Sequence[str]  # A text or a pair of texts. For tagging, a sentence's words.
    labels: Sequence[int]  # One class. For tagging, one for each word.


@dataclass(frozen=True)
class ProbeData:
    train: Sequence[Example]
    dev: Sequence[Example]
    names: Sequence[str]  # The classes, by their numbers.
    tagging: bool
    are_entities: bool = False


def fit_and_predict(train: NDArray[Any], labels: NDArray[np.int64], dev: NDArray[Any]) -> NDArray[np.int64]:
    """Fits a classifier to the rows of `train`, and returns its class for each row of `dev`."""
    classes, numbers = np.unique(labels, return_inverse=True)
    x = torch.from_numpy(train)
    mean = x.mean(0)
    spread = x.std(0, correction=0)
    spread[spread < 1e-6] = 1
    x = (x - mean).div_(spread)
    wanted = torch.nn.functional.one_hot(torch.from_numpy(numbers)).float()
    # With two classes scikit-learn has one vector of weights, whose penalty is twice that of our two opposite ones.
    penalty = (2 if len(classes) == 2 else 1) / (INVERSE_PENALTY * len(x))
    weights = torch.zeros(x.shape[1], len(classes))
    bias = torch.zeros(len(classes))
    optimizer = torch.optim.LBFGS(
        [weights, bias], max_iter=_MOST_STEPS, tolerance_grad=1e-4, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss_and_gradient() -> float:
        scores = torch.addmm(bias, x, weights).log_softmax(1)
        errors = (scores.exp() - wanted) / len(x)
        weights.grad = x.T @ errors + penalty * weights
        bias.grad = errors.sum(0)
        return float(-(scores * wanted).sum(dtype=torch.float64) / len(x) + penalty / 2 * weights.square().sum())

    optimizer.step(loss_and_gradient)
    return classes[torch.addmm(bias, (torch.from_numpy(dev) - mean) / spread, weights).argmax(1).numpy()]


class Probe:
    """Gives `probe_accuracy`, and for entity tags `probe_f1`. `probe_majority` is the commonest class's accuracy.

    Args:
        limit: The most sentences to take from each of the two files.
    """

    def __init__(self, data: ProbeData, tokenizer: Tokenizer, max_seq_len: int, limit: int | None = None) -> None:
        train, dev = ([rows[i] for i in spread_numbers(len(rows), limit)] for rows in (data.train, data.dev))
        self._tagging = data.tagging
        self._names = data.names
        self._are_entities = data.are_entities
        self._train_labels, self._dev_labels = (
            np.array([label for row in rows for label in row.labels], np.int64) for rows in (train, dev)
        )
        if len(np.unique(self._train_labels)) < 2:
            raise UserError(f"The probe's {len(train):,} training row(s) have one class only. Raise the limit.")
        self._dev_sentences = np.repeat(np.arange(len(dev)), [len(row.labels) for row in dev])
        tokenizer.room(max_seq_len)  # It refuses a length that leaves no room for text.
        if data.tagging:
            encoded = [window for row in train + dev for window in encode_words(tokenizer, row.texts, max_seq_len)]
        else:
            encoded = list(encode_texts(tokenizer, [row.texts for row in train + dev], max_seq_len))
        self._queries = [self._query(sequence) for sequence in encoded]
        cut = sum(sequence.is_cut for sequence in encoded)
        self.counts = {"probe_train_rows": len(train), "probe_dev_rows": len(dev), "probe_rows_cut": cut}

    def _query(self, sequence: Encoded) -> Query:
        places = sequence.places if self._tagging else range(len(sequence.ids))
        return Query(sequence.ids, places, segments=sequence.segments)

    def features(self, encoder: Encoder, progress: Progress | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns a row of states for each training label, and one for each label to predict."""
        with evaluating(encoder):
            states = Runner(encoder, token_count(self._queries), progress).states(self._queries, not self._tagging)
            rows = np.concatenate([*states])
        return rows[: len(self._train_labels)], rows[len(self._train_labels) :]

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        train, dev = self.features(encoder, progress)
        if not (np.isfinite(train).all() and np.isfinite(dev).all()):  # The model has diverged.
            return {"probe_accuracy": Estimate(np.nan, np.nan, np.nan)}
        with torch.autocast("cpu", enabled=False):
            predicted = fit_and_predict(train, self._train_labels, dev)
        scores = {"probe_accuracy": proportion(predicted == self._dev_labels, 1, self._dev_sentences)}
        if self._are_entities and (f1 := self._entity_f1(predicted)):
            scores["probe_f1"] = f1
        commonest = np.bincount(self._train_labels).argmax()
        return {**scores, "probe_majority": proportion(self._dev_labels == commonest, 1, self._dev_sentences)}

    def _entity_f1(self, predicted: NDArray[np.int64]) -> Estimate | None:
        """Returns the share of the found and the true entities that the other side has too. It is None without any."""
        starts = {*np.flatnonzero(np.diff(self._dev_sentences, prepend=-1)).tolist()}
        found, true = ({*spans([self._names[tag] for tag in tags], starts)} for tags in (predicted, self._dev_labels))
        entities = [*found, *true]
        if not entities:
            return None
        hits = [entity in found and entity in true for entity in entities]
        return proportion(hits, 1, [self._dev_sentences[start] for _, start, _ in entities])
