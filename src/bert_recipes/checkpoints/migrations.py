"""Brings the record of an earlier release's checkpoint up to today's format, one version at a time.

To change the format, raise `FORMAT_VERSION` and add the step from the version before it. A step takes the stored
record and Composer's state, and returns the record of the next version.
"""

from collections.abc import Callable
from typing import Any

from bert_recipes.checkpoints.record import FORMAT_VERSION, Origin, Record
from bert_recipes.options import Duration

Stored = dict[str, Any]


def _add_finetuning(record: Stored, state: Stored) -> Stored:
    return {"scores": {}, **record}


def _add_precision(record: Stored, state: Stored) -> Stored:
    """Works out what `auto` came to. It was fp32 on a CPU. On a GPU, the class of Composer's loss scaler tells."""
    recipe, scalers = record["recipe"], state.get("scaler", {})
    if recipe["precision"] != "auto":
        precision = recipe["precision"]
    elif recipe["device"] == "tpu":
        precision = None
    elif recipe["device"] == "cpu" or not any(scalers.values()):
        precision = "fp32"
    else:
        precision = "amp_fp16" if "GradScaler" in scalers else "amp_bf16"
    return {**record, "precision": precision}


def _add_tasks_and_components(record: Stored, state: Stored) -> Stored:
    """Names the task, which only fine-tuning recipes did, and adds what came with custom components."""
    recipe = {"task": "mlm", **record["recipe"]}
    is_finetuning = recipe["task"] != "mlm"
    length = (recipe if is_finetuning else recipe["train_loader"]["dataset"])["max_seq_len"]
    added = {"exported_extras": [], "components": {}, "ended_early": False, "causal_steps": 0, "time_budget": None}
    return {**added, **record, "recipe": recipe, "is_finetuning": is_finetuning, "length": length}


def _add_freezing_and_history(record: Stored, state: Stored) -> Stored:
    """Makes the history a `link` to where the run began. Following it here would read two models at each opening."""
    recipe = record["recipe"]
    history = []
    if recipe["model"]["use_pretrained"]:
        history = [{"kind": "link", "path": recipe["model"]["pretrained_model_name"], "identity": None}]
    elif record["origins"] and not recipe.get("random_init"):
        history = [{"kind": "link", **record["origins"][0]}]
    return {"frozen_steps": 0, "has_frozen": False, "history": history, **record}


def _add_decay_step(record: Stored, state: Stored) -> Stored:
    """Works out where the decay began, so that a longer run can go on from a checkpoint that was kept before it."""
    recipe = record["recipe"]
    if record["is_finetuning"] or recipe["scheduler"].get("name") != "warmup_stable_decay":
        return record
    decay, whole = Duration.parse(recipe["scheduler"]["t_decay"]), Duration.parse(recipe["max_duration"])
    share = decay.value if decay.unit == "dur" else decay.value / whole.value
    return {**record, "decay_step": max(int(record["total_steps"] * (1 - share)), 0)}


# Each step is under the version that it starts from.
_STEPS: dict[int, Callable[[Stored, Stored], Stored]] = {
    1: _add_finetuning,
    2: _add_precision,
    3: _add_tasks_and_components,
    4: _add_freezing_and_history,
    5: _add_decay_step,
}


def read_record(record: Stored, version: int, state: Stored) -> Record:
    """Returns a record of any version up to today's as a `Record`. `state` is Composer's, from the same file."""
    for earlier in range(version, FORMAT_VERSION):
        record = _STEPS[earlier](record, state)
    return Record(**{**record, "origins": [Origin(**origin) for origin in record["origins"]]})
