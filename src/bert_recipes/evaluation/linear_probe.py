"""A linear probe: logistic regression on an encoder's frozen final states.

A word is read at its first token. A text is the mean of its states, as the first position means nothing before
fine-tuning. The fit is that of scikit-learn's `StandardScaler` and `LogisticRegression(C=0.1)`. It is convex and
starts from zero, so it has no seed and no learning rate.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded, encode_texts, encode_words
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate, proportion
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import Measurement, Scorer, unknown_tokens_doubt
from bert_recipes.inference.running import Progress, by_sequence, flat_batch, scoring, token_count
from bert_recipes.labelled.columns import MissingColumns
from bert_recipes.labelled.labels import number_labels
from bert_recipes.labelled.load import has_a_tag_a_word, load_sheets
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import KeyedFile, SeenRows, keys_of_texts, keys_of_words, separate
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import text_of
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
    doubt: str | None = None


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


class LinearProbe(Scorer):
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
            texts = encode_texts(tokenizer, [row.texts for row in train + dev], max_seq_len)
            encoded = [replace(text, places=range(len(text.ids))) for text in texts]
        self._sequences = encoded
        self.doubt = data.doubt or unknown_tokens_doubt((sequence.ids for sequence in encoded), tokenizer)
        cut = sum(sequence.is_cut for sequence in encoded)
        self.counts = {"probe_train_rows": len(train), "probe_dev_rows": len(dev), "probe_rows_cut": cut}

    def features(self, encoder: Encoder, progress: Progress | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns a row of states for each training label, and one for each label to predict."""

        def step(sequences: list[Encoded]) -> list[NDArray[Any]]:
            states = by_sequence(encoder.states(flat_batch(sequences)), sequences)
            return states if self._tagging else [text.mean(0, keepdims=True) for text in states]

        with scoring(encoder, token_count(self._sequences), progress) as runner:
            rows = np.concatenate([*runner.run(self._sequences, step)])
        return rows[: len(self._train_labels)], rows[len(self._train_labels) :]

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        train, dev = self.features(encoder, progress)
        if not (np.isfinite(train).all() and np.isfinite(dev).all()):  # The model has diverged.
            return Measurement({"probe_accuracy": Estimate(np.nan, np.nan, np.nan)})
        with torch.autocast("cpu", enabled=False):
            predicted = fit_and_predict(train, self._train_labels, dev)
        scores = {"probe_accuracy": proportion(predicted == self._dev_labels, 1, self._dev_sentences)}
        if self._are_entities and (f1 := self._entity_f1(predicted)):
            scores["probe_f1"] = f1
        commonest = np.bincount(self._train_labels).argmax()
        scores["probe_majority"] = proportion(self._dev_labels == commonest, 1, self._dev_sentences)
        return Measurement(scores)

    def _entity_f1(self, predicted: NDArray[np.int64]) -> Estimate | None:
        """Returns the share of the found and the true entities that the other side has too. It is None without any."""
        starts = {*np.flatnonzero(np.diff(self._dev_sentences, prepend=-1)).tolist()}
        found, true = ({*spans([self._names[tag] for tag in tags], starts)} for tags in (predicted, self._dev_labels))
        entities = [*found, *true]
        if not entities:
            return None
        hits = [entity in found and entity in true for entity in entities]
        return proportion(hits, 1, [self._dev_sentences[start] for _, start, _ in entities])


def _are_single_words(rows: list[list[str]]) -> bool:
    """Such rows may be a tagging file with a mistake in it. Whole texts have spaces, unless their script has none."""
    texts = [text for row in rows for text in row]
    return not any(" " in text for text in texts) and sum(map(str.isascii, texts)) > len(texts) / 2


def read_probe_data(
    train: str,
    dev: str,
    tagging: bool | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    labels: list[str] | None = None,
    task_setting: str = "--probe_task ",
    **keys: Any,
) -> ProbeData:
    """Reads both files. Unless `tagging` is given, the training file shows whether it has a tag for each word.

    `task_setting` is what the user writes before `tag` or `classify`. Messages quote it.
    `keys` are further fields of `LabelledOptions`, such as `encoding`.
    """
    options = LabelledOptions(
        problem_type="auto" if tagging is None else "single_label",
        train_file=train,
        eval_file=dev,
        text_column=text_column,
        text_pair_column=text_pair_column,
        label_column=label_column,
        labels=labels,
        **keys,
    )
    is_guessed = tagging is None
    if tagging is None:
        tagging = has_a_tag_a_word(options)
    if not tagging:
        options.refuse("on a class for each text", "tag_kind", "span_offsets")
    if tagging and text_pair_column:
        raise UserError("Tagging takes no pairs of texts. Leave out text_pair_column.")
    try:
        sheets = load_sheets(options, tagging)
    except MissingColumns as error:
        if is_guessed and not tagging:
            raise UserError(f"{error} For a tag on each word, set {task_setting}tag.") from None
        raise
    files = [KeyedFile.of(sheet, keys_of_words if tagging else keys_of_texts) for sheet in sheets]
    selections, _ = separate(files[0], files[1:], SeenRows())
    sheets = [selection.applied_to(sheet) for selection, sheet in zip(selections, sheets, strict=True)]
    texts = [
        [text_of(text, row.where) for text in (items_of(row.texts[0]) if tagging else row.texts)]
        for sheet in sheets
        for row in sheet.rows
    ]
    if is_guessed and not tagging and _are_single_words(texts):
        raise UserError(f"{train} has one word a row. Say how to read it, with {task_setting}tag or classify.")
    numbered = number_labels(options, sheets, tagging=tagging)
    if numbered.problem not in ("single_label", "tagging"):
        what = "numbers on a scale" if numbered.problem == "regression" else "several for each row"
        raise UserError(f"The labels of {train} are {what}. A probe needs one class for each text or word.")
    targets = iter(numbered.targets.tolist())
    examples = [Example(row, [*itertools.islice(targets, len(row) if tagging else 1)]) for row in texts]
    sides = examples[: len(sheets[0].rows)], examples[len(sheets[0].rows) :]
    train_rows, dev_rows = ([row for row in side if row.labels] for side in sides)
    if not dev_rows:
        raise UserError(f"{dev} has no words. Give a file with sentences and their tags.")
    return ProbeData(train_rows, dev_rows, numbered.names, tagging, numbered.are_entities, selections[1].doubt)
