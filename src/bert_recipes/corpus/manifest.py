"""`manifest.json`: what a converted corpus holds. It is written last, so a corpus that has one is whole."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from bert_recipes.errors import UserError, first_line

FILE_NAME = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
FORMAT_VERSION = 1


@dataclass
class View:
    """One folder of MDS shards."""

    path: str  # From the corpus's root.
    max_seq_len: int | None  # None for text.
    sequences: int


@dataclass
class Split:
    documents: int
    tokens: int | None  # The text's own tokens, without added special ones. None for text.
    views: list[View]


@dataclass
class Manifest:
    tokenizer_name: str | None = None
    tokenizer_fingerprint: str | None = None
    tokenizer_files: list[str] = field(default_factory=list)
    val_fraction: float | None = None  # Set where validation documents were taken out of the training text.
    splits: dict[str, Split] = field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        try:
            values = json.loads(data)
            if (version := values.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{where} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade bert-recipes."
                )
            splits = {
                name: Split(split["documents"], split["tokens"], [View(**view) for view in split["views"]])
                for name, split in values.pop("splits").items()
            }
            return cls(**values, splits=splits)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{where} is damaged ({first_line(error)}). Restore it, or convert again.") from None

    def write(self, root: Path) -> None:
        temporary = root / f".{FILE_NAME}.tmp"
        values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        temporary.write_text(json.dumps(values, indent=2) + "\n", "utf-8")
        temporary.replace(root / FILE_NAME)
