"""Reads and writes `revisions.json`, which pins each hub data set of a corpus to one commit.

It is written before the first download, so a rerun and a later split read the same text as the first command did.
"""

import json
from collections.abc import Callable
from pathlib import Path

from bert_recipes.corpus.manifest import check_version
from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError, first_line

FILE_NAME = "revisions.json"
_FORMAT_VERSION = 1


def parse(data: str | bytes, where: str) -> dict[str, str]:
    """Returns the commit of each data set. `where` names the file in error messages."""
    try:
        values = json.loads(data)
        check_version(values["format_version"], _FORMAT_VERSION, where)
        return {name: str(commit) for name, commit in values["datasets"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{where} is damaged ({first_line(error)}). Restore it, or delete it.") from None


def read(root: Path, name_of: Callable[[Path], str] = str) -> dict[str, str]:
    """Returns the commit of each data set, or nothing if there is no file. `name_of` names the file in messages."""
    path = root / FILE_NAME
    return parse(path.read_bytes(), name_of(path)) if path.is_file() else {}


def write(root: Path, commits: dict[str, str]) -> Path:
    values = {"format_version": _FORMAT_VERSION, "datasets": commits}
    write_durably(root / FILE_NAME, json.dumps(values, indent=2) + "\n")
    return root / FILE_NAME
