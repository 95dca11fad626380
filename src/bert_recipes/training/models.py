"""The tokenizer, the config and the model that a recipe and its checkpoint call for."""

import pickle
from typing import Any

import torch
from composer import functional as surgery
from composer.core import Precision
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForMaskedLM, BertConfig, PretrainedConfig

from bert_recipes.config import schema
from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import DEFAULT_TOKENIZER, Recipe
from bert_recipes.console import notice
from bert_recipes.corpus.tokenizer import Tokenizer
from bert_recipes.data.locate import Corpus
from bert_recipes.errors import UserError, first_line
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.model.configuration import VOCAB_MULTIPLE, padded_vocab_size
from bert_recipes.training.start import NEW_RUN, Start, changed_keys

# Everything else in `model_config` is fixed once a model has weights.
_ADJUSTABLE = ("hidden_dropout_prob", "attention_probs_dropout_prob")
# These number positions from the padding id plus one.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


def choose_tokenizer(recipe: Recipe, start: Start) -> Tokenizer:
    """The one that the weights were trained with, else the recipe's, else the corpus's, else BERT's."""
    named = Tokenizer(recipe.tokenizer_name) if recipe.tokenizer_name else None
    checkpoint, trained = start.checkpoint, None
    if checkpoint and checkpoint.tokenizer_files:
        name = checkpoint.record.tokenizer_name if checkpoint.record else f"the one in {checkpoint.path}"
        trained = Tokenizer.from_files(name, checkpoint.tokenizer_files)
    elif not checkpoint and recipe.model.use_pretrained:
        try:
            trained = Tokenizer(str(recipe.model.pretrained_model_name))
        except UserError:
            if not named:  # A folder of weights need not have a tokenizer.
                raise
    if named and trained and named.fingerprint != trained.fingerprint:
        raise UserError(
            f"tokenizer_name={named.name} does not match the tokenizer that the weights were trained with "
            f"({trained.name}). Leave tokenizer_name unset."
        )
    dataset = recipe.train_loader.dataset
    sources: list[schema.Source] = [*dataset.streams.values()] or [dataset]
    stored = (Corpus(source).tokenizer() for source in sources)
    return named or trained or next(filter(None, stored), None) or Tokenizer(DEFAULT_TOKENIZER)


def _base_settings(recipe: Recipe, start: Start) -> dict[str, Any]:
    if start.checkpoint and start.checkpoint.model_config:
        return dict(start.checkpoint.model_config)
    if not (name := recipe.model.pretrained_model_name):
        return {"model_type": "bert"}
    try:
        return (
            PretrainedConfig.get_config_dict(name)[0]
            or AutoConfig.from_pretrained(name, trust_remote_code=False).to_dict()
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.pretrained_model_name '{name}' gives no config: {first_line(error)}. "
            "Name a model on the hub or a folder with a config.json, or leave it unset for BERT-base."
        ) from None


def _keep_trained_architecture(recipe: Recipe, start: Start, base: dict[str, Any], stated: dict[str, Any]) -> None:
    """Takes out of `stated` what the weights have already settled, or refuses where the user insists on it."""
    checkpoint = start.checkpoint
    where = checkpoint.path if checkpoint else recipe.model.pretrained_model_name
    changed = changed_keys(recipe, checkpoint) if checkpoint and start.restarted else {}
    for key in ("model.pretrained_model_name", "model.use_pretrained"):
        if key in changed:
            raise UserError(f"{key} cannot change under a resume from {where}. Restore it. {NEW_RUN}")
    for name in [name for name in stated if name not in _ADJUSTABLE and name in base]:
        key, value = f"model.model_config.{name}", stated.pop(name)
        if value == base[name] or (name == "vocab_size" and padded_vocab_size(value) == base[name]):
            continue
        if start.restarted and checkpoint and checkpoint.record:
            insists = key in changed
        else:  # A general recipe, pointed at a checkpoint from the command line, takes on its architecture.
            insists = key in recipe.overridden or "load_path" not in recipe.overridden
        if insists:
            raise UserError(f"{key} is {value}, but {where} has {base[name]}. Set it to that, or to null. {NEW_RUN}")
        notice(f"{key} is {base[name]} as in the checkpoint, not the recipe's {value}.")


def model_config(recipe: Recipe, start: Start, tokenizer: Tokenizer) -> PretrainedConfig:
    model, checkpoint = recipe.model, start.checkpoint
    if checkpoint and checkpoint.model_name != model.name:
        raise UserError(
            f"{checkpoint.path} holds a {checkpoint.model_name} model, but model.name is {model.name}. "
            f"Pass model.name={checkpoint.model_name}, or use a recipe for it."
        )
    if checkpoint and checkpoint.record:
        had_alibi = checkpoint.record.recipe["algorithms"]["alibi"] is not None
        if had_alibi != bool(recipe.algorithms.alibi):  # The weights' names are the same, so loading would not notice.
            raise UserError(
                f"{checkpoint.path} was trained {'with' if had_alibi else 'without'} algorithms.alibi. Keep it so."
            )
    base = _base_settings(recipe, start)
    stated = {name: value for name, value in to_plain(model.model_config).items() if value is not None}
    trained = bool(checkpoint.model_config) if checkpoint else model.use_pretrained
    spare_rows_intended = "vocab_size" in stated or bool(checkpoint and checkpoint.record)
    if trained:
        _keep_trained_architecture(recipe, start, base, stated)
    else:
        base.update(vocab_size=tokenizer.size, pad_token_id=tokenizer.pad_id)
    settings = {**base, **stated}
    spare_rows = settings["vocab_size"] - tokenizer.size
    if spare_rows < 0 or (spare_rows >= VOCAB_MULTIPLE and not spare_rows_intended):
        raise UserError(
            f"The model's vocab_size is {settings['vocab_size']:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.size:,} tokens. Set tokenizer_name to the model's own, or leave vocab_size unset."
        )
    width, heads = settings.get("hidden_size", 768), settings.get("num_attention_heads", 12)
    if width % heads:
        raise UserError(
            f"model.model_config.hidden_size {width} does not divide among {heads} heads. "
            "Set model.model_config.num_attention_heads to one of its divisors."
        )
    if model.name == "hf_bert":
        return _baseline_config(recipe, settings, stated)
    if settings.get("hidden_act", "gelu") != "gelu":
        notice("hidden_act applies to the masked-LM head only: as in the original, the blocks gate with GELU.")
    known = {name: settings[name] for name in (*to_plain(model.model_config), "pad_token_id") if name in settings}
    known["vocab_size"] = padded_vocab_size(known["vocab_size"])
    return MosaicBertConfig(**known, real_vocab_size=tokenizer.size)


