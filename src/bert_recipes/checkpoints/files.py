"""A run's files on a disk that may fill up."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bert_recipes.errors import UserError, first_line


@contextlib.contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"{path} cannot be written: {cause.strerror or first_line(cause)}. Earlier checkpoints are intact. "
            "Make room or move the run's folder, then run the same command."
        ) from None
