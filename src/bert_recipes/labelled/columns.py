"""Chooses the columns for the texts and the label: those that the user names, else those with the usual names."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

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
    ("text", "textb"),
    ("sentence", "sentence2"),
    ("sentence", "sentenceb"),
    ("sentence", "sentencepair"),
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
_LABELS += ("intent", "topic", "score", "similarity", "rating", "tags", "cats")
_WORDS = ("tokens", "words", "token", "word", "form", "text", "sentence")
_TAGS = (
    "nertags",
    "tags",
    "labels",
    "ner",
    "nertag",
    "ne",
    "namedentity",
    "tag",
    "label",
    "upos",
    "postags",
    "pos",
    "spans",
    "entities",
)


NO_COLUMN = "none"


class MissingColumns(UserError):
    """A file lacks the columns that were named, or the usual ones. `listed` has those that it has, in quotes."""

    def __init__(self, message: str, listed: str) -> None:
        super().__init__(message)
        self.listed = listed


Records = Iterable[tuple[str, Any]]  # Each has its place in the file.


@dataclass(frozen=True)
class DefaultColumns:
    """The default names of a task's columns, in lower case and without punctuation. Earlier names come first."""

    texts: tuple[str, ...]
    seconds: tuple[str, ...] = ()  # Those of the second text, if the task has one.
    labels: tuple[str, ...] = ()
    optional: tuple[tuple[str, ...], ...] = ()  # Further columns, which follow the labels where a file has them.
    scores: tuple[str, ...] = ()  # One more such column, which `label_column=none` leaves out.
    joins_lists: bool = False  # Whether a list in a cell is the sentences of one text.
    flattened: Callable[[Records], Records] = iter  # It turns a JSON file's nested records into rows.


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that the user has named. A number stands for a position, from 1, in a file with no header."""

    text: str | None = None
    pair: str | None = None
    labels: tuple[str, ...] = ()
    tagging: bool = False
    unlabelled: bool = False
    text_setting: str = "text_column="  # What the user writes before the text column's name. Messages quote it.
    span_offsets: str | None = None
    defaults: DefaultColumns | None = None  # Without it, the names are those of classification or tagging.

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


def bare_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _first_match(names: Sequence[str], candidates: Sequence[str]) -> str | None:
    return next((name for candidate in candidates for name in names if bare_name(name) == candidate), None)


def _find_for_task(
    names: Sequence[str], spec: ColumnSpec, defaults: DefaultColumns
) -> tuple[list[str | None], list[str | None]]:
    taken = [find_column(names, name) for name in spec.named]

    def take(stated: str | None, candidates: Sequence[str]) -> str | None:
        taken.append(
            find_column(names, stated) if stated else _first_match([n for n in names if n not in taken], candidates)
        )
        return taken[-1]

    texts = [take(spec.text, defaults.texts)]
    if defaults.seconds or spec.pair:
        texts.append(take(spec.pair, defaults.seconds))
    if spec.unlabelled:
        return texts, []
    labels = [take(name, ()) for name in spec.labels] or [take(None, defaults.labels) for _ in defaults.labels[:1]]
    further = (*defaults.optional, defaults.scores)
    is_complete = spec.labels and not defaults.labels  # The user's choice then stands for all further columns.
    return texts, [*labels, *filter(None, (take(None, group) for group in further if not is_complete))]


def _find(names: Sequence[str], spec: ColumnSpec) -> tuple[list[str | None], list[str | None]]:
    """Returns the text columns and the label columns, with None for each one that is missing."""
    if spec.defaults:
        return _find_for_task(names, spec, spec.defaults)
    labels: list[str | None] = [find_column(names, name) for name in spec.labels]
    texts: list[str | None] = [find_column(names, name) for name in (spec.text, spec.pair) if name]
    free = [name for name in names if name not in (*labels, *texts)]
    if not spec.text:
        pairs = [] if spec.tagging or spec.pair else [[_first_match(free, [name]) for name in pair] for pair in _PAIRS]
        texts = next(filter(all, pairs), [_first_match(free, _WORDS if spec.tagging else _TEXTS), *texts])
    if not labels and not spec.unlabelled:
        labels = [_first_match([name for name in free if name not in texts], _TAGS if spec.tagging else _LABELS)]
    return texts, labels


def count_found(names: Sequence[str], spec: ColumnSpec) -> tuple[bool, int]:
    """Returns whether `names` has all the wanted columns, and how many of them it has."""
    found = [name for part in _find(names, spec) for name in part]
    return all(found), sum(map(bool, found))


def choose_columns(where: str, names: Sequence[str], spec: ColumnSpec) -> Columns:
    texts, labels = _find(names, spec)
    listed = ", ".join(f"'{name}'" for name in names)[:300]
    for name in spec.named:
        if find_column(names, name) is None:
            raise MissingColumns(f"{where} has no column '{name}', only {listed}. Name one of those.", listed)
    missing = []
    if texts[0] is None:
        missing.append(f"{spec.text_setting}NAME")
    if None in texts[1:]:
        missing.append(f"{spec.text_setting.replace('text_', 'text_pair_')}NAME")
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
    if not (spec.tagging or spec.defaults):
        for keys, is_named, candidates in (
            ("label_column", spec.labels or spec.unlabelled, _LABELS),
            ("text_column and text_pair_column", spec.text, (*_TEXTS, *(name for _, name in _PAIRS))),
        ):
            if not is_named and (spare := _first_match([name for name in names if name not in used], candidates)):
                notice(f"{where} is read with {chosen}, and without its column '{spare}'. To change that, set {keys}.")
    return chosen
