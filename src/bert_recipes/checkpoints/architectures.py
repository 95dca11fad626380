"""The heads that a model can have, and what differs among the architectures of `transformers`."""

from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PretrainedConfig

from bert_recipes import model as mosaic
from bert_recipes.checkpoints.versions import IS_VERSION_5
from bert_recipes.errors import UserError

# These number positions from the padding id plus one.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "ibert", "xmod", "luke")


@dataclass(frozen=True)
class Head:
    task: str
    suffix: str  # Of its classes' names.
    pipeline: str

    @property
    def auto(self) -> Any:
        return getattr(transformers, f"AutoModel{self.suffix}")

    @property
    def mosaic(self) -> Any:
        return getattr(mosaic, f"MosaicBert{self.suffix or 'Model'}")


HEADS = {
    head.task: head
    for head in (
        Head("embed", "", "feature-extraction"),
        Head("fill-mask", "ForMaskedLM", "fill-mask"),
        Head("classify", "ForSequenceClassification", "text-classification"),
        Head("tag", "ForTokenClassification", "token-classification"),
        Head("answer", "ForQuestionAnswering", "question-answering"),
    )
}


def first_position(kind: str, pad_id: int) -> int:
    return (1 if kind == "mpnet" else pad_id) + 1 if any(name in kind for name in _OFFSET_POSITIONS) else 0


def longest_input(config: PretrainedConfig) -> int | None:
    """None for a model with no position table."""
    rows = getattr(config, "max_position_embeddings", None)
    return rows and rows - first_position(config.model_type, config.pad_token_id)


def _check_positions(model: Any, has_alibi: bool) -> None:
    """Refuses the two kinds of position that transformers 5 no longer serves. It would pass over the second."""
    fix = "Use model.name=mosaic_bert, which has ALiBi built in, or run `make install STACK=locked`."
    if has_alibi:
        raise UserError(f"Composer's algorithms.alibi does not work under transformers 5. {fix}")
    kind = str(getattr(model.config, "position_embedding_type", None))
    if kind.startswith("relative_key") and not any("distance_embedding" in name for name in model.state_dict()):
        raise UserError(f"This model has position_embedding_type={kind}, which transformers 5 has dropped. {fix}")


def apply_surgery(model: Any, algorithms: dict[str, Any]) -> None:
    """Applies those of Composer's algorithms that change a BERT's architecture."""
    alibi, gated = algorithms.get("alibi"), algorithms.get("gated_linear_units")
    if IS_VERSION_5:
        _check_positions(model, bool(alibi))
    if alibi or gated:
        from composer import functional  # It takes seconds, which prediction otherwise does without.

        if alibi:
            functional.apply_alibi(model, alibi["max_sequence_length"])
        if gated:
            functional.apply_gated_linear_units(model, None, **gated)
