"""Writing files so that a kill or a full disk never leaves half of one under its name."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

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


def flush_to_disk(path: Path) -> None:
    """For a folder, this makes its renames outlast the machine."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, temporary: Path) -> Iterator[IO[bytes]]:
    """The file gets its name only once it is whole and on the disk."""
    try:
        with disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    with contextlib.suppress(OSError):  # Not every file system can flush a folder.
        flush_to_disk(path.parent)


def point_at(link: Path, target: Path) -> None:
    """Makes `link` a link to its neighbour `target`, or a copy: mounted buckets and some drives have no links."""
    temporary = link.with_name(f".{link.name}.tmp")
    temporary.unlink(missing_ok=True)
    try:
        temporary.symlink_to(target.name)
    except OSError:
        with replacing(link, temporary) as file, target.open("rb") as original:
            shutil.copyfileobj(original, file)
    else:
        temporary.replace(link)
