"""Downloads whole files of one commit of a hub data set, and checks them against the hub's listing."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from bert_recipes.console import amount, notice
from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.hub_requests import BrokenTransfer, ask_hub, failed_response

_BYTES_HASHED_AT_ONCE = 1 << 20
_DOWNLOADS_OF_A_DAMAGED_FILE = 3


@dataclass
class Download:
    """One file to download. With no `folder` it goes to the hub's cache, from which nothing is ever deleted."""

    dataset: str
    revision: str
    name: str  # The path in the repository.
    size: int
    sha256: str | None  # The hub lists it for large files only.
    folder: Path | None
    _checked: Path | None = None

    def __str__(self) -> str:
        return f"{self.name} of {self.dataset}"

    def _copies(self) -> list[Path]:
        """Returns the finished copies on this machine, which may be damaged."""
        cached = huggingface_hub.try_to_load_from_cache(
            self.dataset, self.name, revision=self.revision, repo_type="dataset"
        )
        places = [self.folder / self.name] if self.folder else []
        places += [Path(cached)] if isinstance(cached, str) else []
        return [path for path in places if path.is_file()]

    def bytes_to_fetch(self) -> int:
        return 0 if self._copies() else self.size

    def _is_intact(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        if self.sha256 is None:
            return True
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BYTES_HASHED_AT_ONCE):
                digest.update(block)
        return digest.hexdigest() == self.sha256

    def path(self) -> Path:
        """Returns an intact copy, which is downloaded if this machine has none."""
        if self._checked is None:
            self._checked = next(filter(self._is_intact, self._copies()), None) or self._download()
        return self._checked

    def _download(self) -> Path:
        target = self.folder or Path(huggingface_hub.constants.HF_HUB_CACHE)
        for _ in range(_DOWNLOADS_OF_A_DAMAGED_FILE):
            if damaged := self._copies():
                notice(f"{damaged[0]} is not what the hub lists, so the file is downloaded again.")
            try:
                self._check_room(target)
                path = ask_hub(self._request, str(self))
            except OSError as error:
                raise UserError(
                    f"{self} cannot be saved in {target}: {first_line(error)}. Mend that, and run the same command."
                ) from None
            if self._is_intact(path):
                self._delete_unfinished_downloads()
                return path
        raise UserError(f"{self} arrives damaged each time. Check your proxy or HF_ENDPOINT, and run the same command.")

    def _delete_unfinished_downloads(self) -> None:
        """Deletes the partial files that killed downloads leave, since newer clients give each try its own file."""
        for path in [*self.folder.rglob("*.incomplete")] if self.folder else ():
            path.unlink()

    def _check_room(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        usage = shutil.disk_usage(target)
        arrived = sum(path.stat().st_size for path in target.rglob("*.incomplete")) if self.folder else 0
        if usage.total and usage.free + arrived < self.size:
            raise UserError(
                f"There is too little disk space: {self} needs {amount(self.size)}, and {target} has "
                f"{amount(usage.free)} free. Make room, and run the same command. It keeps what is done."
            )

    def _request(self) -> Path:
        try:
            path = huggingface_hub.hf_hub_download(
                self.dataset,
                self.name,
                repo_type="dataset",
                revision=self.revision,
                local_dir=self.folder,
                force_download=bool(self._copies()),  # The client would hand back the damaged copy.
            )
        except Exception as error:
            is_about_the_disk = isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError)
            if is_about_the_disk or failed_response(error) is not None:
                raise
            # A short file is a bare OSError, and the Xet transfer's failures have no class of their own either.
            raise BrokenTransfer(first_line(error)) from error
        return Path(path)

    def release(self) -> None:
        if self.folder:
            (self.folder / self.name).unlink(missing_ok=True)
            self._checked = None
