"""What the user has stated about labelled data, in a fine-tuning recipe or with the flags of `evaluate`."""

from dataclasses import dataclass, fields
from typing import Literal

from bert_recipes.errors import UserError
from bert_recipes.options import MaskRate, Natural, Options, Positive, as_list
from bert_recipes.readers.options import TABLE_SETTINGS, ReadOptions


@dataclass
class LabelledOptions(Options):
    """The keys of a task that reads texts and labels from tables, CoNLL files or the hub."""

    train_file: str | None = None
    eval_file: list[str] | str | None = None
    """With a list, the second file's metric names end in `_2`."""
    problem_type: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    encoding: str | None = None
    """The encoding of files with no byte-order mark. Unset, it is UTF-8."""
    delimiter: Literal["tab", "semicolon", "comma", "bar"] | None = None
    """This key and the next three answer questions about a table. They hold for all of the run's files."""
    header_line: Natural | None = None
    quotes: Literal["csv", "text"] | None = None
    sheet: str | None = None
    dataset: str | None = None
    """A hub data set, in place of files"""
    data_subset: str | None = None
    train_split: str | None = None
    """Unset, it is `train`."""
    eval_split: list[str] | str | None = None
    """Unset, it is the data set's validation splits."""
    eval_fraction: MaskRate | None = None
    """The share of the training texts that is held out if there is no validation set. Unset, it is 0.1."""

    text_column: str | None = None
    """A column's name or number"""
    text_pair_column: str | None = None
    label_column: list[str] | str | None = None
    """It may be a list of 0/1 columns."""
    label_separator: str | None = None
    """Between labels in one cell. For `multi_label` the default is a comma, a semicolon or a bar."""
    labels: list[str] | None = None
    """All labels' names, in the order of `id2label`. Numbers in the data index this list."""
    tag_kind: Literal["entities", "words"] | None = None
    """Score whole spans, or each word's tag. Unset, the tags show which."""
    span_offsets: Literal["characters", "utf-16", "crlf", "utf-16-crlf", "lf", "utf-8"] | None = None
    """How character spans count accents, emoji and line breaks. Unset, it is the way by which they fit the words."""
    class_weights: Literal["balanced"] | dict[str, Positive] | None = None
    """By label, as in `class_weights.spam=5`. They weight the training loss only, and for `multi_label` a label's
    positive rows."""

    @classmethod
    def from_recipe(cls, recipe: Options) -> "LabelledOptions":
        return cls(**{key.name: getattr(recipe, key.name) for key in fields(cls) if hasattr(recipe, key.name)})

    @property
    def read_options(self) -> ReadOptions:
        settings = {name: getattr(self, name) for name in TABLE_SETTINGS}
        return ReadOptions(encoding=self.encoding or "utf-8", from_recipe=True, **settings)

    def refuse_classes(self, task: str) -> None:
        """Refuses the options that are about classes, for a task that has none."""
        self.refuse(f"on {task}", "problem_type", "labels", "label_separator", "tag_kind", "class_weights")
        self.refuse(f"on {task}", "span_offsets")

    def refuse(self, reason: str, *keys: str) -> None:
        """Raises a `UserError` if one of the keys is set. `reason` says where they have no effect."""
        if stated := [key for key in keys if getattr(self, key) not in (None, "auto")]:
            raise UserError(f"{stated[0]} has no effect {reason}. Leave it out.")

    def check(self) -> None:
        """Refuses the keys of a training run that contradict each other."""
        if bool(self.train_file) == bool(self.dataset):
            raise UserError("Name the labelled data once: train_file=FILE eval_file=FILE, or dataset=HUB_ID.")
        if self.dataset:
            self.refuse("on a hub data set", "eval_file", "encoding", "delimiter", "header_line", "quotes", "sheet")
        else:
            self.refuse("on files", "data_subset", "train_split", "eval_split")
        if self.eval_file or self.eval_split:
            self.refuse("where evaluation data is named", "eval_fraction")
        columns = len(as_list(self.label_column))
        if columns > 1 and self.problem_type not in ("auto", "multi_label"):
            raise UserError("Several label columns are for problem_type=multi_label. Name one label_column.")
        if columns > 1:
            self.refuse("where each label has a column", "label_separator", "labels")
        if self.problem_type in ("single_label", "regression"):
            self.refuse(f"on problem_type={self.problem_type}", "label_separator")
        if self.problem_type == "regression":
            self.refuse("on problem_type=regression", "labels")
        if self.labels and len({*self.labels}) < len(self.labels):
            raise UserError("labels names one label twice. Give each once.")
        check_encoding(self.encoding or "utf-8")


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
    except LookupError:
        raise UserError(f"There is no encoding '{name}'. Give one such as cp1252 or utf-16-le.") from None
