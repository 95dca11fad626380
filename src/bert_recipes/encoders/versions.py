"""What differs between transformers 4, of the locked stack, and transformers 5, of the latest.

Most of it is ModernBERT's config. transformers 5 writes `rope_parameters` and `layer_types`. transformers 4 passes
over those, and takes its defaults in silence. So configs are rewritten in the older keys, which both read. Those are
also the published models' keys, and the ones that servers such as TEI ask for.
"""

from typing import Any

import torch
import transformers

from bert_recipes.errors import UserError

IS_VERSION_5 = not transformers.__version__.startswith("4.")

if IS_VERSION_5:
    from transformers.initialization import no_init_weights as no_init_weights
else:
    from transformers.modeling_utils import no_init_weights as no_init_weights

IN_FP32 = {"dtype" if IS_VERSION_5 else "torch_dtype": torch.float32}  # For `from_config` and `from_pretrained`.
LATEST_STACK = "the latest stack, with transformers 5: run `make install STACK=latest`"
LOCKED_STACK = "the older, locked stack, with transformers 4: run `make install STACK=locked`"

MODERNBERT = "modernbert"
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
    if settings.get("model_type") != MODERNBERT:
        return settings
    settings = {name: value for name, value in settings.items() if value is not None or name not in KEYS_OF_VERSION_5}
    if str(settings.get("transformers_version")).startswith("4.") and "global_rope_theta" in settings:
        for name in KEYS_OF_VERSION_5:  # They were only carried along, and the model did not follow them.
            settings.pop(name, None)
    if rope := settings.get("rope_parameters"):
        settings |= {
            name: rope[kind]["rope_theta"] for kind, name in _THETAS.items() if "rope_theta" in rope.get(kind, {})
        }
        if all(entry.get("rope_type", "default") == "default" for entry in rope.values()):
            del settings["rope_parameters"]
    if (kinds := settings.get("layer_types")) and (period := period_of([kind == "full_attention" for kind in kinds])):
        settings[_PERIOD] = period
        del settings["layer_types"]
    if "global_rope_theta" in settings and settings.get("local_rope_theta", 0) is None:
        settings["local_rope_theta"] = settings["global_rope_theta"]
    return settings


def needs_version_5(settings: dict[str, Any]) -> str | None:
    """Returns the key of a rewritten config that transformers 4 would pass over, if there is one."""
    is_modernbert = settings.get("model_type") == MODERNBERT
    return next((name for name in KEYS_OF_VERSION_5 if is_modernbert and name in settings), None)


def for_this_release(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a stored config that the installed transformers reads as it was meant."""
    settings = {**in_common_keys(settings)}
    if not IS_VERSION_5 and (key := needs_version_5(settings)):
        raise UserError(f"This model has {key} that transformers 4 would ignore. It needs {LATEST_STACK}.")
    return settings
