"""The source of `bert_recipes.model`, as the files that an export carries."""

import re
from pathlib import Path

from bert_recipes import model

CONFIGURATION = "configuration_mosaic_bert"
MODELING = "modeling_mosaic_bert"
# Each of these needs only earlier ones.
_PARTS = ("products", "ops", "attention", "backends", "layouts", "positions", "blocks", "modeling", "heads")


def model_code() -> dict[str, str]:
    """Joins the modules into two files, since transformers copies only what the main one imports directly."""
    folder = Path(model.__file__).parent
    parts = [(folder / f"{name}.py").read_text("utf-8") for name in _PARTS]
    joined = "\n\n".join(re.sub(r"^from \.\w+ import (\([^)]*\)|.*)\n", "", part, flags=re.MULTILINE) for part in parts)
    opening = '"""MosaicBERT: the modules of bert_recipes.model, joined."""\n\n'
    return {
        f"{CONFIGURATION}.py": (folder / "configuration.py").read_text("utf-8"),
        f"{MODELING}.py": f"{opening}from .{CONFIGURATION} import MosaicBertConfig\n\n{joined}",
    }
