"""Finds a GLUE task's data: on the hub, or in a folder that is laid out like GLUE's own download or like the hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.readers.files import file_kind

_HUB_ID = "nyu-mll/glue"


def _file(folder: Path, *stems: str) -> Path:
    """Returns the data file in `folder` that is named after one of `stems`."""
    pattern = re.compile(rf"({'|'.join(stems)})(-00000-of-00001)?\..*", re.IGNORECASE)
    found = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name) and file_kind(path))
    if not found:
        raise UserError(f"{folder} has no {' or '.join(stems)} file. Add it, as TSV, CSV, JSON Lines or Parquet.")
    return found[0]


def data_keys(task: str, evaluations: Sequence[str], root: str | None, values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` with the recipe keys that name the task's data, unless it has a `train_file` already."""
    suffixes = [f"_{name}" for name in evaluations] or [""]
    if values.get("train_file"):
        return values
    if root is None:
        splits = [f"validation{suffix}" for suffix in suffixes]
        return {"dataset": _HUB_ID, "data_subset": task, "eval_split": splits, **values}
    top = Path(root).expanduser()
    folders = [path for path in top.glob("*") if path.is_dir() and re.sub(r"[\W_]", "", path.name.lower()) == task]
    if not folders:
        raise UserError(f"data_local={root} has no folder for {task}. Add it, or choose others with --tasks.")
    train = _file(folders[0], "train")
    evaluation = [str(_file(folders[0], f"dev{suffix}", f"validation{suffix}")) for suffix in suffixes]
    keys = {"train_file": str(train), "eval_file": evaluation}
    if task == "cola" and train.suffix == ".tsv":
        with train.open("rb") as file:
            # GLUE's own CoLA files have no header. Their columns are source, label, original mark and sentence.
            if re.match(rb"[^\t]*\t[01]\t[^\t]*\t", file.readline()):
                keys.update(text_column="4", label_column="2")
    return {**values, **keys}
