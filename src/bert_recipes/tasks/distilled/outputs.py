"""A teacher's outputs on the unlabelled rows. They are computed once, and kept in the run's folder as they come."""

import base64
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.errors import UserError
from bert_recipes.inference.running import ProgressBar

FILE = "teacher-outputs.json"
FORMAT_VERSION = 1
ROWS_A_PART = 256
_SECONDS_BETWEEN_SAVES = 60


@dataclass
class TeacherOutputs:
    teacher: str  # Its identity.
    rows: str  # A hash of the rows and of the labels' names.
    held_out: list[int]  # The keys of the rows that were left out. A later `test_file` must not change the data.
    parts: list[NDArray[np.float32]] = field(default_factory=list)  # Flat logits, of `ROWS_A_PART` rows each.

    @classmethod
    def read(cls, folder: RunFolder | None) -> "TeacherOutputs | None":
        if not (folder and (text := folder.read_text(FILE))):
            return None
        try:
            stored = json.loads(text)
            if stored.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{folder.location}/{FILE} is from a later release. Upgrade bert-recipes.")
            return cls(**stored | {"parts": [np.frombuffer(base64.b64decode(part), "<f4") for part in stored["parts"]]})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{folder.location}/{FILE} is damaged. Delete it, and it is computed again.") from None

    def _write(self, folder: RunFolder | None) -> None:
        if folder and distributed.rank() == 0:
            parts = [base64.b64encode(part.astype("<f4").tobytes()).decode() for part in self.parts]
            folder.write_text(FILE, json.dumps({"format_version": FORMAT_VERSION, **vars(self), "parts": parts}))

    def rows_left(self, count: int) -> range:
        return range(len(self.parts) * ROWS_A_PART, count)

    def complete(self, count: int, logits_of: Callable[[slice], NDArray[np.float32]], folder: RunFolder | None) -> None:
        """Computes the parts of `count` rows that are missing. The ranks take them in turn."""
        progress, saved, first = ProgressBar("teacher"), time.monotonic(), self.rows_left(count).start
        while left := self.rows_left(count):
            start = left.start + distributed.rank() * ROWS_A_PART
            own = logits_of(slice(start, start + ROWS_A_PART)).ravel() if start < count else None
            self.parts += [part for part in distributed.all_gather(own) if part is not None]
            if distributed.rank() == 0:
                progress(count - first - len(self.rows_left(count)), count - first)
            if time.monotonic() - saved >= _SECONDS_BETWEEN_SAVES or not self.rows_left(count):
                self._write(folder)
                saved = time.monotonic()
