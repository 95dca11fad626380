"""Writes files atomically, so that each outlasts a kill or the loss of the machine whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol


class Mirror(Protocol):
    """A service that copies each file of a run's folder elsewhere as it appears, and back at a restart."""

    ignored_suffix: str  # It leaves out files whose names end in this.

    def may_lack(self, path: Path) -> bool:
        """Returns whether it may not have copied the file yet."""


_mirror: Mirror | None = None


def set_mirror(mirror: Mirror | None) -> None:
    """Tells this process that its files are being copied."""
    global _mirror
    _mirror = mirror


def current_mirror() -> Mirror | None:
    return _mirror


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{_mirror.ignored_suffix if _mirror else 'tmp'}")


def flush_to_disk(path: Path) -> None:
    """Calls fsync on a file or a folder. For a folder, this makes its renames outlast the machine."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, temporary: Path) -> Iterator[IO[bytes]]:
    """Opens `temporary` for writing, and renames it to `path` once it is whole and on the disk."""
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
