"""Reads and writes a run's `save_folder`, on a local disk or in an object store."""

import contextlib
import fcntl
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from bert_recipes.checkpoints.reader import RECORD_KEY, Checkpoint, Damaged, read_checkpoint
from bert_recipes.checkpoints.record import FORMAT_VERSION, Record
from bert_recipes.console import notice
from bert_recipes.durable import current_mirror, replacing, temporary_for
from bert_recipes.errors import UserError, first_line
from bert_recipes.runlog import METRICS
from bert_recipes.stores import is_remote
from bert_recipes.stores.lease import Lease
from bert_recipes.stores.location import LINK_SUFFIX, Location, local_copy

LATEST = "latest-rank0.pt"
BEST = "best-rank0.pt"
_REMOTE_LATEST = LATEST + LINK_SUFFIX
# It lists the checkpoints that a longer run has gone back behind. They stay, but the run does not go on from them.
_SUPERSEDED = "superseded.txt"
_CHECKPOINT = re.compile(r"ep\d+-ba(\d+)(-v\d+)?-rank0\.pt")
_KEPT_LOG = re.compile(r"metrics-ba\d+(-v\d+)?\.jsonl")
_FURTHER_BEST = re.compile(r"(abandoned-)?best-ba\d+-rank0\.pt")


@contextlib.contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Turns a failed write to `path`, as on a full disk, into a `UserError`."""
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


def step_of(name: str) -> int:
    match = _CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else -1


def file_name(checkpoint: Checkpoint) -> str:
    return checkpoint.path.rpartition("/")[2]


def _version(name: str) -> str:
    match = _CHECKPOINT.fullmatch(name)
    return (match and match[2]) or ""


def name_versions() -> Iterator[str]:
    """Yields the endings to try for a name that may be taken: none, and then `-v2`, `-v3` and so on."""
    return itertools.chain([""], (f"-v{number}" for number in itertools.count(2)))


def checkpoint_name(epoch: int, step: int, taken: Iterable[str] = ()) -> str:
    """Returns the usual name, or one with a version if a superseded checkpoint is from the same step."""
    used = {_version(name) for name in taken if step_of(name) == step}
    return f"ep{epoch}-ba{step}{next(version for version in name_versions() if version not in used)}-rank0.pt"


def lasting_name(checkpoint: Checkpoint) -> str:
    """Returns the name under which a checkpoint can stay. One that was copied here as `LATEST` needs another."""
    name = file_name(checkpoint)
    return name if step_of(name) >= 0 else checkpoint_name(int(checkpoint.timestamp.get("epoch", 0)), checkpoint.step)


def kept_log_name(checkpoint: Checkpoint) -> str:
    """Returns the file that has the log up to this checkpoint, once a longer run has gone back behind it."""
    return f"metrics-ba{checkpoint.step}{_version(file_name(checkpoint))}.jsonl"


def _open_file(location: str) -> Checkpoint | None:
    with local_copy(location) as path:
        return read_checkpoint(path, location if is_remote(location) else None) if path else None


def open_checkpoint(location: str) -> Checkpoint | None:
    """Reads a file, a model folder, or the newest checkpoint of a run's folder. Returns None if there is none."""
    path = Path(location)
    if path.name in (LATEST, _REMOTE_LATEST) and not location.startswith("http"):
        # The link is the least dependable thing in a folder: copies lose it, and a kill can leave it a step behind.
        return RunFolder(location.removesuffix(path.name) or ".").newest()
    if is_remote(location):
        return _open_file(location) if location.endswith((".pt", LINK_SUFFIX)) else RunFolder(location).newest()
    if path.is_dir() and not (path / "config.json").exists():
        return RunFolder(location).newest()
    return _open_file(location)


