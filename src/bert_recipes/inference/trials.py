"""Inputs on which two forms of a model are compared."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bert_recipes.encoders.loading import Trained
from bert_recipes.inference.onnx_runtime import VECTORS

_OUTPUTS = ("logits", "start_logits", "end_logits", "last_hidden_state")


def input_names(trained: Trained) -> list[str]:
    given = trained.tokenizer is None or "token_type_ids" in trained.tokenizer.pretrained.model_input_names
    has_segments = given and getattr(trained.model.config, "type_vocab_size", 0) > 1
    return ["input_ids", *["token_type_ids"] * has_segments, "attention_mask"]


def trial_inputs(trained: Trained, lengths: Sequence[int]) -> dict[str, Tensor]:
    """Random tokens, padded on the right, with a second segment."""
    config, tokenizer = trained.model.config, trained.tokenizer
    sizes = torch.tensor(lengths).clamp(max=trained.longest_input or max(lengths))[:, None]
    place = torch.arange(int(sizes.max()))
    real = place < sizes
    ids = torch.randint(tokenizer.size if tokenizer else config.vocab_size, real.shape, generator=torch.Generator())
    inputs = {
        "input_ids": ids.masked_fill(~real, config.pad_token_id or 0),
        "token_type_ids": (real & (place >= sizes // 2)).long(),
        "attention_mask": real.long(),
    }
    return {name: inputs[name] for name in input_names(trained)} | trained.head.further_inputs(inputs["input_ids"])


def outputs_of(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    output = model(**inputs, return_dict=True)
    return {name: output[name] for name in _OUTPUTS if name in output}


def is_per_text(name: str, shape: Sequence[int]) -> bool:
    """Returns whether an input or output has a row for each text, and not one for each token."""
    return len(shape) == 1 or (name in ("logits", "probabilities", VECTORS) and len(shape) == 2)


def largest_gap(ours: dict[str, Tensor], theirs: dict[str, Tensor], inputs: dict[str, Tensor]) -> float:
    """Padding is left out. NaN if an output is not finite."""
    real, gaps = inputs["attention_mask"].bool(), []
    for name, expected in theirs.items():
        gap = (ours[name] - expected).abs()
        gaps.append((gap if is_per_text(name, gap.shape) else gap[real]).max())
    return float(torch.stack(gaps).max())
