"""ModernBERT is one choice of our model's options. This converts its weights and its config, in both directions."""

import re
from typing import Any, Literal

from torch import Tensor
from transformers import ModernBertConfig, PretrainedConfig, PreTrainedModel

from bert_recipes.checkpoints.metadata import CONFIG_KEY, read_metadata, write_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.encoders.huggingface_config import follow_tokenizer
from bert_recipes.encoders.interface import HEADS, Head, Settings
from bert_recipes.encoders.versions import IN_FP32, MODERNBERT, in_common_keys, period_of
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

# Its names of modules, and ours. N stands for a block's number.
_MODULES = {
    "model.embeddings.tok_embeddings": "bert.embeddings.word_embeddings",
    "model.embeddings.norm": "bert.embeddings.LayerNorm",
    "model.layers.N.attn_norm": "bert.encoder.layer.N.attention.norm",
    "model.layers.N.attn.Wqkv": "bert.encoder.layer.N.attention.self.Wqkv",
    "model.layers.N.attn.Wo": "bert.encoder.layer.N.attention.output.dense",
    "model.layers.N.mlp_norm": "bert.encoder.layer.N.mlp.layernorm",
    "model.layers.N.mlp.Wi": "bert.encoder.layer.N.mlp.gated_layers",
    "model.layers.N.mlp.Wo": "bert.encoder.layer.N.mlp.wo",
    "model.final_norm": "bert.encoder.final_norm",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "decoder": "cls.predictions.decoder",
    "classifier": "classifier",
}
_SHARED_SETTINGS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "initializer_range",
    "classifier_pooling",
    "tie_word_embeddings",
    "pad_token_id",
    "id2label",
    "label2id",
    "problem_type",
    CONFIG_KEY,
)
_RENAMED_SETTINGS = {
    "norm_eps": "layer_norm_eps",
    "classifier_activation": "hidden_act",
    "mlp_dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
OUR_OPTIONS = {
    "pre_norm": True,
    "use_bias": False,
    "type_vocab_size": 0,
    "alibi_slopes": [],
    "input_mixing": False,
    "neighbour_mixing": False,
}
# Ours has only these values, which are those of all published ModernBERT models.
ITS_OPTIONS = {
    "hidden_activation": "gelu",
    "decoder_bias": True,
    **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
}


def _renamed(weights: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for key, weight in weights.items():
        module, _, kind = key.rpartition(".")
        number = re.search(r"(?<=\.)\d+(?=\.)", module)
        pattern = module.replace(number[0], "N", 1) if number else module
        name = modules.get(pattern, pattern)
        renamed[f"{name.replace('.N.', f'.{number[0]}.') if number else name}.{kind}"] = weight
    return renamed


def _with_defaults(stored: Settings) -> Settings:
    return {**in_common_keys(ModernBertConfig().to_dict()), **in_common_keys(stored)}


def _lacking(config: Settings) -> str | None:
    """Returns a setting that our model has nothing for, if there is one."""
    if "rope_parameters" in config:
        return "scaled RoPE"
    return next((f"{name}={config[name]}" for name, value in ITS_OPTIONS.items() if config[name] != value), None)


def training_kind(checkpoint: Checkpoint) -> Literal["mosaic_bert", "hf_bert"]:
    """Returns the `model.name` that goes on from a source. Our model's export trains as ours again, which is faster."""
    stored = checkpoint.model_config or {}
    is_our_export = checkpoint.folder and read_metadata(stored).get("trained_as") == "mosaic_bert"
    return "mosaic_bert" if is_our_export and not _lacking(_with_defaults(stored)) else checkpoint.model_name


def _our_settings(stored: Settings, path: str) -> Settings:
    config = _with_defaults(stored)
    if setting := _lacking(config):
        raise UserError(f"{path} has {setting}, which mosaic_bert has not. Use model.name=hf_bert.")
    layers, period = range(config["num_hidden_layers"]), config["global_attn_every_n_layers"]
    kinds = config.get("layer_types")
    is_global = [kinds[layer] == "full_attention" if kinds else layer % period == 0 for layer in layers]
    return {
        "model_type": "mosaic_bert",
        **{name: config[name] for name in ("vocab_size", "classifier_dropout", *_SHARED_SETTINGS) if name in config},
        "architectures": [name.replace("ModernBert", "MosaicBert") for name in config.get("architectures") or []],
        **{ours: config[its] for its, ours in _RENAMED_SETTINGS.items()},
        **OUR_OPTIONS,
        "classifier_transform": True,
        "layer_windows": [0 if sees_all else config["local_attention"] // 2 for sees_all in is_global],
        "rope_theta": config["global_rope_theta"],
        "local_rope_theta": None if all(is_global) else config["local_rope_theta"],
    }


def convert_to_ours(checkpoint: Checkpoint) -> None:
    """Turns a ModernBERT checkpoint into one of `mosaic_bert`, in place. Its identity stays what it was."""
    stored = checkpoint.model_config or {}
    checkpoint.model_config = _our_settings(stored, checkpoint.path)
    bare = {its.removeprefix("model."): ours for its, ours in _MODULES.items()}  # An encoder with no head has these.
    is_span_head = HEADS["answer"].suffix in str(stored.get("architectures"))
    head = {"classifier": "qa_outputs"} if is_span_head else {}
    checkpoint.weights = _renamed(checkpoint.weights, {**bare, **_MODULES, **head})
    checkpoint.model_name = "mosaic_bert"


def stock_settings(config: PretrainedConfig, head: Head) -> Settings | None:
    """Returns None where the options are not ModernBERT's."""
    has_other_head = head.name not in ("fill-mask", "embed") and not config.classifier_transform
    if has_other_head or any(getattr(config, name) != value for name, value in OUR_OPTIONS.items()):
        return None
    windows = [config.window_of(layer) for layer in range(config.num_hidden_layers)]
    period = period_of([window == 0 for window in windows])
    if period is None or len({*windows} - {0}) > 1:
        return None
    dropout = config.hidden_dropout_prob
    classifier_dropout = getattr(config, "classifier_dropout", None)
    settings: dict[str, Any] = {name: getattr(config, name) for name in _SHARED_SETTINGS if hasattr(config, name)}
    return settings | {
        **{its: getattr(config, ours) for its, ours in _RENAMED_SETTINGS.items()},
        "vocab_size": config.real_vocab_size or config.vocab_size,
        "embedding_dropout": dropout,
        "classifier_dropout": dropout if classifier_dropout is None else classifier_dropout,
        "global_attn_every_n_layers": period,
        "local_attention": 2 * max(windows) or 128,
        "global_rope_theta": config.rope_theta,
        "local_rope_theta": config.local_rope_theta or config.rope_theta,
    }


def stock_model(model: PreTrainedModel, head: Head, tokenizer: Tokenizer | None) -> PreTrainedModel | None:
    """Returns our model as the ModernBERT class of `transformers`, or None if it is no ModernBERT."""
    if (settings := stock_settings(model.config, head)) is None:
        return None
    if tokenizer:
        settings["model_type"] = MODERNBERT
        follow_tokenizer(settings, tokenizer)
        del settings["model_type"]
    write_metadata(settings, {**read_metadata(settings), "trained_as": "mosaic_bert"})
    stock = head.auto_class.from_config(ModernBertConfig(**settings), **IN_FP32)
    prefix = "bert." if model.base_model is model else ""
    ours = {prefix + key.replace("qa_outputs", "classifier"): value for key, value in model.state_dict().items()}
    weights = _renamed(ours, {ours: its for its, ours in _MODULES.items()})
    if prefix:
        weights = {key.removeprefix("model."): value for key, value in weights.items()}
    # The slice drops the rows that only pad the vocabulary.
    stock.load_state_dict({key: weights[key][: len(like)] for key, like in stock.state_dict().items()})
    return stock.eval()
