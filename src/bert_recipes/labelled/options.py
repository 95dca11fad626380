"""What the user has stated about labelled data, in a fine-tuning recipe or with the flags of `evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from bert_recipes.config.schema import FinetuningRecipe
from bert_recipes.errors import UserError
from bert_recipes.readers.options import TABLE_SETTINGS, ReadOptions


@dataclass(frozen=True)
class LabelledOptions:
    """Each field is the recipe key of the same name."""

    # Where the rows are.
    train_file: str | None = None
    eval_file: list[str] | str | None = None
    dataset: str | None = None
    data_subset: str | None = None
    train_split: str | None = None
    eval_split: list[str] | str | None = None
    eval_fraction: float | None = None

    # How a file is read.
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    quotes: str | None = None
    sheet: str | None = None

    # What its columns mean.
    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: list[str] | str | None = None
    label_separator: str | None = None
    labels: list[str] | None = None
    problem_type: str = "auto"
    tag_kind: str | None = None
    class_weights: str | Mapping[str, float] | None = None

    @classmethod
    def from_recipe(cls, recipe: FinetuningRecipe) -> "LabelledOptions":
        return cls(**{key.name: getattr(recipe, key.name) for key in fields(cls) if hasattr(recipe, key.name)})

    @property
    def read_options(self) -> ReadOptions:
        settings = {name: getattr(self, name) for name in TABLE_SETTINGS}
        return ReadOptions(encoding=self.encoding or "utf-8", from_recipe=True, **settings)

    def refuse_classes(self, task: str) -> None:
        """Refuses the options that are about classes, for a task that has none."""
        self.refuse(f"on {task}", "problem_type", "labels", "label_separator", "tag_kind", "class_weights")

    def refuse(self, reason: str, *keys: str) -> None:
        """Raises a `UserError` if one of the keys is set. `reason` says where they have no effect."""
        if stated := [key for key in keys if getattr(self, key) not in (None, "auto")]:
            raise UserError(f"{stated[0]} has no effect {reason}. Leave it out.")
