"""A checkpoint's tensors into a model and its optimizer. Nothing is left out silently."""

import re

import torch
from torch import Tensor, nn

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.optim.groups import Resumable

_PER_TOKEN = ("word_embeddings.weight", "predictions.decoder.weight", "predictions.decoder.bias", "predictions.bias")
_DERIVED = ("position_ids", ".alibi")  # Buffers that the model works out for itself.


def _fitted(checkpoint: Checkpoint, key: str, stored: Tensor, like: Tensor, tokens: int) -> Tensor:
    """`stored` in the shape of `like`, where they differ only in the padding of the vocabulary."""
    if stored.shape == like.shape:
        return stored
    if key.endswith(_PER_TOKEN) and stored.shape[1:] == like.shape[1:] and tokens <= len(stored) < tokens + 64:
        return torch.cat([stored[:tokens], stored.new_zeros(len(like) - tokens, *like.shape[1:])])
    raise UserError(
        f"{key} has shape {tuple(stored.shape)} in {checkpoint.path}, but {tuple(like.shape)} in this model. "
        "Set tokenizer_name and model.model_config to what the checkpoint was trained with."
    )


def load_weights(model: nn.Module, checkpoint: Checkpoint, tokens: int) -> None:
    """`tokens` is the size of the tokenizer."""
    stored, wanted = checkpoint.weights, model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}  # A tied parameter has several names, and a file may hold only one of them.
    for key, tensor in wanted.items():
        if not key.endswith(_DERIVED):
            names.setdefault(id(tensor), []).append(key)
    if missing := [keys[0] for keys in names.values() if not stored.keys() & keys]:
        raise UserError(
            f"{checkpoint.path} lacks {len(missing)} of this model's weights, such as {missing[0]}. "
            "Use the model and algorithms settings that it was trained with."
        )
    unused = [key for key in stored if key not in wanted and not key.endswith(_DERIVED)]
    if in_encoder := [key for key in unused if re.search(r"\.encoder\.|\.\d+\.", key)]:
        raise UserError(
            f"{checkpoint.path} has {len(in_encoder)} weights that this model has no place for, such as "
            f"{in_encoder[0]}. Use the model and algorithms settings that it was trained with."
        )
    if unused:
        notice(f"These weights of {checkpoint.path} are not part of this model: {', '.join(unused)}.")
    with torch.no_grad():
        for keys in names.values():
            key = next(key for key in keys if key in stored)
            wanted[key].copy_(_fitted(checkpoint, key, stored[key], wanted[key], tokens))


def load_moments(model: nn.Module, optimizer: Resumable, checkpoint: Checkpoint, tokens: int) -> None:
    """Only the running averages and their step count. The learning rate and the rest stay the recipe's."""
    moments = checkpoint.moments
    for key, parameter in model.named_parameters():
        stored = moments.get(key, {})
        for name in optimizer.moment_names(parameter) if parameter.requires_grad else ():
            if name not in stored:
                raise UserError(f"{checkpoint.path} has no optimizer state for {key}. Pass load_mode=weights.")
            value = torch.as_tensor(stored[name], dtype=torch.float32)
            value = value if name == "step" else _fitted(checkpoint, key, value, parameter, tokens)
            optimizer.state[parameter][name] = value.to(parameter.device)
