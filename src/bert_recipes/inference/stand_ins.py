"""Untrained weights that an export carries, so that a classifier built on it is the same each time that it is loaded.

PEFT saves an adapter and the last layer, but not the pooler between them. If every load drew a new pooler, a reloaded
adapter would predict at random.
"""

import copy
import re

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from bert_recipes.encoders.loading import Trained
from bert_recipes.model.configuration import MosaicBertConfig
from bert_recipes.model.heads import MosaicBertForSequenceClassification

_SAVED_BY_PEFT = re.compile(r"classifier|score")


def _new_weight(name: str, shape: torch.Size, spread: float, generator: torch.Generator) -> Tensor:
    if len(shape) > 1:
        return spread * torch.randn(shape, generator=generator)
    return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)


def stand_in_weights(trained: Trained) -> dict[str, Tensor]:
    """Returns what a classifier has below its last layer and this model lacks, named as in this model's file."""
    model, config = trained.model, trained.model.config
    kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if isinstance(config, MosaicBertConfig):
        kind = MosaicBertForSequenceClassification
    if kind is None or trained.head.name in ("classify", "summarize"):
        return {}
    with torch.device("meta"):
        wanted = dict(kind(copy.deepcopy(config)).named_parameters())
    if model.base_model is model:  # A file with the bare encoder can hold nothing outside it.
        prefix = f"{kind.base_model_prefix}."
        wanted = {name.removeprefix(prefix): weight for name, weight in wanted.items() if name.startswith(prefix)}
    present = model.state_dict()
    spread = getattr(config, "initializer_range", 0.02)
    generator = torch.Generator().manual_seed(0)
    return {
        name: _new_weight(name, weight.shape, spread, generator).to(model.dtype)
        for name, weight in wanted.items()
        if name not in present and not _SAVED_BY_PEFT.search(name)
    }
