"""A checkpoint's tensors into a model and its optimizer. Nothing is left out silently."""

import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.optim.adamw import Resumable

_PER_TOKEN = ("word_embeddings.weight", "predictions.decoder.weight", "predictions.decoder.bias", "predictions.bias")
_DERIVED = ("position_ids", ".alibi")  # Buffers that the model works out for itself.


def _fitted(checkpoint: Checkpoint, key: str, stored: Tensor, like: Tensor, tokens: int) -> Tensor:
    """Returns `stored` in the shape of `like`, where they differ only in the padding of the vocabulary."""
    if stored.shape == like.shape:
        return stored
    if key.endswith(_PER_TOKEN) and stored.shape[1:] == like.shape[1:] and tokens <= len(stored) < tokens + 64:
        return torch.cat([stored[:tokens], stored.new_zeros(len(like) - tokens, *like.shape[1:])])
    raise UserError(
        f"{key} has shape {tuple(stored.shape)} in {checkpoint.path}, but {tuple(like.shape)} in this model. "
        "Set tokenizer_name and model.model_config to what the checkpoint was trained with."
    )


def _named_for(model: PreTrainedModel, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the weights. Google's files have older names for LayerNorm, and a bare encoder's have no prefix."""
    prefix = f"{model.base_model_prefix}."
    renamed = {"gamma": "weight", "beta": "bias"}
    named = {re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: renamed[old[0]], key): stored[key] for key in stored}
    if model.base_model is model:
        return {key.removeprefix(prefix): value for key, value in named.items()}
    if any(key.startswith(prefix) for key in named):
        return named
    return {prefix + key: value for key, value in named.items()}


def _is_head(model: PreTrainedModel, key: str) -> bool:
    if model.base_model is model:
        return key.startswith("pooler.")
    return not key.startswith(f"{model.base_model_prefix}.") or ".pooler." in key


def _is_made_anew(model: PreTrainedModel, key: str) -> bool:
    """Published encoder-decoders leave out what is never trained: a bias of zeros, and sinusoidal positions."""
    module = model.get_submodule(key.rpartition(".")[0])
    if is_sinusoidal := type(module).__name__.endswith("SinusoidalPositionalEmbedding"):
        model._init_weights(module)
    return is_sinusoidal or key == "final_logits_bias"


def _untie_t5(model: PreTrainedModel, stored: dict[str, Tensor]) -> None:
    """transformers 5 ties every T5's output layer, and unties it while loading where the stored one differs."""
    keys = ("lm_head.weight", "shared.weight")
    if not (hasattr(model.config, "scale_decoder_outputs") and stored.keys() >= {*keys}):
        return
    if not torch.equal(*(stored[key] for key in keys)):
        model.lm_head.weight = nn.Parameter(model.shared.weight.detach().clone())
        model.all_tied_weights_keys.pop(keys[0], None)


def load_weights(model: PreTrainedModel, checkpoint: Checkpoint, tokens: int, new_head: bool = False) -> list[str]:
    """`tokens` is the size of the tokenizer. With `new_head`, the head may lack weights, whose names are returned."""
    stored = _named_for(model, checkpoint.weights)
    _untie_t5(model, stored)
    wanted = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}  # A tied parameter has several names, and a file may hold only one of them.
    for key, tensor in wanted.items():
        if not key.endswith(_DERIVED):
            names.setdefault(id(tensor), []).append(key)
    spare = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()  # T5's first files have one too many.
    stored = {key: value for key, value in stored.items() if key in wanted or key not in spare}
    absent = [keys[0] for keys in names.values() if not stored.keys() & keys]
    absent = [key for key in absent if not _is_made_anew(model, key)]
    if missing := [key for key in absent if not (new_head and _is_head(model, key))]:
        raise UserError(
            f"{checkpoint.path} lacks {len(missing)} of this model's weights, such as {missing[0]}. "
            "Use the model and algorithms settings that it was trained with."
        )
    unused = [key for key in stored if key not in wanted and not key.endswith(_DERIVED)]
    if read_metadata(checkpoint.model_config) and not checkpoint.record:  # An export has a spare pooler.
        unused = [key for key in unused if "pooler." not in key]
    if in_encoder := [key for key in unused if re.search(r"\.encoder\.|\.\d+\.", key)]:
        raise UserError(
            f"{checkpoint.path} has {len(in_encoder)} weights that this model has no place for, such as "
            f"{in_encoder[0]}. Use the model and algorithms settings that it was trained with."
        )
    if unused:
        tell = say if new_head else notice
        tell(f"These weights of {checkpoint.path} are not part of this model: {', '.join(unused)}.")
    with torch.no_grad():
        for keys in names.values():
            if found := [key for key in keys if key in stored]:
                _report_untied(checkpoint, found, stored)
                wanted[found[0]].copy_(_fitted(checkpoint, found[0], stored[found[0]], wanted[found[0]], tokens))
    return absent


def _report_untied(checkpoint: Checkpoint, keys: list[str], stored: dict[str, Tensor]) -> None:
    """`keys` are the names of one tied parameter."""
    for key in keys[1:]:
        if not torch.equal(stored[key], stored[keys[0]]):
            notice(
                f"{key} differs from {keys[0]} in {checkpoint.path}, but the config ties them, so it is not used. "
                "To keep both, set tie_word_embeddings to false in the model's config."
            )


def load_extras(further: dict[str, Tensor], checkpoint: Checkpoint, is_wanted: bool, is_required: bool) -> None:
    """Fills an objective's further models, whose weights are `further`. A resume requires all of them."""
    stored = checkpoint.extras if is_wanted else {}
    fitting = [key for key in further if key in stored and stored[key].shape == further[key].shape]
    lacking = [key for key in further if key not in fitting]
    if lacking and is_required:
        raise UserError(
            f"{checkpoint.path} has no {lacking[0]} of the shape that this task needs. "
            "Restore the task and its options, or pass load_mode=weights."
        )
    with torch.no_grad():
        for key in fitting:
            further[key].copy_(stored[key])
    if lacking:
        say(f"not from the checkpoint: {_owners(lacking)}")
    if unused := [key for key in checkpoint.extras if key not in fitting]:
        notice(f"These further models of {checkpoint.path} are not used: {_owners(unused)}.")


def _owners(keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(key.partition(".")[0] for key in keys))


def load_moments(objective: nn.Module, optimizer: Resumable, checkpoint: Checkpoint, tokens: int) -> None:
    """Loads only the running averages and their step count. The learning rate and the rest stay the recipe's."""
    moments = checkpoint.moments
    for key, parameter in objective.named_parameters():
        stored = moments.get(key, {})
        if not stored and checkpoint.record and checkpoint.record.has_frozen:
            continue  # It has not been trained yet.
        for name in optimizer.moment_names(parameter) if parameter.requires_grad else ():
            if name not in stored:
                weight = key.removeprefix("model.")
                raise UserError(f"{checkpoint.path} has no optimizer state for {weight}. Pass load_mode=weights.")
            value = torch.as_tensor(stored[name], dtype=torch.float32)
            value = value if name == "step" else _fitted(checkpoint, key, value, parameter, tokens)
            is_read_by_host = name == "step" and parameter.device.type == "xla"
            optimizer.state[parameter][name] = value if is_read_by_host else value.to(parameter.device)
