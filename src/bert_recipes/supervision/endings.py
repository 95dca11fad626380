"""Why a run ends before its last step, in words for the user."""

import dataclasses
import json
import signal
import traceback
from dataclasses import dataclass

from bert_recipes.errors import UserError, first_line, is_out_of_memory

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_STATUSES = tuple(128 + number for number in (*STOP_SIGNALS, signal.SIGHUP))
GO_ON = "Run the same command to go on."
FAILURE_FILE = "failure.txt"
_USE_LESS = "Lower device_train_microbatch_size, or pass model.gradient_checkpointing=true."


@dataclass(frozen=True)
class Ending:
    status: int  # The exit status: 128 plus the signal for a stop, 2 for a `UserError`, and 1 for other failures.
    message: str
    rank: int
    trace: str = ""
    aftermath: str = ""  # What became of the work so far.

    @property
    def is_stop(self) -> bool:
        return self.status in STOP_STATUSES

    def text(self, name_rank: bool = True) -> str:
        """Returns what is printed. The cause comes after the traceback, where it is seen first."""
        if self.is_stop:
            return " ".join(filter(None, (self.message, self.aftermath, GO_ON)))
        cause = f"error: {f'rank {self.rank}: ' if name_rank else ''}{self.message}"
        return "\n".join(filter(None, (self.trace.rstrip(), cause, self.aftermath)))

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Ending":
        return cls(**json.loads(text))


class Stopped(Exception):
    """Raised on all ranks at once, between two steps, when any of them has been asked to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def stopped(number: int, rank: int) -> Ending:
    cause = "the loss of its launcher" if number == signal.SIGHUP else signal.Signals(number).name
    return Ending(128 + number, f"Stopped by {cause}.", rank)


def vanished(rank: int, number: int | None = None) -> Ending:
    """Describes a process that died without a report. `number` is the signal that ended it, if that is known."""
    if number not in (None, signal.SIGKILL):
        return Ending(1, f"It crashed with {signal.Signals(number).name}, outside Python. {GO_ON}", rank)
    how = "was killed by SIGKILL" if number else "was killed, crashed, or lost its machine"
    return Ending(1, f"It {how}. {GO_ON} If the system killed it for lack of memory: {_USE_LESS}", rank)


def of_exception(error: Exception, rank: int, memory_advice: str = "") -> Ending:
    if isinstance(error, Stopped):
        return stopped(error.number, rank)
    if isinstance(error, UserError):
        return Ending(2, str(error), rank)
    if is_out_of_memory(error):
        return Ending(2, f"Out of memory ({first_line(error)[:200]}). {memory_advice or _USE_LESS}", rank)
    return Ending(1, f"{type(error).__name__}: {first_line(error)}", rank, "".join(traceback.format_exception(error)))
