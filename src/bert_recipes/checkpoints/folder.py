"""A run's `save_folder`, on a local disk or in an object store."""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from composer.utils import get_file, maybe_create_object_store_from_uri, parse_uri

from bert_recipes.checkpoints.reader import FORMAT_VERSION, RECORD_KEY, Checkpoint, Record, read_checkpoint
from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line

LATEST = "latest-rank0.pt"
METRICS = "metrics.jsonl"
RECIPE = "recipe.yaml"
_CHECKPOINT = re.compile(r"ep\d+-ba(\d+)-rank0\.pt")


def step_of(name: str) -> int:
    match = _CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else -1


def _by_step(names: list[str]) -> list[str]:
    return sorted(filter(_CHECKPOINT.fullmatch, names), key=step_of)


@contextlib.contextmanager
def _reaching(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each storage back end has its own kinds.
        raise UserError(
            f"{location} cannot be reached: {first_line(error)}. Check the address and the credentials."
        ) from None


def open_checkpoint(location: str) -> Checkpoint | None:
    """Reads a file, a model folder, or the newest checkpoint of a run's folder. None if nothing is there."""
    if "://" not in location:
        path = Path(location)
        if path.is_dir() and not (path / "config.json").exists():
            return RunFolder(location).newest()
        return read_checkpoint(path) if path.exists() else None
    if not location.endswith((".pt", ".symlink")):
        return RunFolder(location).newest()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "checkpoint.pt")
        with _reaching(location), contextlib.suppress(FileNotFoundError):
            get_file(location, str(copy), progress_bar=False)
        return read_checkpoint(copy, location) if copy.exists() else None


class RunFolder:
    """For an object store, files are written under `local` and uploaded from there."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/") or "/"
        self.local, self._store, self._prefix = Path(location), None, ""
        if "://" in location:
            digest = hashlib.sha256(self.location.encode()).hexdigest()[:16]
            self.local = Path(tempfile.gettempdir(), f"bert-recipes-run-{digest}")
            self._prefix = parse_uri(self.location + "/")[2]
            with _reaching(location):
                self._store = maybe_create_object_store_from_uri(location)

    def child(self, name: str) -> "RunFolder":
        return RunFolder(f"{self.location}/{name}")

    def check_writable(self) -> None:
        nearest = next(path for path in (self.local, *self.local.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"{self.local} cannot be written: {nearest} is no writable folder. Set another save_folder."
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. The lock is POSIX's, which forked workers do not inherit and a kill releases."""
        self.local.mkdir(parents=True, exist_ok=True)
        with (self.local / ".lock").open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(f"Another run is writing to {self.location}. Set another save_folder.") from None
            except OSError as error:
                notice(
                    f"{self.location} cannot be locked ({error.strerror}), so take care to start only one run on it."
                )
            yield

    def _local_names(self) -> list[str]:
        return [path.name for path in self.local.iterdir()] if self.local.is_dir() else []

    def _names(self) -> list[str]:
        if self._store is None:
            return self._local_names()
        with _reaching(self.location):
            return [name.removeprefix(self._prefix) for name in self._store.list_objects(self._prefix)]

    def checkpoints(self) -> list[str]:
        """Oldest first. Found by name, since links get lost when folders are copied."""
        return _by_step(self._names())

    def newest(self) -> Checkpoint | None:
        names = self.checkpoints()
        return open_checkpoint(f"{self.location}/{names[-1]}") if names else None

    def read_text(self, name: str) -> str:
        """Empty if there is no such file."""
        if name not in self._names():
            return ""
        if self._store is not None:
            with _reaching(self.location):
                self._store.download_object(self._prefix + name, self.local / name, overwrite=True)
        return (self.local / name).read_text("utf-8", "replace")

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        """The file gets its name only once it is whole and on the disk."""
        temporary = self.local / f".{name}.tmp" if step_of(name) < 0 else self.local / ".checkpoint.tmp"
        try:
            self.local.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.local / name)
        except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError.
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise UserError(
                f"{self.local / name} cannot be written: {first_line(error.__context__ or error)}. Earlier "
                "checkpoints are intact. Make room or set another save_folder, then run the same command."
            ) from None
        self.upload(name)

    def write_text(self, name: str, text: str) -> None:
        with self._writing(name) as file:
            file.write(text.encode())

    def upload(self, name: str) -> None:
        if self._store is not None:
            with _reaching(self.location):
                self._store.upload_object(self._prefix + name, self.local / name)

    def save(self, name: str, content: dict[str, Any], record: Record) -> None:
        with self._writing(name) as file:
            torch.save({**content, RECORD_KEY: {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}}, file)
        if self._store is not None:
            self.write_text(f"{LATEST}.symlink", self._prefix + name)  # Composer's stand-in for a link.
            return
        link = self.local / f".{LATEST}.tmp"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(name)
        except OSError:  # Mounted buckets and some network drives have no links.
            with self._writing(LATEST) as file, (self.local / name).open("rb") as original:
                shutil.copyfileobj(original, file)
        else:
            link.replace(self.local / LATEST)

    def remove(self, names: list[str]) -> None:
        for name in names:
            (self.local / name).unlink(missing_ok=True)

    def prune(self, keep: int) -> None:
        """Leaves the newest `keep` checkpoints on the local disk. As in Composer, an object store keeps all."""
        if self._store is not None:
            keep = 0
        if keep >= 0:
            self.remove(_by_step(self._local_names())[: -keep or None])
