"""The metric that picks a fine-tuning run's best checkpoint, where the recipe names none."""

from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import read_metadata, write_metadata
from bert_recipes.training.start import Start


def settle_default_metric(start: Start, config: PretrainedConfig, first: str, unrecorded: str) -> str:
    """Returns the metric and records it in the config. A resumed run keeps the one that it began with.

    Args:
        first: The task's first metric, which a new run takes.
        unrecorded: The one that releases took before they recorded it.
    """
    record = start.own_record
    metric = read_metadata(record.model_config).get("best_metric", unrecorded) if record else first
    write_metadata(config, {**read_metadata(config), "best_metric": metric})
    return metric
