"""Reads from a model's config how it takes its inputs and gives its answers. Predictors and the card's code do so."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.labelled.spans import has_entities
from bert_recipes.tokenization.word_rules import WordRules

if TYPE_CHECKING:
    from transformers import PretrainedConfig

OVERLAP = 128
LONGEST_ANSWER = 30
SUMMARY_LENGTH = 128


def marks_entities(metadata: ModelMetadata, names: Sequence[str]) -> bool:
    """Returns whether a trained tagger's tags mark entities. Its metadata says so where their names would mislead."""
    return metadata.get("entities", has_entities(names))


def word_rules(metadata: ModelMetadata, are_entities: bool) -> WordRules:
    return WordRules(are_entities, metadata.get("unspaced") == "characters", frozenset(metadata.get("affixes", ())))


class AnswerSettings(NamedTuple):
    """The defaults are for a model that was trained elsewhere."""

    overlap: int = OVERLAP
    longest_answer: int = LONGEST_ANSWER
    unanswerable: bool = True
    whole_answer: int = 0
    split_tokens: Mapping[str, list[int]] = {}


def answer_settings(metadata: ModelMetadata) -> AnswerSettings:
    stored: Mapping[str, Any] = metadata
    return AnswerSettings(**{name: stored[name] for name in AnswerSettings._fields if name in stored})


def summary_settings(config: "PretrainedConfig") -> dict[str, Any]:
    """Returns the prefix and the settings of generation, from where the pipeline of transformers 4 reads them."""
    stated = (getattr(config, "task_specific_params", None) or {}).get("summarization", {})
    return {"prefix": getattr(config, "prefix", None) or "", "max_length": SUMMARY_LENGTH, **stated}


def generation_settings(config: "PretrainedConfig") -> dict[str, Any]:
    """Returns those for `generate`. Any `max_new_tokens` wins over `max_length`, and a pipeline brings its own."""
    settings = {name: value for name, value in summary_settings(config).items() if name != "prefix"}
    return {"max_new_tokens": settings["max_length"] - 1, **settings, "max_length": None}
