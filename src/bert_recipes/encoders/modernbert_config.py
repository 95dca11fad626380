"""ModernBERT's positions, in the keys that transformers 4 and 5 both read.

transformers 5 writes `rope_parameters` and `layer_types`. transformers 4 passes over those, and takes its defaults in
silence. The older keys are also the published models', and those that servers such as TEI ask for.
"""

from typing import Any

MODEL_TYPE = "modernbert"
_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_PERIOD = "global_attn_every_n_layers"
COMMON_KEYS = (*_THETAS.values(), _PERIOD)
KEYS_OF_VERSION_5 = ("rope_parameters", "layer_types")


def period_of(is_global: list[bool]) -> int | None:
    """Returns n if the first layer and every nth after it are global, and no others."""
    period = [*is_global, True].index(True, 1)
    return period if is_global == [layer % period == 0 for layer in range(len(is_global))] else None


def in_common_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a ModernBERT's config. Only what the common keys cannot say stays in those of transformers 5."""
    if settings.get("model_type") != MODEL_TYPE:
        return settings
    settings = {name: value for name, value in settings.items() if value is not None or name not in KEYS_OF_VERSION_5}
    if str(settings.get("transformers_version")).startswith("4.") and "global_rope_theta" in settings:
        for name in KEYS_OF_VERSION_5:  # They were only carried along, and the model did not follow them.
            settings.pop(name, None)
    if rope := settings.get("rope_parameters"):
        settings |= {
            name: rope[kind]["rope_theta"] for kind, name in _THETAS.items() if "rope_theta" in rope.get(kind, {})
        }
        if all(own.get("rope_type", "default") == "default" for own in rope.values()):
            del settings["rope_parameters"]
    if (kinds := settings.get("layer_types")) and (period := period_of([own == "full_attention" for own in kinds])):
        settings[_PERIOD] = period
        del settings["layer_types"]
    if "global_rope_theta" in settings and settings.get("local_rope_theta", 0) is None:
        settings["local_rope_theta"] = settings["global_rope_theta"]
    return settings


def needs_version_5(settings: dict[str, Any]) -> str | None:
    """Returns the key of a rewritten config that transformers 4 would pass over, if there is one."""
    is_modernbert = settings.get("model_type") == MODEL_TYPE
    return next((name for name in KEYS_OF_VERSION_5 if is_modernbert and name in settings), None)
