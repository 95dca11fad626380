"""What decides a run's result, and whether a stored result may stand for this plan's."""

import hashlib
import json
from typing import Any

from bert_recipes.config.settings import deciding_settings, is_harmless
from bert_recipes.errors import UserError
from bert_recipes.options import to_plain
from bert_recipes.readers.options import TABLE_SETTINGS
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import NEW_RUN, changed_keys

# The last parts of the keys that say where something is. The fingerprint has that thing's content in their place.
_LOCATIONS = {"data_local", "data_remote", "local", "remote", "train_file", "eval_file", "load_path", "tokenizer_name"}
# A run with no step left accepts a change to keys that begin so. They move no weight, or are checked by content.
_ACCEPTED_WITHOUT_STEPS = (
    *("stop_at", "precision", "callbacks", "eval_", "global_eval_batch_size", "test_file", "train_file", "data_"),
    *("tokenizer_name", "train_loader.dataset.local", "train_loader.dataset.remote", "train_loader.dataset.streams"),
    *("encoding", "text_column", "text_pair_column", "label_column", *TABLE_SETTINGS),  # A test_file may need them.
)


def parts(plan: Plan) -> dict[str, Any]:
    """Returns the keys that are not harmless, and hashes of the tokenizer, the data and the weights it began from.

    They stay the same through resumes, and when the data or the source is moved.
    """
    settings = deciding_settings(to_plain(plan.recipe))
    loaders = filter(None, (plan.train_loader, plan.eval_loader))
    return {
        "settings": {key: value for key, value in settings.items() if key.rpartition(".")[2] not in _LOCATIONS},
        "precision": plan.hardware.precision,
        "tokenizer": plan.tokenizer.fingerprint,
        "data": [loader.dataset.fingerprint for loader in loaders],
        "source": [origin.identity for origin in plan.start.origins[:1]],
    }


def digest(plan: Plan) -> str:
    return hashlib.sha256(json.dumps(parts(plan), sort_keys=True, default=str).encode()).hexdigest()[:16]


def check_reuse(plan: Plan) -> None:
    """Refuses a run with no step left, unless it is the same command, run again after its end."""
    checkpoint, timeline = plan.start.checkpoint, plan.timeline
    if checkpoint is None or timeline.has_steps:
        return
    changed = [key for key in changed_keys(plan.recipe, checkpoint) if not key.startswith(_ACCEPTED_WITHOUT_STEPS)]
    if changed := [key for key in changed if not is_harmless(key)]:
        limit = "max_duration" if timeline.total_steps <= timeline.start.step else "stop_at"
        raise UserError(
            f"The run that wrote {checkpoint.path} has no step left, so the change to {', '.join(changed)} would "
            f"have no effect. To train on, raise {limit}. {NEW_RUN}"
        )
