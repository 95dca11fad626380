"""`task: token_classification`: a tag for each word, as for named entities or parts of speech."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import ModelMetadata, read_metadata
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_words
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.scorer import Comparison, TaskScorer
from bert_recipes.inference.task_settings import marks_entities, word_rules
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Sheet
from bert_recipes.labelled.sentences import are_characters, entities_of, on_found_words, on_given_words, words_of
from bert_recipes.labelled.spans import continuations, has_entities
from bert_recipes.options import as_list
from bert_recipes.tasks.classification.task import Classification, LabelledObjective
from bert_recipes.tasks.tag_scores import TagScorer
from bert_recipes.tasks.tagger import Tagger
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.word_breaks import UNSPACED, missing_spaces, with_spaces
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import Start

_AFFIXES_SHOWN = 10


class _EveryToken(Examples):
    """Trains a word's later tokens too, which other programs' pipelines read.

    Index `len(answers) + n` stands for a later token of a word with tag n.
    """

    def _labels(self, number: int) -> NDArray[np.int64]:
        labels = super()._labels(number)
        sequence = self._sequences[number]
        later = np.setdiff1d(np.arange(sequence.places[0], sequence.text_end), sequence.places)
        words = self._firsts[number] + np.searchsorted(sequence.places, later) - 1
        labels[later] = len(self._answers) + self._answers[words]
        return labels


def word_metadata(train: Sheet, labels: Labels) -> ModelMetadata:
    """Returns the rules for words that the training data shows. `labels` begin with that sheet's."""
    metadata: ModelMetadata = {"affixes": []}
    if unspaced := [word for row in train.rows for word in words_of(row) if UNSPACED.search(word)]:
        metadata["unspaced"] = "characters" if are_characters(unspaced) else "words"
    if labels.are_entities:
        metadata["affixes"] = word_rules(metadata, True).affixes_in(entities_of(train, labels))
    return metadata


def _with_missing_spaces(words: list[str]) -> list[str]:
    return [with_spaces(word, missing_spaces(word)) for word in words]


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

    @property
    def _began_on_given_words(self) -> bool:
        """A run of an earlier release goes on with the file's own words, in windows that do not overlap."""
        record = self.start.own_record if self.start else None
        return record is not None and "affixes" not in read_metadata(record.model_config)

    @property
    def holds_out_blocks(self) -> bool:
        """Neighbouring sentences share names, so scattered ones would favour a tagger that learns by heart."""
        return not self._began_on_given_words

    def as_read(self, sheet: Sheet, labels: Labels, metadata: ModelMetadata) -> tuple[Sheet, Labels]:
        if self._began_on_given_words:
            return sheet, on_given_words(sheet, labels)
        return on_found_words(sheet, labels, word_rules(metadata, labels.are_entities).spans)

    def encode(self, sheet: Sheet, tokenizer: Tokenizer, length: int, metadata: ModelMetadata) -> list[Encoded]:
        sentences, is_unspaced, overlaps = map(words_of, sheet.rows), "unspaced" in metadata, True
        if self._began_on_given_words:
            overlaps = False
            if is_unspaced:
                sentences = map(_with_missing_spaces, sentences)
        return [own for words in sentences for own in encode_words(tokenizer, words, length, is_unspaced, overlaps)]

    def metadata_for(self, train: Sheet, start: Start) -> ModelMetadata:
        metadata = super().metadata_for(train, start)
        if self.labels.are_entities != has_entities(self.labels.names):
            metadata["entities"] = self.labels.are_entities
        own = word_metadata(train, self.labels)
        if start.checkpoint and self.source_labels(start.checkpoint) and not self.recipe.random_init:
            stored = read_metadata(start.checkpoint.model_config)
            if self._began_on_given_words:
                return metadata | ({"unspaced": stored["unspaced"]} if "unspaced" in stored else {})
            own["affixes"] = sorted({*own["affixes"], *stored.get("affixes", ())})
            if "unspaced" in stored:
                own.setdefault("unspaced", stored["unspaced"])
        if affixes := own["affixes"]:
            say(f"words: {len(affixes):,} affixes are tagged apart, such as {' '.join(affixes[:_AFFIXES_SHOWN])}")
        return metadata | own

    def problem_of(self, config: PretrainedConfig) -> str:
        return "tagging"

    def labels_to_score(self, sheet: Sheet, options: LabelledOptions, config: PretrainedConfig) -> Labels:
        labels = super().labels_to_score(sheet, options, config)
        by_model = marks_entities(read_metadata(config), labels.names)
        return replace(labels, are_entities=options.tag_kind == "entities" if options.tag_kind else by_model)

    def scorer(self, sheet: Sheet, sequences: Sequence[Encoded], labels: Labels) -> TagScorer:
        scorer = TagScorer(sequences, labels, [row.texts for row in sheet.rows])
        if sequences and (missed := scorer.out_of_reach()):
            where = [row.where for row in sheet.rows if row.texts[0]][missed[0].row]
            notice(
                f"{len(missed):,} entities of {sheet.name} begin or end inside a word, unlike any in training, and "
                f"count as missed. {where} has the first."
            )
        return scorer

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        cells = scorer.cells if isinstance(scorer, TagScorer) else texts
        return super().baseline_comparisons(scorer, cells, most_characters)

    def _answers(self) -> NDArray[np.int64]:
        return np.concatenate([self.labels.targets, continuations(self.labels.names, self.labels.are_entities)])

    def trained_answers(self, train: Examples) -> NDArray[Any]:
        return self._answers()[train.batch(Request([*range(train.mix.size)], 0, 0)).targets]

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        names = self.labels.names
        if all(map(str.isdigit, names)):
            notice("The tags are numbers, so entities cannot be scored. To name them, pass labels=[O,B-PER,...].")
        return LabelledObjective(encoder, self._answers(), self.metrics, self.class_weights)
