"""How one layer of a recipe goes over another: a file over the one it extends, and overrides over both."""

from typing import Any

from bert_recipes.config.parsing import TARGET
from bert_recipes.console import notice

_NAMED_SECTIONS = ("task", "optimizer", "scheduler")  # In these, `name` picks a built-in class.
_KEPT = {"optimizer": ("lr",)}  # Every optimizer has a learning rate.
LAMB_DECAY = 0.01
LEAST_USUAL_LAMB_DECAY = 1e-4


def _changes_class(base: dict[str, Any], change: dict[str, Any], key: str) -> bool:
    if change.get(TARGET):
        return change[TARGET] != base.get(TARGET)
    return key in _NAMED_SECTIONS and bool(base.get(TARGET) and change.get("name"))


def _inherited(base: dict[str, Any], change: dict[str, Any], key: str) -> dict[str, Any]:
    """Options that were written for one class are not given to another, where they may mean something else."""
    decay = base.get("weight_decay")
    is_new_lamb = key == "optimizer" and str(change.get("name")).lower() == "lamb" != base.get("name")
    if is_new_lamb and "weight_decay" not in change and isinstance(decay, float) and 0 < decay < LEAST_USUAL_LAMB_DECAY:
        notice(f"The inherited weight_decay={decay:g} is not on LAMB's scale, where the default is {LAMB_DECAY}.")
        base = {name: value for name, value in base.items() if name != "weight_decay"}
    if not _changes_class(base, change, key):
        return base
    kept = {name: value for name, value in base.items() if name in _KEPT.get(key, ())}
    if dropped := [name for name in base if name not in (TARGET, "name", *kept, *change)]:
        notice(f"{key} is now {change.get(TARGET) or change['name']}, so it does not inherit {', '.join(dropped)}.")
    return kept


def merge(base: Any, change: Any, key: str = "") -> Any:
    """`key` is the dotted name of both."""
    if key == "task" and isinstance(base, str) and isinstance(change, dict):
        base = {"name": base}
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    merged = dict(_inherited(base, change, key))
    for name, value in change.items():
        earlier = merged.get(name)
        if key and isinstance(earlier, dict) and TARGET in earlier and (value is None or value is False):
            del merged[name]  # A component of the user's own is switched off.
        else:
            merged[name] = merge(earlier, value, f"{key}.{name}" if key else str(name))
    return merged
