"""What a recipe and its checkpoint settle between them: the kind of model, the tokenizer and the config."""

from typing import Any

from transformers import AutoConfig, PretrainedConfig

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.sources import phases_of
from bert_recipes.config import overrides
from bert_recipes.config.automatic import as_it_began
from bert_recipes.config.checks import with_model_kind
from bert_recipes.config.merging import merge
from bert_recipes.config.schema import FinetuningRecipe, Recipe
from bert_recipes.config.settings import with_earlier_defaults, without_shipped_architecture
from bert_recipes.config.validation import parse
from bert_recipes.console import notice
from bert_recipes.encoders import modernbert
from bert_recipes.encoders.loading import ENCODERS
from bert_recipes.encoders.options import Alibi, GatedLinearUnits
from bert_recipes.encoders.swaps import adapt_command, refuse_recorded_swap
from bert_recipes.encoders.versions import MODERNBERT
from bert_recipes.errors import UserError, first_line
from bert_recipes.model.configuration import VOCAB_MULTIPLE, padded_vocab_size
from bert_recipes.options import class_name, to_plain, updated
from bert_recipes.paths import path_or_hub_id
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.start import NEW_RUN, Start, changed_keys

_HIGHEST_USUAL_RATE = 1e-4


def fit_to_start(recipe: Recipe, start: Start) -> Recipe:
    """Returns the recipe with what it leaves to its checkpoint: the kind of model, and the architecture."""
    checkpoint, model = start.checkpoint, recipe.model
    named = "hf_bert" if model.model_type or model.use_pretrained else "mosaic_bert"
    kind = modernbert.training_kind(checkpoint) if checkpoint else named
    if isinstance(recipe, FinetuningRecipe):
        _warn_about_source(recipe, start)
        is_stated = overrides.insists_on_model_kind(recipe) if checkpoint else model.name != "auto"
        recipe = _with_surgery_of(checkpoint, recipe) if checkpoint else recipe
        recipe = with_model_kind(recipe, model.name if is_stated else kind)
    elif model.name == "auto":
        recipe = with_model_kind(recipe, kind)
    if checkpoint is None:
        return recipe
    if start.resumed and checkpoint.record:
        recipe = as_it_began(recipe, checkpoint.record.recipe, checkpoint.record.chosen_keys)
        recipe = with_earlier_defaults(recipe, checkpoint.record.recipe)
    _check_same_kind(recipe, start, checkpoint)
    if not checkpoint.model_config:
        return recipe
    return without_shipped_architecture(recipe, ENCODERS[recipe.model.name].completed(dict(checkpoint.model_config)))


def _with_surgery_of(checkpoint: Checkpoint, recipe: FinetuningRecipe) -> FinetuningRecipe:
    """Returns the recipe with the algorithms that have changed the checkpoint's layers."""
    for name, kind in (("alibi", Alibi), ("gated_linear_units", GatedLinearUnits)):
        if name in checkpoint.surgery:
            recipe = updated(recipe, {f"algorithms.{name}": parse(kind, checkpoint.surgery[name])})
        elif getattr(recipe.algorithms, name) and checkpoint.allows_surgery:
            raise UserError(f"{checkpoint.path} was trained without algorithms.{name}. Leave it out.")
    return recipe


def _warn_about_source(recipe: FinetuningRecipe, start: Start) -> None:
    """Warns where Muon has left large weights that a usual rate hardly moves."""
    if start.restarted or recipe.random_init or (source := start.checkpoint) is None:
        return
    is_usual = class_name(recipe.optimizer) == "decoupled_adamw" and recipe.optimizer.lr <= _HIGHEST_USUAL_RATE
    if not is_usual or "optimizer.lr" in recipe.automatic or overrides.insists_on_rate(recipe):
        return
    if any(phase.get("optimizer") == "muon" for phase in phases_of(source)):
        notice(
            f"{source.path} was trained with Muon, and optimizer.lr={recipe.optimizer.lr:g} is likely far too low for "
            "it. Pass optimizer.name=auto optimizer.lr=auto. To keep that rate, state it."
        )


def _convert_modernbert(start: Start, checkpoint: Checkpoint) -> None:
    if (checkpoint.model_config or {}).get("model_type") != MODERNBERT or start.restarted:
        return
    if start.mode != "weights":
        raise UserError(
            f"{checkpoint.path} holds the ModernBERT of transformers, whose optimizer state mosaic_bert cannot use. "
            "Pass load_mode=weights, or model.name=hf_bert."
        )
    modernbert.convert_to_ours(checkpoint)


def _check_same_kind(recipe: Recipe, start: Start, checkpoint: Checkpoint) -> None:
    """Refuses a checkpoint of another kind of model. A ModernBERT of transformers is converted instead."""
    model = recipe.model
    if checkpoint.model_name != model.name:
        _convert_modernbert(start, checkpoint)
    if checkpoint.model_name != model.name:
        raise UserError(
            f"{checkpoint.path} holds a {checkpoint.model_name} model, but model.name is {model.name}. "
            f"Pass model.name={checkpoint.model_name}, or use a recipe for it."
        )
    if checkpoint.record:
        had_alibi = checkpoint.record.recipe["algorithms"]["alibi"] is not None
        if had_alibi != bool(recipe.algorithms.alibi):  # The weights' names are the same, so loading would not notice.
            raise UserError(
                f"{checkpoint.path} was trained {'with' if had_alibi else 'without'} algorithms.alibi. Keep it so."
            )


def _source(recipe: Recipe, start: Start) -> str:
    return start.checkpoint.path if start.checkpoint else str(recipe.model.pretrained_model_name)


