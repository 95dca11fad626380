"""`task: token_classification`: a tag for each word, as for named entities or parts of speech."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import ModelMetadata, read_metadata
from bert_recipes.console import notice
from bert_recipes.data.batch import Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_words
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import Sheet, text_of
from bert_recipes.labelled.spans import continuations, has_entities, spans
from bert_recipes.options import as_list
from bert_recipes.tasks.classification.metrics import (
    ClassCounts,
    Classes,
    Events,
    LabelComparison,
    LabelScorer,
    Weights,
    confusion,
    rates,
)
from bert_recipes.tasks.classification.task import Classification, LabelledObjective
from bert_recipes.tasks.tagger import Tagger, marks_entities
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.word_breaks import UNSPACED
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import Start

_MOSTLY = 0.95


class _EveryToken(Examples):
    """Trains a word's later tokens too. In a raw text, what was one word here may be several, as "U.S." is.

    Index `len(answers) + n` stands for a later token of a word with tag n.
    """

    def _labels(self, number: int) -> NDArray[np.int64]:
        labels = super()._labels(number)
        sequence = self._sequences[number]
        later = np.setdiff1d(np.arange(sequence.places[0], sequence.text_end), sequence.places)
        words = self._firsts[number] + np.searchsorted(sequence.places, later) - 1
        labels[later] = len(self._answers) + self._answers[words]
        return labels


class Entities(LabelComparison):
    """The scores of seqeval. An entity is right only if its type, its first word and its last word are."""

    metric_names = ("f1", "precision", "recall", "accuracy")

    def __init__(
        self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any], unit_of: NDArray[Any]
    ) -> None:
        super().__init__(names, predicted, true, unit_of)
        starts = {*np.flatnonzero(np.diff(unit_of, prepend=-1)).tolist()}
        self._found, self._wanted = (
            {*spans([names[int(tag)] for tag in tags.tolist()], starts)} for tags in (predicted, true)
        )
        kinds = sorted({kind for kind, _, _ in self._found | self._wanted})

        def events(entities: set[tuple[str, int, int]]) -> Events:
            pairs = [(unit_of[start], kinds.index(kind)) for kind, start, _ in entities]
            sentences, classes = np.array(pairs, np.int64).reshape(-1, 2).T
            return sentences, classes

        self._counts = ClassCounts(kinds, *map(events, (self._found & self._wanted, self._found, self._wanted)))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        of_entities = rates(self._counts.by_class(weights).sum(1))
        return {**{name: float(rate) for name, rate in of_entities.items()}, "accuracy": self._accuracy(weights)}

    def breakdown(self) -> dict[str, Any]:
        """In the matrix, `O` stands for there being no entity with just those words."""
        names = [*self._counts.names, "O"]
        found, true = (
            {(start, stop): names.index(kind) for kind, start, stop in side} for side in (self._found, self._wanted)
        )
        places = sorted({*found, *true})
        sides = ([side.get(place, len(names) - 1) for place in places] for side in (found, true))
        return {"per_class": self._counts.per_class(self.units), "confusion": confusion(names, *sides)}


def unspaced_unit(train: Sheet) -> ModelMetadata:
    """Returns what the tags are for, in a script without spaces. Chinese and Japanese are often tagged by character."""
    words = (str(word) for row in train.rows for word in items_of(row.texts[0]))
    if not (are_single := [len(word) == 1 for word in words if UNSPACED.search(word)]):
        return {}
    return {"unspaced": "characters" if sum(are_single) > _MOSTLY * len(are_single) else "words"}


class Tagging(Classification):
    """Classification with a target at the first token of each word."""

    head = "tag"
    predictor = Tagger
    labels_each_word = True
    training_examples = _EveryToken

    def check_data_options(self, options: LabelledOptions) -> None:
        options.refuse("on token_classification", "problem_type", "text_pair_column", "label_separator")
        if self.max_document_len is not None:
            raise UserError("task.max_document_len has no effect on a tagger, which reads all words. Leave it out.")
        if len(as_list(options.label_column)) > 1:
            raise UserError("Several label columns are for problem_type=multi_label. Name one label_column.")

    def encode(self, sheet: Sheet, tokenizer: Tokenizer, length: int, metadata: ModelMetadata) -> list[Encoded]:
        sentences = ([text_of(word, row.where) for word in items_of(row.texts[0])] for row in sheet.rows)
        is_unspaced = "unspaced" in metadata
        return [sequence for words in sentences for sequence in encode_words(tokenizer, words, length, is_unspaced)]

    def metadata_for(self, train: Sheet, start: Start) -> ModelMetadata:
        metadata = super().metadata_for(train, start)
        if self.labels.are_entities != has_entities(self.labels.names):
            metadata["entities"] = self.labels.are_entities
        if start.own_record and start.checkpoint and "unspaced" not in read_metadata(start.checkpoint.model_config):
            return metadata  # A run goes on encoding its words as it began to.
        return metadata | unspaced_unit(train)

    def problem_of(self, config: PretrainedConfig) -> str:
        return "tagging"

    def labels_to_score(self, sheet: Sheet, options: LabelledOptions, config: PretrainedConfig) -> Labels:
        labels = super().labels_to_score(sheet, options, config)
        by_model = marks_entities(read_metadata(config), labels.names)
        return replace(labels, are_entities=options.tag_kind == "entities" if options.tag_kind else by_model)

    def scorer(self, sequences: Sequence[Encoded], labels: Labels) -> LabelScorer:
        return LabelScorer(sequences, labels, Entities if labels.are_entities else Classes)

    def _answers(self) -> NDArray[np.int64]:
        return np.concatenate([self.labels.targets, continuations(self.labels.names, self.labels.are_entities)])

    def trained_answers(self, train: Examples) -> NDArray[Any]:
        return self._answers()[train.batch(Request([*range(train.mix.size)], 0, 0)).targets]

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        names = self.labels.names
        if all(map(str.isdigit, names)):
            notice("The tags are numbers, so entities cannot be scored. To name them, pass labels=[O,B-PER,...].")
        return LabelledObjective(encoder, self._answers(), self.metrics, self.class_weights)
