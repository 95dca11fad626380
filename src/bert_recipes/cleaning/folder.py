"""The output of `clean`. It has no visible file until all are whole, and each stage has a hidden folder till then."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bert_recipes.corpus.manifest import check_version, read_revisions
from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.folders import CLEANED, CLEANING
from bert_recipes.stores.location import LocalFolder

REMOVED = ".removed"
FORMAT_VERSION = 1
_LOCK = ".lock"


def digest_of(*settings: object) -> str:
    return hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]


def check_is_free(out: Path) -> None:
    is_ours = (out / CLEANING).exists() or (out / CLEANED).exists()
    if out.is_file() or (
        out.is_dir() and not is_ours and {path.name for path in out.iterdir()} - {_LOCK, "lost+found"}
    ):
        raise UserError(f"{out} already has other files. Name a new or empty folder as --out.")


def _stored_report(out: Path) -> dict[str, Any] | None:
    if not (path := out / CLEANED).exists():
        return None
    try:
        report = json.loads(path.read_bytes())
        check_version(report["format_version"], FORMAT_VERSION, str(path))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Name another --out.") from None
    return report


def earlier_revisions(out: Path) -> dict[str, str]:
    """Returns the commit of the hub data set that the folder was begun with."""
    report = _stored_report(out)
    return report["revisions"] if report else read_revisions(LocalFolder(out / CLEANING))


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._work = folder.absolute() / CLEANING

    def stage(self, name: str, *settings: object) -> Path:
        """Returns the folder of a stage with these settings. What the stage has made with others is deleted."""
        own = self._work / f"{name}-{digest_of(*settings)}"
        for other in {*self._work.glob(f"{name}-*")} - {own}:
            shutil.rmtree(other)
        own.mkdir(parents=True, exist_ok=True)
        return own

    def publish(self, written: Path, report: dict[str, Any]) -> None:
        for name in ("kept", "removed"):
            (written / name).mkdir(exist_ok=True)
        write_durably(
            self._work / "staged.json", json.dumps([written.name, {"format_version": FORMAT_VERSION, **report}])
        )

    def finished_report(self) -> dict[str, Any] | None:
        """Moves what is published into place, also after a kill. It returns the report, if there is one."""
        if (staged := self._work / "staged.json").exists() and not (self.folder / CLEANED).exists():
            name, report = json.loads(staged.read_bytes())
            for path in (self._work / name / "kept").glob("[!.]*"):
                path.replace(self.folder / path.name)
            if not (self.folder / REMOVED).exists():
                (self._work / name / "removed").replace(self.folder / REMOVED)
            write_durably(self.folder / CLEANED, json.dumps(report, indent=2) + "\n")
        if report := _stored_report(self.folder):
            shutil.rmtree(self._work, ignore_errors=True)
        return report


@contextlib.contextmanager
def open_output(out: Path) -> Iterator[Output]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / _LOCK, timeout=0):
            yield Output(out)
    except Timeout:
        raise UserError(f"Another command is writing to {out}. Wait for it, or name another --out.") from None
    except OSError as error:
        raise UserError(f"{out} cannot be written: {first_line(error)}. Mend that, and run the same command.") from None