def _baseline_config(recipe: Recipe, settings: dict[str, Any], stated: dict[str, Any]) -> PretrainedConfig:
    kind = settings.pop("model_type", "bert")
    try:
        config = BertConfig(**settings) if kind == "bert" else AutoConfig.for_model(kind, **settings)
        MODEL_FOR_MASKED_LM_MAPPING[type(config)]
    except (ValueError, KeyError):
        raise UserError(f"transformers has no masked-LM model of type '{kind}'. Name a BERT-like model.") from None
    if foreign := [name for name in stated if not hasattr(type(config)(), name)]:
        raise UserError(f"model.model_config.{foreign[0]} is not a setting of {kind} models. Leave it out.")
    if kind != "bert" and (recipe.algorithms.alibi or recipe.algorithms.gated_linear_units):
        raise UserError(f"algorithms.alibi and gated_linear_units work on BERT, not on {kind}. Leave them out.")
    key, limit = "model.model_config.max_position_embeddings", config.max_position_embeddings
    limit -= config.pad_token_id + 1 if kind in _OFFSET_POSITIONS else 0
    if recipe.algorithms.alibi:
        key, limit = "algorithms.alibi.max_sequence_length", recipe.algorithms.alibi.max_sequence_length
    for loader in filter(None, (recipe.train_loader, recipe.eval_loader)):
        if (length := loader.dataset.max_seq_len or 0) > limit:
            raise UserError(
                f"max_seq_len is {length}, but the model's position table ends at {limit}. Lower max_seq_len, "
                f"train from scratch with a larger {key}, or use mosaic_bert, which has no such limit."
            )
    return config


def build_model(recipe: Recipe, config: PretrainedConfig, start: Start, precision: str) -> Any:
    """On the CPU, with random or `use_pretrained` weights."""
    if recipe.model.name == "mosaic_bert":
        model = MosaicBertForMaskedLM(config)
    else:
        model = _build_baseline(recipe, config, pretrained=recipe.model.use_pretrained and not start.checkpoint)
        if config.model_type == "bert" and config.position_embedding_type != "absolute":
            # It is never used, and DistributedDataParallel would wait for its gradient.
            model.bert.embeddings.position_embeddings.requires_grad_(False)
        # Composer would apply these after the optimizer is built and the checkpoint is read, which is too late here.
        algorithms = recipe.algorithms
        if algorithms.alibi:
            surgery.apply_alibi(model, algorithms.alibi.max_sequence_length)
        if algorithms.gated_linear_units:
            surgery.apply_gated_linear_units(model, None, **to_plain(algorithms.gated_linear_units))
        if algorithms.low_precision_layernorm:
            surgery.apply_low_precision_layernorm(model, Precision(precision))
    if recipe.model.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{config.model_type} models have no gradient checkpointing. Switch that setting off.")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def baseline_attention(recipe: Recipe, config: PretrainedConfig) -> tuple[str, str]:
    """The `transformers` attention implementation, and the reason."""
    plain = recipe.algorithms.alibi or getattr(config, "position_embedding_type", "absolute") != "absolute"
    if not plain and MODEL_FOR_MASKED_LM_MAPPING[type(config)]._supports_sdpa:
        return "sdpa", "the fastest that transformers has for this model"
    if recipe.model.attention_backend == "sdpa":
        raise UserError("model.attention_backend=sdpa is unavailable for this model in transformers. Use auto.")
    return "eager", "transformers has no SDPA form of this model's attention"


def _build_baseline(recipe: Recipe, config: PretrainedConfig, pretrained: bool) -> Any:
    attention = baseline_attention(recipe, config)[0]
    options = {"attn_implementation": attention, "torch_dtype": torch.float32, "trust_remote_code": False}
    if not pretrained:
        return AutoModelForMaskedLM.from_config(config, **options)
    name = recipe.model.pretrained_model_name
    try:
        model, report = AutoModelForMaskedLM.from_pretrained(name, config=config, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise UserError(f"The weights of {name} cannot be loaded: {first_line(error)}. Check the name.") from None
    missing = report["missing_keys"]
    if any(key.startswith(model.base_model_prefix + ".") for key in missing):
        raise UserError(f"{name} lacks encoder weights, such as {sorted(missing)[0]}. For MosaicBERT, use load_path.")
    if missing:
        notice(f"{name} has no masked-LM head, so these start from random values: {', '.join(sorted(missing))}.")
    return model
