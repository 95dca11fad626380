"""How a command ends: what it returns or raises, and the exit status that this gives a process."""

import contextlib
import io
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bert_recipes.console import is_local_leader
from bert_recipes.errors import UserError
from bert_recipes.stores import is_remote

if TYPE_CHECKING:
    from bert_recipes.supervision.endings import Ending

_WAIT_FOR_LEADER_SECONDS = 20


@dataclass(frozen=True)
class Run:
    """A run that has ended. Local places are `Path`s, and those in an object store are texts.

    Attributes:
        folder: Where the run was saved. It is None if `save_folder` is empty.
        checkpoint: The best checkpoint of a fine-tuning run, and else the newest one.
        metrics: That checkpoint's `step` and evaluation scores, and the last step's `train_loss`.
    """

    folder: Path | str | None
    checkpoint: Path | str | None
    metrics: dict[str, Any]


def as_place(location: str) -> Path | str:
    """Returns a local place as a `Path`. One in an object store stays a text, as a `Path` would drop a slash."""
    return location if is_remote(location) else Path(location).expanduser()


class Stopped(KeyboardInterrupt):
    """A signal has stopped the command's processes, and they have saved their work."""

    def __init__(self, status: int) -> None:
        super().__init__(signal.Signals(status - 128).name)
        self.status = status


class RankFailed(UserError):
    """A rank of a launched run has failed. The launcher has printed the cause already."""

    def __init__(self, ending: "Ending") -> None:
        super().__init__(ending.message)
        self.ending = ending


@contextlib.contextmanager
def exit_on_errors() -> Iterator[None]:
    """Ends the process if the block fails. A `UserError` gives one message on stderr and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except Stopped as stop:
        raise SystemExit(stop.status) from None
    except RankFailed as failure:
        raise SystemExit(failure.ending.status) from None
    except UserError as error:
        if not is_local_leader():
            # Only the first rank's output reaches the terminal, and the launcher ends it as soon as another rank
            # exits. It will most likely meet the same mistake, so it gets the time to say so.
            time.sleep(_WAIT_FOR_LEADER_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
