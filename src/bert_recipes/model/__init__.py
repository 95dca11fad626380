"""MosaicBERT as an ordinary `transformers` model. Nothing in this folder imports the rest of the package."""

from .configuration import MosaicBertConfig
from .heads import MosaicBertForQuestionAnswering, MosaicBertForSequenceClassification, MosaicBertForTokenClassification
from .modeling import MosaicBertForMaskedLM, MosaicBertModel

__all__ = [
    "MosaicBertConfig",
    "MosaicBertForMaskedLM",
    "MosaicBertForQuestionAnswering",
    "MosaicBertForSequenceClassification",
    "MosaicBertForTokenClassification",
    "MosaicBertModel",
]
