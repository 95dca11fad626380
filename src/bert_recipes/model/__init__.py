"""MosaicBERT as an ordinary `transformers` model. Nothing in this folder imports the rest of the package."""

from .configuration import MosaicBertConfig
from .heads import (
    MosaicBertForMaskedLM,
    MosaicBertForQuestionAnswering,
    MosaicBertForSequenceClassification,
    MosaicBertForTokenClassification,
)
from .modeling import MosaicBertModel

__all__ = [
    "MosaicBertConfig",
    "MosaicBertForMaskedLM",
    "MosaicBertForQuestionAnswering",
    "MosaicBertForSequenceClassification",
    "MosaicBertForTokenClassification",
    "MosaicBertModel",
]
