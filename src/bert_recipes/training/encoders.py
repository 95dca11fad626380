"""Any masked-LM architecture of `transformers`: its config, and the model."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from composer import functional as surgery
from composer.core import Precision
from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from bert_recipes.checkpoints.architectures import Head, apply_surgery, first_position, longest_input
from bert_recipes.checkpoints.versions import IN_FP32
from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line, suggest
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.objective import logits_at

_LONGEST_USUAL = 512


def config_class(kind: str) -> Any:
    if kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        hint = suggest(kind, MODEL_FOR_MASKED_LM_MAPPING_NAMES, "types")
        raise UserError(f"transformers has no masked-LM model of type '{kind}'. {hint}")
    return CONFIG_MAPPING[kind]


def follow_tokenizer(settings: dict[str, Any], tokenizer: Tokenizer) -> None:
    """For a model that starts from random weights."""
    kind, first, last = settings.get("model_type", "bert"), tokenizer.prefix[:1], tokenizer.suffix[-1:]
    defaults = config_class(kind)().to_dict()
    ids = {"bos": first, "cls": first, "eos": last, "sep": last, "mask": [tokenizer.mask_id]}
    for role, found in ids.items():
        if found and defaults.get(f"{role}_token_id") is not None:
            settings[f"{role}_token_id"] = found[0]
    if offset := first_position(kind, tokenizer.pad_id):
        earlier = first_position(kind, settings.get("pad_token_id", 1))
        usable = settings.get("max_position_embeddings", _LONGEST_USUAL + earlier) - earlier
        settings["max_position_embeddings"] = usable + offset
        if offset > _LONGEST_USUAL:
            notice(f"{kind} counts positions from the padding id, {tokenizer.pad_id:,}, so that many rows stay unused.")


def encoder_config(recipe: Recipe, settings: dict[str, Any], stated: dict[str, Any]) -> PretrainedConfig:
    kind = settings.pop("model_type", "bert")
    defaults = config_class(kind)()
    for name in (name for name in stated if not hasattr(defaults, name)):
        own = defaults.to_dict().keys() - PretrainedConfig().to_dict().keys()
        raise UserError(
            f"model.model_config.{name} is not a setting of {kind} models. Set it to null. {suggest(name, own)}"
        )
    for name, value in recipe.model.model_config.others.items():
        usual = getattr(defaults, name, None)
        kinds: Any = (int, float) if type(usual) in (int, float) else type(usual)
        if None not in (usual, value) and not isinstance(value, kinds) and not isinstance(usual, tuple):
            raise UserError(f"model.model_config.{name} is {value!r}, but must be of the kind of {usual!r}.")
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
            f"train from scratch with a larger {key}, or use mosaic_bert, which has no such limit."
        )
    return config


def build_encoder(recipe: Recipe, config: PretrainedConfig, head: Head, pretrained: bool, precision: str) -> Any:
    model = _load_or_initialise(recipe, config, head, pretrained)
    # Composer would apply these after the optimizer is built and the checkpoint is read, which is too late here.
    apply_surgery(model, to_plain(recipe.algorithms))
    if recipe.algorithms.low_precision_layernorm and precision == "fp32":
        notice("algorithms.low_precision_layernorm has no effect: LayerNorm runs in fp32 on a CPU, and under fp32.")
    elif recipe.algorithms.low_precision_layernorm:
        surgery.apply_low_precision_layernorm(model, Precision(precision))
    return model


@contextlib.contextmanager
def keeping_attention(model: Any) -> Iterator[None]:
    """BigBird drops its sparse attention for good when it meets a short input."""
    attention_type = getattr(model.base_model, "attention_type", None)
    yield
    if attention_type and hasattr(model.base_model, "set_attention_type"):
        model.base_model.set_attention_type(attention_type)


def freeze_unreached(model: Any, run: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What the loss does not reach, DistributedDataParallel would wait for. Gives what `run` gave."""
    try:
        with keeping_attention(model):
            output = run()
        output.sum().backward()
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        kind = model.config.model_type
        raise UserError(f"This {kind} model does not run: {first_line(error)}. Check model.model_config.") from None
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None).grad = None
    return output


def try_out(model: Any, token_ids: list[int], sparse: bool) -> bool:
    """Whether the head is to run on masked positions only, which it can if that gives the same logits."""
    ids, places = torch.tensor([token_ids, token_ids[::-1]]), torch.tensor([1, len(token_ids) + 2])
    inputs, kind = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, model.config.model_type
    whole = freeze_unreached(model, lambda: logits_at(model.eval(), inputs, places, sparse=False))
    if sparse:
        try:
            with keeping_attention(model), torch.no_grad():
                torch.testing.assert_close(logits_at(model, inputs, places, sparse=True), whole, rtol=1e-3, atol=1e-3)
        except Exception:  # Each architecture that cannot has its own way to fail.
            notice(f"The head of {kind} models cannot run on masked positions alone, so it runs on all.")
            sparse = False
    model.train()
    return sparse


def baseline_attention(recipe: Recipe, config: PretrainedConfig) -> tuple[str, str]:
    """The `transformers` attention implementation, and the reason."""
    plain = recipe.algorithms.alibi or getattr(config, "position_embedding_type", "absolute") != "absolute"
    if not plain and MODEL_FOR_MASKED_LM_MAPPING[type(config)]._supports_sdpa:
        return "sdpa", "the fastest that transformers has for this model"
    if recipe.model.attention_backend == "sdpa":
        raise UserError("model.attention_backend=sdpa is unavailable for this model in transformers. Use auto.")
    return "eager", "transformers has no SDPA form of this model's attention"


def _load_or_initialise(recipe: Recipe, config: PretrainedConfig, head: Head, pretrained: bool) -> Any:
    attention = baseline_attention(recipe, config)[0]
    options = {"attn_implementation": attention, "trust_remote_code": False, **IN_FP32}
    if not pretrained:
        try:
            return head.auto.from_config(config, **options)
        except (ValueError, KeyError, TypeError, ImportError, ZeroDivisionError, RuntimeError) as error:
            raise UserError(f"The model cannot be built: {first_line(error)}. Check model.model_config.") from None
    name = recipe.model.pretrained_model_name
    try:
        model, report = head.auto.from_pretrained(name, config=config, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise UserError(f"The weights of {name} cannot be loaded: {first_line(error)}. Check the name.") from None
    missing = report["missing_keys"]
    if any(key.startswith(model.base_model_prefix + ".") for key in missing):
        raise UserError(f"{name} lacks encoder weights, such as {sorted(missing)[0]}. For MosaicBERT, use load_path.")
    if missing:
        notice(f"{name} has no masked-LM head, so these start from random values: {', '.join(sorted(missing))}.")
    return model
