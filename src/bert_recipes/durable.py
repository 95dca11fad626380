"""Files that outlast a kill or the loss of the machine, whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

SYNCED = "BERT_RECIPES_SYNCED_FOLDER"  # Set where SageMaker uploads each file of the run's folder as it appears.


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{'sagemaker-ignore' if SYNCED in os.environ else 'tmp'}")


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


def write_durably(path: Path, text: str) -> None:
    with replacing(path, temporary_for(path)) as file:
        file.write(text.encode())