def stated_tokenizer(recipe: Recipe, start: Start) -> Tokenizer | None:
    """Returns the tokenizer that the recipe names or the weights were trained with. The two must agree."""
    named = Tokenizer(recipe.tokenizer_name) if recipe.tokenizer_name else None
    checkpoint = start.checkpoint
    trained = checkpoint.tokenizer() if checkpoint else None
    if not checkpoint and recipe.model.use_pretrained:
        try:
            trained = Tokenizer(str(recipe.model.pretrained_model_name))
        except UserError:
            if not named:  # A folder of weights need not have a tokenizer.
                raise
    if named and trained and named.fingerprint != trained.fingerprint:
        raise UserError(
            f"tokenizer_name={named.name} does not match the tokenizer that the weights were trained with "
            f"({trained.name}). To train on it, first move the model there: "
            f"{adapt_command(_source(recipe, start), named.name)}. To keep the model's, leave tokenizer_name unset."
        )
    return named or trained


def _base_settings(recipe: Recipe, start: Start) -> dict[str, Any]:
    if start.checkpoint and start.checkpoint.model_config:
        return dict(start.checkpoint.model_config)
    if not (name := recipe.model.pretrained_model_name):
        return {"model_type": recipe.model.model_type or "bert"}
    try:
        place = path_or_hub_id(name)
        return (
            PretrainedConfig.get_config_dict(place)[0]
            or AutoConfig.from_pretrained(place, trust_remote_code=False).to_dict()
        )
    except (OSError, ValueError, UserError) as error:
        raise UserError(
            f"model.pretrained_model_name '{name}' gives no config: {first_line(error)}. "
            "Name a model on the hub or a folder with a config.json, or leave it unset for BERT-base."
        ) from None


def _may_move(recipe: Recipe, start: Start, insists: bool) -> bool:
    """Returns whether a setting that shapes no weight takes effect. A recipe file for a later phase insists too."""
    return start.mode != "resume" and (insists or overrides.is_written_for_later_phase(recipe))


def _keep_trained_architecture(recipe: Recipe, start: Start, base: dict[str, Any], stated: dict[str, Any]) -> None:
    """Takes out of `stated` what the weights have already settled, or refuses where the user insists on it."""
    checkpoint = start.checkpoint
    where = _source(recipe, start)
    changed = changed_keys(recipe, checkpoint) if checkpoint and start.restarted else {}
    for key in ("model.pretrained_model_name", "model.use_pretrained"):
        if key in changed:
            raise UserError(f"{key} cannot change under a resume from {where}. Restore it. {NEW_RUN}")
    for name in [name for name in stated if "dropout" not in name and name in base]:
        key, value = f"model.model_config.{name}", stated.pop(name)
        if value == base[name] or (name == "vocab_size" and padded_vocab_size(value) == base[name]):
            continue
        if start.restarted and checkpoint and checkpoint.record:
            insists = key in changed
        else:  # A general recipe, pointed at a checkpoint from the command line, takes on its architecture.
            insists = overrides.insists_on_architecture(recipe, key)
        if name in ENCODERS[recipe.model.name].shapeless_settings and _may_move(recipe, start, insists):
            notice(f"{key} changes from {base[name]} in the checkpoint to {value}.")
            stated[name] = value
            continue
        if insists:
            raise UserError(f"{key} is {value}, but {where} has {base[name]}. Set it to that, or to null. {NEW_RUN}")
        notice(f"{key} is {base[name]} as in the checkpoint, not the recipe's {value}.")


def _brings_its_tokenizer(recipe: Recipe, start: Start, tokenizer: Tokenizer) -> bool:
    if start.checkpoint:
        return bool(start.checkpoint.tokenizer_files)
    return recipe.model.use_pretrained and tokenizer.name == recipe.model.pretrained_model_name


def model_config(recipe: Recipe, start: Start, tokenizer: Tokenizer) -> PretrainedConfig:
    model, checkpoint = recipe.model, start.checkpoint
    kind = ENCODERS[model.name]
    base = kind.completed(_base_settings(recipe, start))
    if model.model_type not in (None, base.get("model_type", "bert")):
        where = _source(recipe, start)
        raise UserError(
            f"model.model_type is {model.model_type}, but {where} is of type {base.get('model_type', 'bert')}. "
            "Use a recipe for that, or pass model.model_type=null."
        )
    stated = {name: value for name, value in to_plain(model.model_config).items() if value is not None}
    trained = bool(checkpoint.model_config) if checkpoint else model.use_pretrained
    spare_rows_intended = "vocab_size" in stated or _brings_its_tokenizer(recipe, start, tokenizer)
    if trained and not (checkpoint and checkpoint.record):
        refuse_recorded_swap(base, tokenizer, _source(recipe, start))
    if trained:
        _keep_trained_architecture(recipe, start, base, stated)
    else:
        kind.adapt_to_tokenizer(base, tokenizer)
    settings = merge(base, stated)  # A section such as `rope_parameters` may be stated in part.
    spare_rows = settings["vocab_size"] - tokenizer.size
    if spare_rows < 0 or (spare_rows >= VOCAB_MULTIPLE and not spare_rows_intended):
        raise UserError(
            f"The model's vocab_size is {settings['vocab_size']:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.size:,} tokens. Set tokenizer_name to the model's own, or leave vocab_size unset."
            + (f" To move the model to that tokenizer, run {adapt_command(_source(recipe, start))}." if trained else "")
        )
    width, heads = settings.get("hidden_size", 768), settings.get("num_attention_heads", 12)
    if width % heads and settings.get("model_type", "bert") in ("bert", "mosaic_bert"):
        raise UserError(
            f"model.model_config.hidden_size {width} does not divide among {heads} heads. "
            "Set model.model_config.num_attention_heads to one of its divisors."
        )
    return kind.training_config(recipe, settings, stated, tokenizer)
