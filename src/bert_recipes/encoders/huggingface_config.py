"""The config of any masked-LM architecture of `transformers`, and what differs among those architectures."""

from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    PretrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from bert_recipes.console import notice
from bert_recipes.encoders.interface import Choice, Settings
from bert_recipes.encoders.options import ModelRecipe
from bert_recipes.encoders.versions import COMMON_KEYS, MODERNBERT, for_this_release
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.tokenization.tokenizer import Tokenizer

_DEFAULT_POSITIONS = 512
# These number positions from the padding id plus one.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "ibert", "xmod", "luke")


def first_position(kind: str, pad_id: int) -> int:
    if not any(name in kind for name in _OFFSET_POSITIONS):
        return 0
    return 2 if kind == "mpnet" else pad_id + 1


def longest_input(config: PretrainedConfig) -> int | None:
    """Returns None for a model with no position table."""
    rows = getattr(config, "max_position_embeddings", None)
    return rows and rows - first_position(config.model_type, config.pad_token_id)


def config_class(kind: str) -> type[PretrainedConfig]:
    if kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        hint = suggest(kind, MODEL_FOR_MASKED_LM_MAPPING_NAMES, "types")
        raise UserError(f"transformers has no masked-LM model of type '{kind}'. {hint}")
    return CONFIG_MAPPING[kind]


def _writes_text(kind: str) -> bool:
    return kind in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES


def follow_tokenizer(settings: Settings, tokenizer: Tokenizer) -> None:
    """Gives a new model the tokenizer's special ids, and a position table that allows for its padding id."""
    kind = settings.get("model_type", "bert")
    first, last = tokenizer.prefix[:1], tokenizer.suffix[-1:]
    defaults = config_class(kind)().to_dict()
    ids = {"bos": first, "cls": first, "eos": last, "sep": last, "mask": [tokenizer.mask_id]}
    for role, found in ids.items():
        if found and defaults.get(f"{role}_token_id") is not None:
            settings[f"{role}_token_id"] = found[0]
    if offset := first_position(kind, tokenizer.pad_id):
        earlier = first_position(kind, settings.get("pad_token_id", 1))
        usable = settings.get("max_position_embeddings", _DEFAULT_POSITIONS + earlier) - earlier
        settings["max_position_embeddings"] = usable + offset
        if offset > _DEFAULT_POSITIONS:
            notice(f"{kind} counts positions from the padding id, {tokenizer.pad_id:,}, so that many rows stay unused.")


def checked_config(recipe: ModelRecipe, settings: Settings, stated: Settings) -> PretrainedConfig:
    common = COMMON_KEYS if settings.get("model_type") == MODERNBERT else ()
    if "rope_parameters" in stated:  # It is then no key that transformers 4 has only carried along.
        settings = {**settings, "transformers_version": None}
    settings = for_this_release(settings) | {name: stated[name] for name in common if name in stated}
    kind = settings.pop("model_type", "bert")
    defaults = (CONFIG_MAPPING[kind] if _writes_text(kind) else config_class(kind))()
    if unknown := [name for name in stated if not hasattr(defaults, name) and name not in common]:
        name = unknown[0]
        specific = defaults.to_dict().keys() - PretrainedConfig().to_dict().keys()
        raise UserError(
            f"model.model_config.{name} is not a setting of {kind} models. Set it to null. {suggest(name, specific)}"
        )
    for name, value in recipe.model.model_config.others.items():
        default = getattr(defaults, name, None)
        kinds: Any = (int, float) if type(default) in (int, float) else type(default)
        if None not in (default, value) and not isinstance(value, kinds) and not isinstance(default, tuple):
            raise UserError(f"model.model_config.{name} is {value!r}, but must be of the kind of {default!r}.")
    if kind == "modernbert":  # It would compile parts of itself on a GPU, which nothing here has checked.
        settings["reference_compile"] = stated.get("reference_compile", False)
        settings["sparse_prediction"] = False  # The same is done here, for any architecture.
    try:
        config = type(defaults)(**settings)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"model.model_config does not suit {kind} models: {first_line(error)}.") from None
    if kind != "bert" and (recipe.algorithms.alibi or recipe.algorithms.gated_linear_units):
        raise UserError(f"algorithms.alibi and gated_linear_units work on BERT, not on {kind}. Leave them out.")
    key, limit = "model.model_config.max_position_embeddings", longest_input(config)
    if recipe.algorithms.alibi:
        key, limit = "algorithms.alibi.max_sequence_length", recipe.algorithms.alibi.max_sequence_length
    if limit is not None and recipe.longest > limit:
        raise UserError(
            f"max_seq_len is {recipe.longest}, but the model's position table ends at {limit}. Lower max_seq_len, "
            f"extend a trained model with `bert-recipes adapt MODEL OUT --max_positions {recipe.longest}`, "
            f"train from scratch with a larger {key}, or use mosaic_bert, which has no such limit."
        )
    return config


def attention_for(recipe: ModelRecipe, config: PretrainedConfig) -> Choice:
    """Returns the attention implementation to ask `transformers` for, and why it was chosen."""
    plain = recipe.algorithms.alibi or getattr(config, "position_embedding_type", "absolute") != "absolute"
    classes = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if _writes_text(config.model_type) else MODEL_FOR_MASKED_LM_MAPPING
    if not plain and classes[type(config)]._supports_sdpa:
        return "sdpa", "the fastest that transformers has for this model"
    if recipe.model.attention_backend == "sdpa":
        raise UserError("model.attention_backend=sdpa is unavailable for this model in transformers. Use auto.")
    return "eager", "transformers has no SDPA form of this model's attention"