class RunFolder:
    """A run's files. They are written in the folder `local`, and from there reach `storage` if that is remote."""

    def __init__(self, location: str) -> None:
        self.storage = Location.of(location)
        self.location = str(self.storage)
        self.local = self.storage.working_folder("run")
        self._lease: Lease | None = None
        self._seen: list[str] | None = None  # The checkpoints that the start was decided on.
        self._damaged: list[str] = []

    def child(self, name: str) -> "RunFolder":
        return RunFolder(f"{self.location}/{name}")

    def wait_out_outages(self, seconds: float) -> None:
        self.storage.retry_seconds = seconds

    def check_writable(self) -> None:
        nearest = next(path for path in (self.local, *self.local.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"{self.local} cannot be written: {nearest} is no writable folder. Set another save_folder."
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. The lock is POSIX's, which forked workers do not inherit and a kill releases."""
        taken = f"Another run is writing to {self.location}. Wait for it to end, or set another save_folder."
        with contextlib.ExitStack() as stack:
            with disk_errors(self.local):
                self.local.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.local / ".lock").open("a+"))
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(taken) from None
            except OSError as error:
                notice(f"{self.local} cannot be locked ({error.strerror}), so take care to start only one run on it.")
            if self.storage.is_remote:
                lock.seek(0)  # It names this machine's last holder of the lease, which the lock shows to be dead.
                self._lease = stack.enter_context(Lease(self.location, taken, dead_owner=lock.read()))
                lock.truncate(0)
                print(self._lease.owner, end="", file=lock, flush=True)
            if self._seen not in (None, self.checkpoints()):
                raise UserError(f"Another run wrote to {self.location} while this one started. Run the command again.")
            yield

    def checkpoints(self) -> list[str]:
        """Returns the checkpoints' names, oldest first. Links are not used, since copies of a folder lose them."""
        return self._current(self.storage.names())

    def _current(self, names: list[str]) -> list[str]:
        superseded = self.superseded() if _SUPERSEDED in names else []
        present = sorted((name for name in names if step_of(name) >= 0), key=step_of)
        return [name for name in present if name not in superseded] or present  # The longer run may have been deleted.

    def superseded(self) -> list[str]:
        return self.read_text(_SUPERSEDED).split()

    def supersede(self, names: Sequence[str]) -> None:
        self.write_text(_SUPERSEDED, "".join(f"{name}\n" for name in dict.fromkeys([*self.superseded(), *names])))

    def forget_earlier_run(self) -> None:
        """Deletes the notes of a run that is overwritten or whose checkpoints are gone, as they would mislead."""
        for name in self.storage.names():
            if name == _SUPERSEDED or _KEPT_LOG.fullmatch(name):
                self.clear_text(name)

    def further_bests(self) -> list[str]:
        """Returns the best checkpoints that are kept beside `BEST`."""
        return [*filter(_FURTHER_BEST.fullmatch, self.storage.names())]

    def traces(self) -> list[str]:
        """Returns the files which show that a checkpoint was once saved here."""
        names = self.storage.names()
        self._seen = self._current(names) if self._seen is None else self._seen
        return sorted(
            name
            for name in names
            if name in (LATEST, _REMOTE_LATEST) or _CHECKPOINT.fullmatch(name.removesuffix(".corrupt"))
        )

    def open(self, name: str) -> Checkpoint | None:
        """Reads one of the checkpoints. Returns None, with a notice, if it is corrupt or gone."""
        try:
            found = _open_file(f"{self.location}/{name}")
        except Damaged as error:
            notice(f"{self.location}/{name} is corrupt ({error.reason}), so it is passed over.")
            self._damaged.append(name)
            return None
        if found is None:
            notice(f"{self.location}/{name} is listed but is not there, so it is passed over.")
        return found

    def _latest_stands_alone(self, found: Checkpoint | None) -> bool:
        """Returns whether `LATEST` may hold a checkpoint that no other file here does, as after copying only that."""
        latest = self.local / LATEST
        if self.storage.is_remote:
            return found is None and LATEST in self.storage.names()
        if not latest.is_file() or (latest.is_symlink() and latest.resolve().parent == self.local.resolve()):
            return found is None and latest.is_file() and step_of(latest.resolve().name) < 0
        return found is None or not filecmp.cmp(latest, found.path, shallow=False)

    def newest(self) -> Checkpoint | None:
        """Returns the newest whole checkpoint, or None for a folder that has never had one. It changes nothing."""
        self._seen = self.checkpoints()
        self._damaged = []
        found = next(filter(None, map(self.open, reversed(self._seen))), None)
        if self._latest_stands_alone(found) and (latest := self.open(LATEST)):
            found = latest if found is None or latest.step > found.step else found
        if found is None and (traces := self.traces()):
            raise UserError(
                f"{self.location} has had checkpoints, but none can be read now (it holds {', '.join(traces[:5])}). "
                "Restore one. To start from the beginning, delete those files or set another save_folder."
            )
        return found

    def tidy(self, newest: Checkpoint) -> None:
        """Renames the corrupt files that `newest` skipped, and repairs the link. The folder must be claimed."""
        for name in self._damaged:
            if name != LATEST and self.storage.can_delete:
                self.storage.rename(name, f"{name}.corrupt")
                notice(f"{self.location}/{name} is now named {name}.corrupt.")
        if step_of(name := file_name(newest)) >= 0:
            self._link(name)

    def read_text(self, name: str) -> str:
        """Returns a file's text, or an empty string if there is no such file."""
        return self.storage.read_text(name)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        # One name for all checkpoints, so that what a kill leaves behind is overwritten.
        temporary = temporary_for(self.local / (name if step_of(name) < 0 else "checkpoint"))
        with disk_errors(self.local / name), replacing(self.local / name, temporary) as file:
            yield file
        self.persist(name)

    def write_text(self, name: str, text: str) -> None:
        with self._writing(name) as file:
            file.write(text.encode(errors="backslashreplace"))

    def persist(self, name: str) -> None:
        """Makes a file of `local` outlast this machine."""
        if self._lease:
            self._lease.check(self.storage)
        with disk_errors(self.local / name):
            self.storage.persist(self.local / name)

    def save(self, name: str, content: dict[str, Any], record: Record) -> None:
        self.persist(METRICS)  # First, so that no checkpoint is ahead of its log.
        stored = {**vars(record), "origins": [vars(origin) for origin in record.origins]}
        with self._writing(name) as file:
            torch.save({**content, RECORD_KEY: {"format_version": FORMAT_VERSION, **stored}}, file)
        if name != BEST:
            self._link(name)
        elif self.storage.is_remote:
            (self.local / name).unlink()

    def best(self) -> Checkpoint | None:
        return _open_file(f"{self.location}/{BEST}") if BEST in self.storage.names() else None

    def remove_checkpoints(self) -> None:
        for name in self.storage.names():
            if name in (BEST, LATEST, _REMOTE_LATEST) or step_of(name) >= 0 or _FURTHER_BEST.fullmatch(name):
                self.remove(name)

    def rename(self, name: str, new_name: str) -> None:
        """In a store that cannot delete, the file stays under its old name too."""
        if self.storage.can_delete:
            self.storage.rename(name, new_name)
        else:
            self.copy_in(f"{self.location}/{name}", new_name)

    def copy_in(self, address: str, name: str) -> None:
        """Copies a file from anywhere. It raises `FileNotFoundError` if that is gone before it is opened."""
        with local_copy(address) as path:
            if path is None:
                raise FileNotFoundError(address)
            with path.open("rb") as original, self._writing(name) as file:
                shutil.copyfileobj(original, file)
        if self.storage.is_remote:
            (self.local / name).unlink()

    def _link(self, name: str) -> None:
        with disk_errors(self.local / LATEST):
            self.storage.link(LATEST, name)

    def may_be_unsynced(self, name: str) -> bool:
        """Returns whether a service that copies this folder elsewhere may not have copied the file yet."""
        path, mirror = self.local / name, current_mirror()
        if mirror is None or self.storage.is_remote or name in (self._seen or ()) or not path.exists():
            return False
        return mirror.may_lack(path)

    def free_scratch(self) -> None:
        """Frees the disk of checkpoints that are in the store, and of what a kill left of one."""
        temporary_for(self.local / "checkpoint").unlink(missing_ok=True)
        if self.storage.is_remote:
            for path in [*self.local.glob("ep*-ba*-rank0.pt")]:
                path.unlink()

    def remove(self, name: str) -> None:
        try:
            if self.storage.can_delete:
                self.storage.delete(name)
        except UserError as error:  # A store that only takes new objects is no reason to end a run.
            notice(f"{name} stays, as it cannot be deleted. {error}")

    def clear_text(self, name: str) -> None:
        """Deletes a text file, or empties it in a store that cannot delete."""
        if self.read_text(name):
            self.remove(name)
            if not self.storage.can_delete:
                self.storage.write_text(name, "")
