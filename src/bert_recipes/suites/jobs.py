"""What every kind of suite comes down to: ordinary runs, each with a checked recipe and a folder of its own."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from bert_recipes.config.schema import Recipe
from bert_recipes.console import held_notices, notice
from bert_recipes.errors import UserError

_LONGEST_NAME = 100


@dataclass(eq=False, kw_only=True)
class Job:
    name: str
    recipe: Recipe
    after: "Job | None" = None  # This job starts from that one's last checkpoint.
    keeps_checkpoints: bool = True
    may_stop_early: bool = True  # Whether a job that has reached its `stop_at` counts as finished.

    @property
    def folder(self) -> str:
        return str(self.recipe.save_folder)


AnyJob = TypeVar("AnyJob", bound=Job, covariant=True)


@dataclass(frozen=True)
class Suite(Generic[AnyJob]):
    kind: Literal["suite", "glue", "sweep", "auto"]  # The command that made it, as results.json records it.
    title: str
    folder: str
    parallel: bool
    jobs: Sequence[AnyJob]


@contextlib.contextmanager
def notices_once() -> Iterator[None]:
    """Prints each notice of the block once, at its end. A suite's jobs would otherwise all repeat it."""
    try:
        with held_notices() as notices:
            yield
    finally:
        for message in dict.fromkeys(notices):
            notice(message)


def without_zero_checkpoints(values: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Returns values that a run accepts, and whether the finished job keeps its checkpoints.

    A job whose `save_num_checkpoints_to_keep` is 0 still needs one while it runs, so that it can resume.
    """
    if values.get("save_num_checkpoints_to_keep") == 0:
        return {**values, "save_num_checkpoints_to_keep": 1}, False
    return values, True


def folder_name(text: str) -> str:
    """Turns any text into the name of one folder."""
    name = re.sub(r"[^\w.=+-]+", "-", text).strip("-.")
    if name and len(name.encode()) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"{digest}-{name.encode()[-_LONGEST_NAME:].decode(errors='ignore')}".rstrip("-")


def check_folders_differ(jobs: Sequence[Job]) -> None:
    """Refuses names that differ only in punctuation, or in a case that some file systems do not keep."""
    seen: dict[str, Job] = {}
    for job in jobs:
        if (other := seen.setdefault(job.folder.casefold(), job)) is not job:
            raise UserError(f"'{other.name}' and '{job.name}' would share {job.folder}. Rename or remove one of them.")
