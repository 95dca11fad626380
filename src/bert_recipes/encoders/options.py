"""A recipe's `model` and `algorithms`, and which of their keys suit each kind of model."""

import difflib
from dataclasses import dataclass, field
from typing import Literal, Protocol

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.optim.options import GradientClipping
from bert_recipes.options import (
    BelowOne,
    Count,
    Extensible,
    Natural,
    NonNegative,
    Options,
    Positive,
    UpToOne,
    all_keys,
    unknown_key,
)

_NEEDS_PRETRAINED = (
    "model.use_pretrained needs model.name=hf_bert and a model.pretrained_model_name. "
    "To start mosaic_bert from weights, pass load_path=CHECKPOINT load_mode=weights."
)


@dataclass
class ModelConfig(Extensible):
    """Unset keys come from the checkpoint, else from `pretrained_model_name`, else from BERT-base.

    For `hf_bert`, any other key of the `model_type`'s config class works too.
    """

    vocab_size: Count | None = None
    """Unset, it is the tokenizer's."""
    hidden_size: Count | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    intermediate_size: Count | None = None
    hidden_act: Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"] | None = None
    hidden_dropout_prob: BelowOne | None = None
    attention_probs_dropout_prob: BelowOne | None = None
    max_position_embeddings: Count | None = None
    """For `hf_bert`"""
    position_embedding_type: Literal["absolute", "relative_key", "relative_key_query"] | None = None
    """For `hf_bert`"""
    type_vocab_size: Natural | None = None
    """The rows of segment embeddings"""
    initializer_range: Positive | None = None
    layer_norm_eps: Positive | None = None
    classifier_dropout: BelowOne | None = None
    tie_word_embeddings: bool | None = None
    pre_norm: bool | None = None
    """Normalize each layer's input and the last output. This key and those below are for `mosaic_bert`."""
    use_bias: bool | None = None
    """Biases in linear layers and norms. The decoder and the classifiers always have one."""
    rope_theta: Positive | None = None
    """The base of rotary position embeddings (RoPE)"""
    local_rope_theta: Positive | None = None
    """RoPE's base in the layers that have a window. Without a window, set it to `null`."""
    alibi_slopes: list[NonNegative] | None = None
    """One slope for each head, or the first and last of a geometric series. `[]` turns ALiBi off."""
    layer_windows: list[Natural] | None = None
    """How many tokens to each side a layer sees, or 0 for all. The list repeats over the layers."""
    input_mixing: bool | None = None
    """After the embeddings, each token adds a linear map of each of its two neighbours."""
    neighbour_mixing: bool | None = None
    """Before each attention, each token adds its two neighbours, with a weight for each channel."""
    classifier_pooling: Literal["cls", "mean"] | None = None
    """What stands for a whole text in fine-tuning"""
    classifier_transform: bool | None = None
    """Fine-tuning keeps the masked-LM head's dense layer, in place of a new pooler."""


@dataclass
class Model(Options):
    name: Literal["mosaic_bert", "hf_bert", "auto"] = "mosaic_bert"
    """`hf_bert` is any masked-LM model of `transformers`. `auto` takes the kind that `load_path` holds."""
    model_type: str | None = None
    """For `hf_bert`: the architecture, such as `roberta`. Unset, it is `bert`."""
    pretrained_model_name: str | None = None
    """A hub id or a folder whose config is the starting point"""
    use_pretrained: bool = False
    """For `hf_bert`: load that model's weights and tokenizer too"""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory"""
    sparse_head: bool = True
    """For `hf_bert`: run the masked-LM head on masked positions only"""
    attention_backend: Literal["auto", "varlen", "flash", "flex", "sdpa"] = "auto"
    """`auto` takes the first that runs and passes its check."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the blocks of `mosaic_bert`. `auto` does so on a GPU."""
    model_config: ModelConfig = field(default_factory=ModelConfig)


@dataclass
class Alibi(Options):
    max_sequence_length: Count
    train_sequence_length_scaling: UpToOne = 0.25


@dataclass
class GatedLinearUnits(Options):
    gated_layer_bias: bool = False
    non_gated_layer_bias: bool = False


@dataclass
class Algorithms(Extensible):
    """Composer's algorithms. All but `gradient_clipping` are for `hf_bert`."""

    gradient_clipping: GradientClipping | None = None
    alibi: Alibi | None = None
    gated_linear_units: GatedLinearUnits | None = None
    low_precision_layernorm: Options | None = None


class ModelRecipe(Protocol):
    """The part of a recipe that an encoder is built from."""

    model: Model
    algorithms: Algorithms
    load_path: str | None
    device_train_microbatch_size: int | Literal["auto"]

    @property
    def training_length(self) -> int: ...

    @property
    def longest(self) -> int: ...


def check_model_keys(recipe: ModelRecipe) -> list[str]:
    """Refuses the keys that this kind of model cannot follow, and returns those that have no effect on it."""
    model = recipe.model
    if model.name == "hf_bert":
        _check_hf_bert(recipe)
        return []
    _check_config_keys(model.model_config, is_any_architecture=False)
    if model.model_type:
        raise UserError("model.model_type is for transformers' architectures. Add model.name=hf_bert, or leave it out.")
    if not model.sparse_head:
        notice("model.sparse_head=false has no effect: mosaic_bert's head always runs on masked positions only.")
    if model.use_pretrained:
        raise UserError(_NEEDS_PRETRAINED)
    idle = {}
    for name in ("alibi", "gated_linear_units", "low_precision_layernorm"):
        if getattr(recipe.algorithms, name):
            idle[f"algorithms.{name}"] = "mosaic_bert has it built in"
    for name in ("max_position_embeddings", "position_embedding_type"):
        if getattr(model.model_config, name):
            idle[f"model.model_config.{name}"] = "mosaic_bert has no position table"
    for key, reason in idle.items():
        notice(f"{key} has no effect: {reason}.")
    return [*idle]


def _check_hf_bert(recipe: ModelRecipe) -> None:
    model = recipe.model
    _check_config_keys(model.model_config, bool(model.model_type or model.pretrained_model_name or recipe.load_path))
    if model.use_pretrained and not model.pretrained_model_name:
        raise UserError(_NEEDS_PRETRAINED)
    for name, unavailable in (("attention_backend", ("varlen", "flash", "flex")), ("compile", (True,))):
        if (value := getattr(model, name)) in unavailable:
            raise UserError(f"model.{name}={value} is unavailable for hf_bert. Use auto, or mosaic_bert.")
    if alibi := recipe.algorithms.alibi:
        pieces = 1 / alibi.train_sequence_length_scaling
        if abs(pieces - round(pieces)) > 1e-6:
            raise UserError("algorithms.alibi.train_sequence_length_scaling must be 1, 0.5, 0.25 or another 1/n.")


def _check_config_keys(config: ModelConfig, is_any_architecture: bool) -> None:
    """Refuses a slip in a common key. Other architectures' keys are checked later, against transformers."""
    common = [*all_keys(ModelConfig)]
    for name in config.others:
        if not is_any_architecture or difflib.get_close_matches(name, common, cutoff=0.92):
            raise unknown_key("model.model_config.", name, common)
