"""The phases that a model has been through, for its model card. They hold no path of the machine that trained it.

A phase is a dict with a `kind`:

- `source` is someone else's model, with its `name`.
- `adapted` has the `changes` of `bert-recipes adapt`.
- `pre-trained` and `fine-tuned` have `task`, `optimizer`, `step`, `total_steps`, `batch_size` and `max_seq_len`.
"""

import contextlib
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.folder import open_checkpoint
from bert_recipes.checkpoints.reader import RECORD_KEY, Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import is_hub_id
from bert_recipes.errors import UserError

Phase = dict[str, Any]


def phases_of_source(location: str, settings: dict[str, Any]) -> list[Phase]:
    """Returns the phases of a model that is no checkpoint of ours. `settings` are its config."""
    name = location if is_hub_id(location) else Path(location).name or "a local folder"
    return settings.get(RECORD_KEY, {}).get("history") or [{"kind": "source", "name": name}]


def earlier_phases(record: Record) -> list[Phase]:
    """Returns the phases before a run's own. A checkpoint before format 5 has only the path that it began from."""
    if record.history is not None:
        return record.history
    if record.recipe["model"]["use_pretrained"]:
        return phases_of_source(record.recipe["model"]["pretrained_model_name"], {})
    if not record.origins or record.recipe.get("random_init"):
        return []
    origin = record.origins[0]
    with contextlib.suppress(UserError):
        source = None if "://" in origin.path else open_checkpoint(origin.path)
        if source and source.identity == origin.identity:
            return phases_before(source, origin.mode, record.length)
    return phases_of_source(origin.path, {})


def phases_of(checkpoint: Checkpoint) -> list[Phase]:
    if (record := checkpoint.record) is None:
        return phases_of_source(checkpoint.path, checkpoint.model_config or {})
    own = {
        "kind": "fine-tuned" if record.is_finetuning else "pre-trained",
        "task": record.class_name("task"),
        "optimizer": record.class_name("optimizer"),
        "step": checkpoint.step,
        "total_steps": record.total_steps,
        "batch_size": record.recipe["global_train_batch_size"],
        "max_seq_len": record.length,
    }
    return [*earlier_phases(record), own]


def phases_before(source: Checkpoint, mode: str, length: int) -> list[Phase]:
    """Returns the history of a run that starts from `source`. A resume at the same length is no new phase."""
    if source.record and mode == "resume" and source.record.length == length:
        return earlier_phases(source.record)
    return phases_of(source)
