"""What a search has decided, found and spent. The same command goes on from it, after any kill."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError, first_line

T = TypeVar("T")

FILE = "auto.json"
FORMAT_VERSION = 1
LINEAR = "linear"
_SECONDS_BETWEEN_SAVES = 5


@dataclass(frozen=True)
class Route:
    """A finished route. Its score and its time are those of its export."""

    name: str
    score: float  # On the validation rows.
    megabytes: float  # Of the files that `serve` reads.
    milliseconds: float  # For one text.
    export: str  # Its folder, within the search's.
    commands: list[str]
    against_linear: dict[str, Any] | None
    model: str | None  # The name of the published model that it comes from.
    seconds_a_character: float  # In batches.


@dataclass
class State:
    inputs: str  # A hash of the rows, and of the raw text's files.
    spent: float = 0
    models: list[str] = field(default_factory=list)  # The names of those that the last command was given.
    decisions: dict[str, Any] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)
    not_tried: dict[str, str] = field(default_factory=dict)  # Each has its reason.
    tests: dict[str, Any] = field(default_factory=dict)  # By a hash of the test rows and the route's name.
    finished_with: list[Any] | None = None  # The options with which the search came to its end without a failure.


class Journal:
    def __init__(self, folder: Path, state: State, began: float) -> None:
        self.state = state
        self._path = folder / FILE
        self._zero = began - state.spent
        self._lock = threading.Lock()

    @property
    def spent(self) -> float:
        """The seconds of this command and of the earlier ones."""
        return time.monotonic() - self._zero

    @property
    def routes(self) -> dict[str, Route]:
        """The finished routes, without those of a model that is no longer asked for."""
        return {name: route for name, route in self.state.routes.items() if route.model in (None, *self.state.models)}

    @contextlib.contextmanager
    def changing(self) -> Iterator[State]:
        with self._lock:
            yield self.state
            self.state.spent = self.spent
            write_durably(self._path, json.dumps({"format_version": FORMAT_VERSION, **asdict(self.state)}, indent=1))

    def decided(self, question: str, decide: Callable[[], T]) -> T:
        """Returns what was decided earlier, or else decides. Work that has begun thus goes on as it began."""
        if question not in self.state.decisions:
            answer = decide()
            with self.changing() as state:
                state.decisions[question] = answer
        return self.state.decisions[question]

    def keep_time(self, is_over: threading.Event) -> None:
        while not is_over.wait(_SECONDS_BETWEEN_SAVES):
            with contextlib.suppress(OSError), self.changing():  # The next step meets a full disk too, and says so.
                pass


def _stored(folder: Path) -> State | None:
    if not (folder / FILE).exists():
        if any(path.name[0] != "." and path.name != "lost+found" for path in folder.iterdir()):
            raise UserError(f"{folder} holds files that are no earlier search. Name a new or empty folder as --out.")
        return None
    try:
        stored = json.loads((folder / FILE).read_bytes())
        if stored.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{folder} is from a later release. Upgrade bert-recipes.")
        return State(**stored | {"routes": {name: Route(**route) for name, route in stored["routes"].items()}})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{folder / FILE} is damaged. Restore it, or name another --out.") from None


@contextlib.contextmanager
def open_journal(folder: Path, inputs: str, began: float) -> Iterator[Journal]:
    """Holds the folder for one command. `began` is `time.monotonic()` at that command's start."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _stored(folder)  # A folder that is refused gets no lock file.
            stack.enter_context(FileLock(folder / ".auto.lock", timeout=0))
        except Timeout:
            raise UserError(f"Another search is at work in {folder}. Wait for it, or name another --out.") from None
        except OSError as error:
            raise UserError(f"{folder} cannot be written: {first_line(error)}. Name another --out.") from None
        state = _stored(folder) or State(inputs)
        if state.inputs != inputs:
            raise UserError(f"{folder} holds a search on other rows or text. Restore those, or name another --out.")
        journal, is_over = Journal(folder, state, began), threading.Event()
        with journal.changing():
            keeper = threading.Thread(target=journal.keep_time, args=(is_over,), daemon=True)
        keeper.start()
        stack.callback(keeper.join)
        stack.callback(is_over.set)
        yield journal
