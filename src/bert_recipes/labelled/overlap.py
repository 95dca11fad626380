"""Keeps rows that a model has learnt from out of its scores.

Rows are compared by hashes of their texts, whatever their labels, case, spacing and Unicode form. Checkpoints keep
the hashes, so a file can be checked when the training data is no longer at hand.
"""

import base64
import hashlib
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import Row, Sheet

T = TypeVar("T")
RowKeys = Callable[[Row], Collection[int]]  # Two rows are copies if they share a key.

TRAINED_ON = "the scores are of rows that the model was trained on"
# Marks that do not show, and what is left of Turkish i's once their case is folded.
_SPELLINGS = str.maketrans("\u0131", "i", "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff")


def folded(text: object) -> str:
    """Returns the text without case and white space, in one Unicode form. Accents stay, as they tell words apart."""
    lower = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", "" if text is None else str(text)).casefold())
    return "".join(lower.translate(_SPELLINGS).replace("i\u0307", "i").split())


def key_of(*texts: object) -> int:
    digest = hashlib.blake2b("\t".join(map(folded, texts)).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def keys_of_texts(row: Row) -> Collection[int]:
    return (key_of(*row.texts),)


def keys_of_words(row: Row) -> Collection[int]:
    return (key_of("".join(map(str, items_of(row.texts[0])))),)


class KeyedFile(NamedTuple):
    name: str
    rows: Sequence[Collection[int]]

    @classmethod
    def of(cls, sheet: Sheet, row_keys: RowKeys) -> "KeyedFile":
        return cls(sheet.name, [*map(row_keys, sheet.rows)])

    def all_keys(self, numbers: Iterable[int] | None = None) -> frozenset[int]:
        rows = self.rows if numbers is None else (self.rows[number] for number in numbers)
        return frozenset(key for row in rows for key in row)

    def outside(self, keys: frozenset[int]) -> list[int]:
        """Returns the numbers of the rows that have none of these keys."""
        return [number for number, row in enumerate(self.rows) if keys.isdisjoint(row)]


@dataclass(frozen=True)
class Selection:
    """The rows of a file that are used."""

    kept: Sequence[int]
    left_out: int = 0
    warning: str | None = None
    doubt: str | None = None  # Why scores on these rows mean little.

    def pick(self, rows: Sequence[T]) -> list[T]:
        return [rows[number] for number in self.kept]

    def applied_to(self, sheet: Sheet) -> Sheet:
        return replace(sheet, rows=self.pick(sheet.rows))


def _without(file: KeyedFile, kept: Sequence[int], where: str) -> Selection:
    count = len(file.rows) - len(kept)
    warning = f"{count:,} of the {len(file.rows):,} rows of {file.name} are also in {where}, so they are not scored."
    return Selection(kept, count, warning if count else None)


def _flattered(file: KeyedFile, count: int, advice: str) -> Selection:
    share = "All rows" if count == len(file.rows) else f"{count:,} of the {len(file.rows):,} rows"
    warning = f"{share} of {file.name} are in the training data, so its scores say little about new texts. {advice}"
    return Selection(range(len(file.rows)), 0, warning, TRAINED_ON)


def digest_of(sheet: Sheet) -> str:
    """Returns a hash of the rows as they are written, with their labels."""
    return hashlib.sha256(ascii([(row.texts, row.labels) for row in sheet.rows]).encode()).hexdigest()


def only_training_rows(name: str) -> UserError:
    return UserError(f"All rows of {name} are in the training data, so none is left to score. Give held-out rows.")


def _packed(keys: frozenset[int]) -> str:
    return base64.b64encode(np.array(sorted(keys), "<u8").tobytes()).decode()


def _unpacked(text: str) -> frozenset[int]:
    return frozenset(np.frombuffer(base64.b64decode(text), "<u8").tolist())


@dataclass(frozen=True)
class SeenRows:
    """The keys of the rows that a model was trained on, and of those that picked its best checkpoint."""

    trained: frozenset[int] = frozenset()
    validated: frozenset[int] = frozenset()
    # A run that an earlier release began validates on all its rows, since its best score so far is from those.
    keeps_copies: bool = False

    def __or__(self, other: "SeenRows") -> "SeenRows":
        return SeenRows(self.trained | other.trained, self.validated | other.validated)

    def to_plain(self) -> dict[str, Any]:
        keys = {"trained": _packed(self.trained), "validated": _packed(self.validated)}
        return {**keys, "keeps_copies": self.keeps_copies}

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> "SeenRows":
        trained, validated = (_unpacked(stored.get(name, "")) for name in ("trained", "validated"))
        return cls(trained, validated, stored.get("keeps_copies", True))

    def select(self, file: KeyedFile) -> Selection:
        """Returns the rows to score of any file but the run's own. Its own are scored as what they are."""
        new, unseen = file.outside(self.trained), file.outside(self.trained | self.validated)
        if not new:
            if not (self.keeps_copies or file.all_keys() >= self.trained or file.all_keys() <= self.validated):
                raise only_training_rows(file.name)
            return _flattered(file, len(file.rows), "Give held-out rows.")
        if not unseen or len(unseen) == len(new):
            return _without(file, new, "the training data")
        where = "the training or validation data" if len(new) < len(file.rows) else "the validation data"
        return _without(file, unseen, where)


def _validation_rows(file: KeyedFile, seen: SeenRows) -> Selection:
    new = file.outside(seen.trained)
    if not new:
        return _flattered(file, len(file.rows), "Name held-out rows, or none to have some held out.")
    if seen.keeps_copies and len(new) < len(file.rows):
        return _flattered(file, len(file.rows) - len(new), "The run began so, and a new one would leave them out.")
    return _without(file, new, "the training data")


def separate(train: KeyedFile, held_out: Sequence[KeyedFile], earlier: SeenRows) -> tuple[list[Selection], SeenRows]:
    """Returns the rows to use of the training file and of each validation file, and all that the run will have seen.

    A row that is on both sides is only trained on. But a validation file that is wholly a sample of the training file
    is taken out of that, if half of it remains. `earlier` has what the model has seen before this start.
    """
    training = Selection(range(len(train.rows)))
    own = train.all_keys()
    samples = [file for file in held_out if not (earlier.keeps_copies or file.outside(own))]
    rest = train.outside(frozenset(key for file in samples for key in file.all_keys()))
    if samples and len(rest) >= len(train.rows) / 2:
        count, names = len(train.rows) - len(rest), " and ".join(file.name for file in samples)
        warning = f"All rows of {names} are also in {train.name}, so {count:,} rows of that are not trained on."
        training = Selection(rest, count, warning)
    seen = replace(earlier, trained=earlier.trained | train.all_keys(training.kept))
    validations = [_validation_rows(file, seen) for file in held_out]
    keys = (file.all_keys(selection.kept) for file, selection in zip(held_out, validations, strict=True))
    selections = [training, *validations]
    for warning in filter(None, (selection.warning for selection in selections)):
        notice(warning)
    return selections, replace(seen, validated=frozenset().union(*keys))
