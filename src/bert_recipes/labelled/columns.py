"""Chooses the columns for the texts and the label: those that the user names, else those with the usual names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.readers.records import find_column

_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text", "textpair"),
    ("text", "text2"),
    ("text", "hypothesis"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("1string", "2string"),
    ("query", "passage"),
    ("question", "passage"),
)
_TEXTS = ("text", "sentence", "content", "review", "document", "tweet", "comment", "commenttext", "message", "inputs")
_LABELS: tuple[str, ...] = (
    "goldlabel",
    "label",
    "labels",
    "class",
    "target",
    "category",
    "sentiment",
    "isduplicate",
    "quality",
)
_LABELS += ("intent", "topic", "score", "similarity", "rating", "tags")
_WORDS = ("tokens", "words", "token", "word", "form", "text", "sentence")
_TAGS = ("nertags", "tags", "labels", "ner", "nertag", "tag", "label", "upos", "postags", "pos")


class MissingColumns(UserError):
    """A file lacks the columns that were named, or the usual ones. `listed` has those that it has, in quotes."""

    def __init__(self, message: str, listed: str) -> None:
        super().__init__(message)
        self.listed = listed


@dataclass(frozen=True)
class Wanted:
    """The user's choices. A number stands for a position, from 1, in a file with no header."""

    text: str | None = None
    pair: str | None = None
    labels: tuple[str, ...] = ()
    tagging: bool = False
    unlabelled: bool = False
    text_setting: str = "text_column="  # What the user writes before the text column's name. Messages quote it.

    @property
    def named(self) -> list[str]:
        return [name for name in (self.text, self.pair, *self.labels) if name]

    @property
    def by_position(self) -> bool:
        return bool(self.named) and all(name.isdigit() for name in self.named)


@dataclass(frozen=True)
class Columns:
    texts: tuple[str, ...]
    labels: tuple[str, ...]

    def __str__(self) -> str:
        texts, labels = (" and ".join(f"'{name}'" for name in names) for names in (self.texts, self.labels))
        return f"text in column {texts}" + (f", label in {labels}" if labels else "")


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _usual(names: Sequence[str], usual: Sequence[str]) -> str | None:
    return next((name for wanted in usual for name in names if _bare(name) == wanted), None)


def _find(names: Sequence[str], wanted: Wanted) -> tuple[list[str | None], list[str | None]]:
    """Returns the text columns and the label columns, with None for each one that is missing."""
    labels: list[str | None] = [find_column(names, name) for name in wanted.labels]
    texts: list[str | None] = [find_column(names, name) for name in (wanted.text, wanted.pair) if name]
    free = [name for name in names if name not in (*labels, *texts)]
    if not wanted.text:
        pairs = [] if wanted.tagging or wanted.pair else [[_usual(free, [name]) for name in pair] for pair in _PAIRS]
        texts = next(filter(all, pairs), [_usual(free, _WORDS if wanted.tagging else _TEXTS), *texts])
    if not labels and not wanted.unlabelled:
        labels = [_usual([name for name in free if name not in texts], _TAGS if wanted.tagging else _LABELS)]
    return texts, labels


def count_found(names: Sequence[str], wanted: Wanted) -> tuple[bool, int]:
    """Returns whether `names` has all the wanted columns, and how many of them it has."""
    found = [name for part in _find(names, wanted) for name in part]
    return all(found), sum(map(bool, found))


def choose_columns(where: str, names: Sequence[str], wanted: Wanted) -> Columns:
    texts, labels = _find(names, wanted)
    listed = ", ".join(f"'{name}'" for name in names)[:300]
    for name in wanted.named:
        if find_column(names, name) is None:
            raise MissingColumns(f"{where} has no column '{name}', only {listed}. Name one of those.", listed)
    missing = []
    if None in texts:
        missing.append(f"{wanted.text_setting}NAME")
    if None in labels:
        missing.append("label_column=NAME")
    if missing:
        fix = f"Set {' and '.join(missing)}."
        raise MissingColumns(f"{where} has the columns {listed}, which are not the usual ones. {fix}", listed)
    chosen = Columns(tuple(map(str, texts)), tuple(map(str, labels)))
    used = [*chosen.texts, *chosen.labels]
    for name in used:
        if [*names].count(name) > 1:
            raise UserError(f"{where} has two columns named '{name}'. Rename one.")
        if used.count(name) > 1:
            raise UserError(f"In {where}, column '{name}' is named for two purposes. Give each its own.")
    if not wanted.tagging:
        for keys, is_named, usual in (
            ("label_column", wanted.labels or wanted.unlabelled, _LABELS),
            ("text_column and text_pair_column", wanted.text, (*_TEXTS, *(name for _, name in _PAIRS))),
        ):
            if not is_named and (spare := _usual([name for name in names if name not in used], usual)):
                notice(f"{where} is read with {chosen}, and without its column '{spare}'. To change that, set {keys}.")
    return chosen
