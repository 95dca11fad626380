"""One type for a folder that is on a disk or in an object store.

This module is quick to import, and making a `Location` touches nothing. A store's client opens at the first request.
"""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

from bert_recipes.durable import flush_to_disk, replacing, temporary_for, write_durably
from bert_recipes.errors import UserError
from bert_recipes.stores import is_remote
from bert_recipes.stores.buckets import Bucket, Editable, download_url, is_editable, open_bucket
from bert_recipes.stores.outages import retry_during_outage, unreachable

T = TypeVar("T")

LINK_SUFFIX = ".symlink"  # Composer's stand-in for a link in a store: an object that holds the key of another.


class Location(ABC):
    """A folder, whose files are reached by their names in it. `str` gives its address, with no slash at the end.

    A `LocalFolder` fails with an `OSError`, since only its caller knows the fix. A `Store` fails with a `UserError`.
    """

    is_remote: bool
    can_delete: bool  # Whether `delete` and `rename` may be called.
    retry_seconds = 0.0  # How long to retry during an outage. With 0, a wrong address is reported at once.

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/") or address[:1]

    @staticmethod
    def of(address: str | Path) -> "Location":
        """Returns the folder at a path or a URL."""
        return Store(str(address)) if is_remote(str(address)) else LocalFolder(address)

    def __str__(self) -> str:
        return self.address

    @abstractmethod
    def working_folder(self, purpose: str) -> Path:
        """Returns the folder on this machine in which files are written before `persist`. A rerun gets the same."""

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the names in the folder, or none if it does not exist. A store also lists those further down."""

    @abstractmethod
    def read_bytes(self, name: str) -> bytes:
        """Returns a file's content. It raises `FileNotFoundError` if there is no such file."""

    def read_text(self, name: str) -> str:
        """Returns a file's text, or an empty string if there is no such file."""
        try:
            return self.read_bytes(name).decode("utf-8-sig", "replace")
        except (FileNotFoundError, NotADirectoryError):
            return ""

    @abstractmethod
    def write_text(self, name: str, text: str) -> None:
        """Writes a file, whole or not at all."""

    @abstractmethod
    def persist(self, file: Path) -> None:
        """Makes a file of the working folder outlast this machine."""

    @abstractmethod
    def link(self, name: str, target: str) -> None:
        """Makes `name` stand for the file `target` of this folder."""

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes a file, if it exists."""


class LocalFolder(Location):
    """A folder on this machine's disks."""

    is_remote = False
    can_delete = True

    def __init__(self, address: str | Path) -> None:
        super().__init__(os.path.expanduser(address))  # noqa: PTH111 - Messages show the path as it was typed.
        self.path = Path(self.address)

    def working_folder(self, purpose: str) -> Path:
        return self.path

    def names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()] if self.path.is_dir() else []

    def read_bytes(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write_text(self, name: str, text: str) -> None:
        write_durably(self.path / name, text)

    def persist(self, file: Path) -> None:
        flush_to_disk(file)

    def link(self, name: str, target: str) -> None:
        """Makes a symbolic link, or else a copy: mounted buckets and some drives have no links."""
        link = self.path / name
        if link.resolve() == (self.path / target).resolve():
            return
        temporary = temporary_for(link)
        temporary.unlink(missing_ok=True)
        try:
            temporary.symlink_to(target)
        except OSError:
            with replacing(link, temporary) as file, (self.path / target).open("rb") as original:
                shutil.copyfileobj(original, file)
        else:
            temporary.replace(link)

    def rename(self, name: str, new_name: str) -> None:
        (self.path / name).replace(self.path / new_name)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


@contextlib.contextmanager
def reaching(address: str) -> Iterator[None]:
    """Turns any error in the block into a `UserError` that names `address`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each storage back end has its own exception types.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise UserError(f"The disk is too full for a copy of {address}. Point TMPDIR at a larger one.") from None
        raise unreachable(address, error) from None


class Store(Location):
    """A folder in an object store."""

    is_remote = True

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.can_delete = is_editable(address)

    def _request(self, action: Callable[[], T]) -> T:
        with reaching(self.address):
            return retry_during_outage(action, self.address, self.retry_seconds)

    @functools.cached_property
    def _opened(self) -> tuple[Bucket, str]:
        return self._request(lambda: open_bucket(self.address + "/"))

    @property
    def _bucket(self) -> Bucket:
        return self._opened[0]

    @property
    def _prefix(self) -> str:
        return self._opened[1]

    def working_folder(self, purpose: str) -> Path:
        digest = hashlib.sha256(self.address.encode()).hexdigest()[:16]
        return Path(tempfile.gettempdir(), f"bert-recipes-{purpose}-{digest}")

    def names(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._request(lambda: self._bucket.keys(self._prefix))]

    def download(self, name: str, target: Path) -> bool:
        """Copies an object to `target`. Returns False if there is no such object, and raises if access is denied."""

        def attempt() -> bool:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._bucket.download(self._prefix + name, target)
            except FileNotFoundError:
                return False
            return True

        return self._request(attempt)

    def download_linked(self, name: str, target: Path) -> bool:
        """Downloads the object `name`, or else the one that `link` has made it stand for."""
        if not name.endswith(LINK_SUFFIX) and self.download(name, target):
            return True
        key = self.read_text(name.removesuffix(LINK_SUFFIX) + LINK_SUFFIX)
        return bool(key) and Store(f"{self}/".removesuffix(self._prefix)).download(key, target)

    def upload(self, name: str, source: Path) -> None:
        self._request(lambda: self._bucket.upload(self._prefix + name, source))

    def read_bytes(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            if not self.download(name, Path(folder, "object")):
                raise FileNotFoundError(f"There is no object {self}/{name}")
            return Path(folder, "object").read_bytes()

    def write_text(self, name: str, text: str) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(text.encode())
            file.flush()
            self.upload(name, Path(file.name))

    def persist(self, file: Path) -> None:
        self.upload(file.name, file)

    def link(self, name: str, target: str) -> None:
        self.write_text(name + LINK_SUFFIX, self._prefix + target)

    def rename(self, name: str, new_name: str) -> None:
        self._request(lambda: cast(Editable, self._bucket).copy(self._prefix + name, self._prefix + new_name))
        self.delete(name)

    def delete(self, name: str) -> None:
        self._request(lambda: cast(Editable, self._bucket).delete(self._prefix + name))


@contextlib.contextmanager
def local_copy(address: str) -> Iterator[Path | None]:
    """Yields the path of the file at `address`, or None if there is none. A download lasts until the block ends."""
    if not is_remote(address):
        yield Path(address) if Path(address).exists() else None
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "download")
        if address.lower().startswith(("http://", "https://")):
            with reaching(address), contextlib.suppress(FileNotFoundError):
                download_url(address, copy)
            yield copy if copy.exists() else None
        else:
            parent, _, name = address.rpartition("/")
            yield copy if Store(parent).download_linked(name, copy) else None
