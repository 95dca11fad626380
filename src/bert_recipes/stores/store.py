"""A folder in an object store."""

import contextlib
import errno
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

from bert_recipes.errors import UserError
from bert_recipes.stores.buckets import Editable, open_bucket
from bert_recipes.stores.outages import patiently, unreachable

T = TypeVar("T")


@contextlib.contextmanager
def reaching(location: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each storage back end has its own kinds.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise UserError(f"The disk is too full for a copy of {location}. Point TMPDIR at a larger one.") from None
        raise unreachable(location, error) from None


class Store:
    """Any failure is a `UserError`. `patience` starts at 0, so that a wrong address is reported at once."""

    def __init__(self, location: str) -> None:
        self.location, self.patience = location.rstrip("/"), 0.0
        self._bucket, self.prefix = self._ask(lambda: open_bucket(self.location + "/"))
        # Google Cloud Storage keeps all objects, whichever kind of credentials reaches it.
        self.can_delete = isinstance(self._bucket, Editable) and not location.startswith("gs://")

    def _ask(self, action: Callable[[], T]) -> T:
        with reaching(self.location):
            return patiently(action, self.location, self.patience)

    def names(self) -> list[str]:
        """Of the objects at any depth."""
        return [key.removeprefix(self.prefix) for key in self._ask(lambda: self._bucket.keys(self.prefix))]

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such object. One that may not be read is an error."""

        def attempt() -> bool:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._bucket.download(self.prefix + name, target)
            except FileNotFoundError:
                return False
            return True

        return self._ask(attempt)

    def upload(self, name: str, source: Path) -> None:
        self._ask(lambda: self._bucket.upload(self.prefix + name, source))

    def read_text(self, name: str) -> str:
        """Empty if there is no such object."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "object")
            return copy.read_text("utf-8", "replace") if self.download(name, copy) else ""

    def write_text(self, name: str, text: str) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(text.encode())
            file.flush()
            self.upload(name, Path(file.name))

    def delete(self, name: str) -> None:
        """Only for a store that `can_delete`, as is `rename`."""
        self._ask(lambda: cast(Editable, self._bucket).delete(self.prefix + name))

    def rename(self, name: str, new_name: str) -> None:
        self._ask(lambda: cast(Editable, self._bucket).copy(self.prefix + name, self.prefix + new_name))
        self.delete(name)
