"""Reads and writes the two files that describe a corpus.

`manifest.json` says what it holds. It is written last, so a corpus that has one is whole.

`revisions.json` pins each hub data set to one commit. It is written before the first download, so a rerun and a later
split read the same text as the first command did.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError, first_line
from bert_recipes.stores.location import Location

FILE_NAME = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
FORMAT_VERSION = 2  # Version 1 lacks `held_out`.
REVISIONS_FILE = "revisions.json"
_REVISIONS_VERSION = 1


def boundaries_path(split: str) -> str:
    """Returns the folder that says where the documents of a tokenized split end. The loader never reads it."""
    return f"{split}/documents"


def check_version(version: int, newest: int, where: str) -> None:
    if version > newest:
        raise UserError(
            f"{where} has format_version {version}, and this release reads up to {newest}. Upgrade bert-recipes."
        )


@dataclass
class View:
    """One folder of MDS shards."""

    path: str  # Relative to the corpus's root.
    max_seq_len: int | None  # None for text.
    sequences: int


@dataclass
class Split:
    documents: int
    tokens: int | None  # The text's own tokens, without added special ones. None for text.
    views: list[View]

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Split":
        return cls(values["documents"], values["tokens"], [View(**view) for view in values["views"]])


@dataclass
class Part:
    """Marks the output of one of several conversions that share the work. `merge` joins them into a corpus."""

    index: int
    count: int
    settings: str  # A digest of the inputs and flags.
    splits: list[str]  # The splits that were asked for. A part may have no document for some of them.


@dataclass
class Manifest:
    tokenizer_name: str | None = None
    tokenizer_fingerprint: str | None = None
    tokenizer_files: list[str] = field(default_factory=list)
    val_fraction: float | None = None  # Set where validation documents were taken out of the training text.
    splits: dict[str, Split] = field(default_factory=dict)
    part: Part | None = None
    held_out: str | None = None  # The digest of `held-out.npz`. Without it, each document's hash decided its side.

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        try:
            values = json.loads(data)
            check_version(values.pop("format_version"), FORMAT_VERSION, where)
            splits = {name: Split.parse(split) for name, split in values.pop("splits").items()}
            part = values.pop("part", None)
            return cls(**values, splits=splits, part=part and Part(**part))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{where} is damaged ({first_line(error)}). Restore it, or convert again.") from None

    def write(self, root: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_durably(root / FILE_NAME, json.dumps(values, indent=2) + "\n")


def read_revisions(corpus: Location) -> dict[str, str]:
    """Returns the commit of each hub data set of a corpus, or nothing if it has none."""
    where = f"{corpus}/{REVISIONS_FILE}"
    if not (text := corpus.read_text(REVISIONS_FILE)):
        return {}
    try:
        values = json.loads(text)
        check_version(values["format_version"], _REVISIONS_VERSION, where)
        return {name: str(commit) for name, commit in values["datasets"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{where} is damaged ({first_line(error)}). Restore it, or delete it.") from None


def write_revisions(root: Path, commits: dict[str, str]) -> Path:
    values = {"format_version": _REVISIONS_VERSION, "datasets": commits}
    write_durably(root / REVISIONS_FILE, json.dumps(values, indent=2) + "\n")
    return root / REVISIONS_FILE
