"""Writes the sample of raw text that a search's routes learn from. It has none of the rows that are scored."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bert_recipes.console import notice, say
from bert_recipes.corpus.documents import texts_of
from bert_recipes.corpus.tokenizer_sample import sample_passages
from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source
from bert_recipes.routes.rows import Rows, Splits
from bert_recipes.tasks.distilled.unlabelled import HeldOutText, pieces_of

_FIRST_CHARACTERS = 4_000_000
_SAMPLES_READ = 10  # The source is read up to this many times the sample's size.


@dataclass(frozen=True)
class RawText:
    folder: Path

    @property
    def first(self) -> Path:
        """The training rows' texts and the start of the sample. That is enough to choose a vocabulary."""
        return self.folder / "first.jsonl"

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(path.stat().st_size for path in self.folder.glob("*.jsonl"))


def write_texts(path: Path, texts: Sequence[str]) -> None:
    write_durably(path, "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts))


def draw_text(source: Source | None, splits: Splits, size: int, text: RawText) -> None:
    """Draws up to `size` bytes."""
    kept = []
    if source:
        scored = (rows.texts for rows in (splits.validation, splits.test) if rows)
        held_out = HeldOutText(part for texts in itertools.chain(*scored) for part in texts)
        passages = sample_passages(texts_of(source, most_characters=_SAMPLES_READ * size), size, seed=0)
        if not (kept := [passage for passage in passages if not held_out.is_in((passage,))]):
            raise UserError("--text has nothing but the rows that are scored. Name other text, or leave it out.")
        say(f"text: {len(kept):,} passages; {len(passages) - len(kept):,} more are left out, as they have scored rows")
    count = sum(end <= _FIRST_CHARACTERS for end in itertools.accumulate(map(len, kept)))
    (rest := text.folder / "rest.jsonl").unlink(missing_ok=True)
    if kept[count:]:
        write_texts(rest, kept[count:])
    write_texts(text.first, [*filter(str.strip, itertools.chain(*splits.train.texts)), *kept[:count]])


def without_learnt_rows(rows: Rows, text: RawText) -> Rows:
    """Leaves out the rows that the sample has. It is for a test file that was not known when the sample was drawn."""
    held_out = HeldOutText(itertools.chain(*rows.texts))
    lines = (line for path in text.folder.glob("*.jsonl") for line in path.read_bytes().splitlines())
    passages = (json.loads(line)["text"] for line in lines)
    found = {piece for passage in passages for piece in held_out.pieces.intersection(pieces_of((passage,)))}
    if not (kept := [number for number, own in enumerate(rows.texts) if found.isdisjoint(HeldOutText(own).pieces)]):
        raise UserError(f"All rows of {rows.sheet.name} are in the text that the routes have learnt. Give other rows.")
    if len(kept) < len(rows):
        notice(f"{len(rows) - len(kept):,} rows of {rows.sheet.name} are in the raw text, so they are not scored.")
    return rows.only(kept)
