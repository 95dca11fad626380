"""A run's files on a disk that may fill up, or have no links."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from bert_recipes.durable import replacing, temporary_for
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


def point_at(link: Path, target: Path) -> None:
    """Makes `link` a link to its neighbour `target`, or a copy: mounted buckets and some drives have no links."""
    temporary = temporary_for(link)
    temporary.unlink(missing_ok=True)
    try:
        temporary.symlink_to(target.name)
    except OSError:
        with disk_errors(link), replacing(link, temporary) as file, target.open("rb") as original:
            shutil.copyfileobj(original, file)
    else:
        temporary.replace(link)
