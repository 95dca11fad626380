"""`task: token_classification`: a tag for each word, as for named entities or parts of speech."""

import bisect
import itertools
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
from bert_recipes.data.inputs import Encoded, encode_words, in_windows, without_bare_spaces
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.inference.predictor import Predictor, Text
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
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.word_breaks import UNSPACED, missing_spaces, with_spaces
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


def _marks_entities(config: PretrainedConfig, names: Sequence[str]) -> bool:
    """Returns whether a trained tagger's tags mark entities. Its config says so where their names would mislead."""
    return read_metadata(config).get("entities", has_entities(names))


class Tagger(Predictor):
    """Gives each text its entities, or if the tags are no entity tags, each word's tag."""

    task = "tag"
    headers = ("words", "tag", "score")

    def _words(self, text: str) -> tuple[list[Encoded], list[tuple[int, int]]]:
        """Returns the sequences, and where each word starts and ends in `text`.

        In training a space stands between any two words, so a script without spaces gets them here too.
        """
        unit = self.trained.metadata.get("unspaced")
        gaps = missing_spaces(text, by_character=unit == "characters")
        spaced = with_spaces(text, gaps)
        added = [place + number for number, place in enumerate(gaps)]
        (encoding,) = self.tokenizer.pretrained([spaced], add_special_tokens=False, verbose=False).encodings
        tokens = zip(encoding.word_ids, encoding.ids, encoding.offsets, strict=True)
        pieces, places = [], []
        for _, group in itertools.groupby(tokens, key=lambda token: token[0]):
            _, ids, offsets = zip(*group, strict=True)
            start, end = (place - bisect.bisect_left(added, place) for place in (offsets[0][0], offsets[-1][1]))
            word = text[start:end].lstrip()
            piece = without_bare_spaces(self.tokenizer, word, np.array(ids)) if unit else np.array(ids)
            if word and len(piece):
                pieces.append(piece)
                places.append((end - len(word), end))
        return in_windows(self.tokenizer, pieces, self.longest), places

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        names = self.trained.model.config.id2label
        are_entities = _marks_entities(self.trained.model.config, [*names.values()])
        words = [self._words(text) for (text,) in texts]
        sequences = [window for windows, _ in words for window in windows]
        best = iter(self.run(sequences, lambda logits, row: logits[[*row.places]].softmax(1).cpu().max(1)))
        results = []
        for (text,), (windows, places) in zip(texts, words, strict=True):
            found = list(itertools.islice(best, len(windows)))
            tags = [names[index] for window in found for index in window.indices.tolist()]
            scores = [score for window in found for score in window.values.tolist()]
            each_word = ((tag, index, index + 1) for index, tag in enumerate(tags))
            entities = []
            for kind, begin, stop in spans(tags) if are_entities else each_word:
                start, end = places[begin][0], places[stop - 1][1]
                score = float(np.mean(scores[begin:stop]))
                entities.append(
                    {"entity_group": kind, "score": score, "word": text[start:end], "start": start, "end": end}
                )
            results.append(entities)
        return results

    def rows(self, result: Any) -> list[list[Any]]:
        return [[entity["word"], entity["entity_group"], f"{entity['score']:.4f}"] for entity in result]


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
        words = (str(word) for row in train.rows for word in items_of(row.texts[0]))
        are_single = [len(word) == 1 for word in words if UNSPACED.search(word)]
        if are_single:  # Chinese and Japanese are often tagged by character.
            metadata["unspaced"] = "characters" if sum(are_single) > _MOSTLY * len(are_single) else "words"
        return metadata

    def problem_of(self, config: PretrainedConfig) -> str:
        return "tagging"

    def labels_to_score(self, sheet: Sheet, options: LabelledOptions, config: PretrainedConfig) -> Labels:
        labels = super().labels_to_score(sheet, options, config)
        are_entities = options.tag_kind == "entities" if options.tag_kind else _marks_entities(config, labels.names)
        return replace(labels, are_entities=are_entities)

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
