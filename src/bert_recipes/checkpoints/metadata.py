"""What this package stores in a model's config, under the key `bert_recipes`.

It goes with the model into its checkpoints and exports. Other people's models have none.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast

if TYPE_CHECKING:
    from transformers import PretrainedConfig

CONFIG_KEY = "bert_recipes"
EXPORT_VERSION = 1


class ModelMetadata(TypedDict, total=False):
    """A key that does not apply to a model is absent."""

    # How the model takes its inputs, and what its outputs mean.
    max_seq_len: int
    task: str  # The `_target_` of a custom task.
    pairs: bool  # Whether a classifier takes pairs of texts.
    reranks: bool  # Whether its one output was trained to rank documents.
    entities: bool  # Whether a tagger's tags mark entities, if their names would mislead.
    unspaced: Literal["characters", "words"]  # What a tagger's tags are for, in a script without spaces.
    affixes: list[str]  # What a tagger parts from a word, as `un-` or `-ing`. Releases before it lack the key.
    max_document_len: int  # The tokens of a text that a classifier reads, in windows. Without it, it reads one window.
    overlap: int  # The tokens that neighbouring windows of a document, or of a question's context, share.
    longest_answer: int
    whole_answer: int  # The tokens of the longest training answer, which some window should always hold.
    split_tokens: dict[str, list[int]]  # The tokens that a context has in parts, with where they part.
    unanswerable: bool
    summarizes: bool
    sentence: dict[str, Any]  # An embedder's pooling and dense layers. An export has them in files instead.
    best_metric: str  # The metric that picks the run's best checkpoint, unless its recipe names one.
    teacher: str  # The identity of a distilled model's teacher.

    # What an export adds.
    format_version: int
    history: list[dict[str, Any]]
    vocabulary: dict[str, Any] | None  # The tokenizer's size and hash, or None if there was no tokenizer.
    trained_as: Literal["mosaic_bert"]  # For our model in ModernBERT's class.
    int8: dict[str, Any]  # What `inference/onnx_runtime.py` needs to run an int8 graph without transformers.
    linear: dict[str, Any]  # The settings of a linear model, which is no encoder.
    files: list[str]
    sha256: dict[str, str]  # Of each file as it was written, which shows whether it has been edited since.


def read_metadata(config: "PretrainedConfig | Mapping[str, Any] | None") -> ModelMetadata:
    """Returns a copy of the metadata in a config, or in the content of a config.json. It is empty if there is none."""
    stored = config.get(CONFIG_KEY, {}) if isinstance(config, Mapping) else getattr(config, CONFIG_KEY, {})
    return cast(ModelMetadata, {**stored})


def write_metadata(config: "PretrainedConfig | dict[str, Any]", metadata: ModelMetadata) -> None:
    """Replaces the metadata in a config, or in the content of a config.json."""
    (config if isinstance(config, dict) else vars(config))[CONFIG_KEY] = {**metadata}
