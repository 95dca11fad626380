"""Composer's algorithms that change the layers of a stock BERT. Composer takes seconds to import, so it is put off."""

from typing import Any

from transformers import PreTrainedModel

from bert_recipes.encoders.versions import IS_VERSION_5, LOCKED_STACK
from bert_recipes.errors import UserError


def _check_positions(model: PreTrainedModel, has_alibi: bool) -> None:
    """Refuses the two kinds of position that transformers 5 no longer serves. It would ignore the second."""
    fix = f"It needs {LOCKED_STACK}. Or use model.name=mosaic_bert, which has ALiBi built in."
    if has_alibi:
        raise UserError(f"Composer's algorithms.alibi does not work under transformers 5. {fix}")
    kind = str(getattr(model.config, "position_embedding_type", None))
    if kind.startswith("relative_key") and not any("distance_embedding" in name for name in model.state_dict()):
        raise UserError(f"This model has position_embedding_type={kind}, which transformers 5 has dropped. {fix}")


def apply_surgery(model: PreTrainedModel, algorithms: dict[str, Any]) -> None:
    """Applies `alibi` and `gated_linear_units`, where `algorithms` has their options."""
    alibi = algorithms.get("alibi")
    gated = algorithms.get("gated_linear_units")
    if IS_VERSION_5:
        _check_positions(model, bool(alibi))
    if alibi or gated:
        from composer import functional

        if alibi:
            functional.apply_alibi(model, alibi["max_sequence_length"])
        if gated:
            functional.apply_gated_linear_units(model, None, **gated)


def apply_low_precision_layernorm(model: PreTrainedModel, precision: str) -> None:
    from composer import functional
    from composer.core import Precision

    functional.apply_low_precision_layernorm(model, Precision(precision))
