"""The keys of a recipe's `model` that suit only one kind of model."""

import difflib
from typing import Literal

from bert_recipes.config.parsing import all_keys, unknown_key
from bert_recipes.config.schema import ModelConfig, Recipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError

_NEEDS_PRETRAINED = (
    "model.use_pretrained needs model.name=hf_bert and a model.pretrained_model_name. "
    "To start mosaic_bert from weights, pass load_path=CHECKPOINT load_mode=weights."
)


def _check_config_keys(recipe: Recipe, is_any_architecture: bool) -> None:
    """Other architectures' keys are checked later, against transformers. A slip in a common key need not wait."""
    common = [*all_keys(ModelConfig)]
    for name in recipe.model.model_config.others:
        if not is_any_architecture or difflib.get_close_matches(name, common, cutoff=0.92):
            raise unknown_key("model.model_config.", name, common)


def _resolve_hf_bert(recipe: Recipe) -> None:
    model = recipe.model
    _check_config_keys(recipe, bool(model.model_type or model.pretrained_model_name or recipe.load_path))
    if model.use_pretrained and not model.pretrained_model_name:
        raise UserError(_NEEDS_PRETRAINED)
    for name, unavailable in (("attention_backend", ("varlen", "flash", "flex")), ("compile", (True,))):
        if (value := getattr(model, name)) in unavailable:
            raise UserError(f"model.{name}={value} is unavailable for hf_bert. Use auto, or mosaic_bert.")
    if alibi := recipe.algorithms.alibi:
        pieces = 1 / alibi.train_sequence_length_scaling
        if abs(pieces - round(pieces)) > 1e-6:
            raise UserError("algorithms.alibi.train_sequence_length_scaling must be 1, 0.5, 0.25 or another 1/n.")


def _resolve_mosaic_bert(recipe: Recipe) -> None:
    model = recipe.model
    _check_config_keys(recipe, is_any_architecture=False)
    if model.model_type:
        raise UserError("model.model_type is for transformers' architectures. Add model.name=hf_bert, or leave it out.")
    if not model.sparse_head:
        notice("model.sparse_head=false has no effect: mosaic_bert's head always runs on masked positions only.")
    if model.use_pretrained:
        raise UserError(_NEEDS_PRETRAINED)
    for name in ("alibi", "gated_linear_units", "low_precision_layernorm"):
        if getattr(recipe.algorithms, name):
            notice(f"algorithms.{name} has no effect: mosaic_bert has it built in.")
            setattr(recipe.algorithms, name, None)
    for name in ("max_position_embeddings", "position_embedding_type"):
        if getattr(model.model_config, name):
            notice(f"model.model_config.{name} has no effect: mosaic_bert has no position table.")
            setattr(model.model_config, name, None)


def resolve_model(recipe: Recipe, stored_kind: Literal["mosaic_bert", "hf_bert"] | None = None) -> None:
    """`stored_kind` is that of the model that the run starts from, if there is one."""
    model = recipe.model
    if model.name == "auto":
        model.name = stored_kind or ("hf_bert" if model.model_type or model.use_pretrained else "mosaic_bert")
    {"mosaic_bert": _resolve_mosaic_bert, "hf_bert": _resolve_hf_bert}[model.name](recipe)
