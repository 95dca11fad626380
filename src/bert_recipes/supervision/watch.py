"""One rank's watch over its run: it hears signals and the other ranks, and sees an early end through.

A stop normally happens in the main thread, at the step's end. A thread stands by for when that takes too long, or
when the main thread is stuck. Python runs signal handlers in the main thread only, so signals come through a pipe.
"""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any

from bert_recipes.console import end_bar, is_local_leader, print_line
from bert_recipes.errors import UserError, first_line, is_out_of_memory
from bert_recipes.supervision import endings
from bert_recipes.supervision.endings import STOP_SIGNALS, Ending, Stopped
from bert_recipes.supervision.launcher import REPORT_FD, find_launcher

if TYPE_CHECKING:
    from bert_recipes.supervision.coordinator import Coordinator

_POLL_SECONDS = 0.2
_WAIT_FOR_LEADER_SECONDS = 20


def _leave_to_the_watch(*_: object) -> None:
    """A handler must be set for Python to write the signal into the pipe."""


class BaseWatch(ABC):
    """A context around a run, which sees an early end through. The run fills in the attributes as it gets further."""

    def __init__(self, grace_period: float) -> None:
        self.grace_period = grace_period
        self.signal = 0  # The first stop signal that this process got.
        self.is_training = False  # From now on, the run looks at `signal` after each step.
        self.allowance: Callable[[], float] = lambda: 0.0  # Seconds that the step may go on after a signal.
        # Saves the last completed step, and says what came of it. It is told whether a step may still be running.
        self.rescue: Callable[[bool], str] = lambda stepping: ""
        self.rescue_limit: Callable[[], float] = lambda: self.grace_period
        self.memory_advice: Callable[[], str] = lambda: ""
        self.cleanup = contextlib.ExitStack()  # It is closed only after the rescue, which needs the folder's lock.
        self._write_failure: Callable[[str], None] | None = None

    @abstractmethod
    def join_ranks(self) -> None:
        """Must be called once the process group exists."""

    @abstractmethod
    def finish(self) -> None:
        """Must be called when all work is saved, and before the ranks part. Rank 0 may then leave without alarm."""

    def record_failures(self, location: str, write: Callable[[str], None]) -> None:
        self._write_failure = write

    def _try_rescue(self, stepping: bool) -> str:
        try:
            return self.rescue(stepping)
        except Exception as error:  # Whatever broke the run may break this too, and must stay the root cause.
            return f"The last step could not be saved: {first_line(error)}."

    def _recorded(self, ending: Ending) -> Ending:
        if self._write_failure and not ending.is_stop:
            with contextlib.suppress(Exception):  # The disk or the store may be what failed. It is printed anyway.
                self._write_failure(ending.text() + "\n")
        return ending


class Watch(BaseWatch):
    """The watch of a process that does nothing but train. An early end exits the process."""

    def __init__(self, grace_period: float) -> None:
        self._launcher, grace_period = find_launcher(grace_period)
        super().__init__(grace_period)
        self._rank = int(os.environ.get("RANK", "0"))
        self._ranks = int(os.environ.get("WORLD_SIZE", "1"))
        self._coordinator: Coordinator | None = None
        self._concluding = threading.Lock()
        self._closed = False
        self._is_stuck = False

    def __enter__(self) -> "Watch":
        self._pipe = os.pipe()
        os.set_blocking(self._pipe[1], False)
        self._earlier_pipe = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        self._earlier_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self.take_signals()
        self._thread = threading.Thread(target=self._stand_by, daemon=True)
        self._thread.start()
        return self

    def take_signals(self) -> None:
        """Must be called again after Composer is imported, which sets handlers of its own."""
        for number in STOP_SIGNALS:
            signal.signal(number, _leave_to_the_watch)

    def join_ranks(self) -> None:
        if self._ranks > 1:
            from bert_recipes.supervision.coordinator import Coordinator

            self._coordinator = Coordinator(self._rank, self._ranks)

    def record_failures(self, location: str, write: Callable[[str], None]) -> None:
        super().record_failures(location, write)
        self._tell_launcher(folder=location)

    def _tell_launcher(self, **news: Any) -> bool:
        """Returns whether a launcher of ours has got the news."""
        if REPORT_FD not in os.environ or os.getppid() != self._launcher:
            return False
        with contextlib.suppress(OSError):  # Its file is on a disk that may be full.
            line = (json.dumps(news) + "\n").encode()
            return os.write(int(os.environ[REPORT_FD]), line) == len(line)
        return False

    def _listen(self) -> None:
        heard = os.read(self._pipe[0], 256) if wait(self._pipe[:1], _POLL_SECONDS) else b""
        orphaned = self._launcher and os.getppid() != self._launcher
        number = next((n for n in heard if n in STOP_SIGNALS), signal.SIGHUP if orphaned else 0)
        if number and not self.signal:
            self.signal = number
            if self._coordinator:
                self._coordinator.post(endings.stopped(number, self._rank))

    def _stand_by(self) -> None:
        deadline = None
        while not self._closed:
            self._listen()
            ending = endings.stopped(self.signal, self._rank) if self.signal else None
            if self._coordinator:
                self._coordinator.check_exchanges()
                ending = self._coordinator.roll_call() if self._rank else self._coordinator.notice()
            if ending and ending.is_stop and not (self._coordinator and self._rank):
                deadline = deadline or time.monotonic() + self.allowance()
                if time.monotonic() < deadline:
                    continue
            if ending and not self._closed and self._concluding.acquire(blocking=False):
                try:
                    ending = self._conclude(ending)
                    self._report(ending)
                finally:
                    os._exit(ending.status)

    def _conclude(self, ending: Ending) -> Ending:
        coordinator = self._coordinator
        if coordinator is None:
            return self._recorded(self._rescued(ending))
        coordinator.post(ending)
        if self._rank:
            verdict = coordinator.await_verdict(ending)
            return self._recorded(verdict) if coordinator.is_lost else verdict
        ending = self._rescued(coordinator.notice() or ending)

        def judge(cause: Ending) -> Ending:
            return self._recorded(dataclasses.replace(cause, aftermath=ending.aftermath))

        return coordinator.decide(ending, judge)

    def _rescued(self, ending: Ending) -> Ending:
        """A GPU that waits for a lost rank may never hand over its weights, and the cause must get out even then."""
        stepping = threading.current_thread() is self._thread
        limit = self.rescue_limit()
        outcomes = [f"The last step could not be saved within {limit:.0f} s."]
        rescuer = threading.Thread(target=lambda: outcomes.append(self._try_rescue(stepping)), daemon=True)
        rescuer.start()
        rescuer.join(limit)
        self._is_stuck = rescuer.is_alive()
        return dataclasses.replace(ending, aftermath=outcomes[-1])

    def _report(self, ending: Ending) -> None:
        end_bar()  # The main thread may be stuck, and never get to it.
        if self._tell_launcher(ending=dataclasses.asdict(ending)):
            return
        if self._coordinator is None and not is_local_leader() and not ending.is_stop:
            # Only the first rank's output reaches the terminal, and the launcher ends it as soon as another rank
            # exits. It will most likely meet the same mistake, so it gets the time to say so.
            wait(self._pipe[:1], _WAIT_FOR_LEADER_SECONDS)
        elif not is_local_leader() and not (self._coordinator and self._coordinator.is_lost):
            return
        print_line(ending.text(name_rank=self._ranks > 1), sys.stderr)

    def finish(self) -> None:
        self._concluding.acquire()  # If the thread has it, that thread ends the process.
        self._closed = True
        os.write(self._pipe[1], b"\0")
        self._thread.join()
        self._concluding.release()
        with contextlib.suppress(BlockingIOError):
            os.set_blocking(self._pipe[0], False)
            os.read(self._pipe[0], 256)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.finish()
        ending = None
        try:
            with self.cleanup:
                if isinstance(error, Exception):
                    ending = self._conclude(endings.of_exception(error, self._rank, self.memory_advice()))
                elif isinstance(error, SystemExit) and error.code in [128 + number for number in STOP_SIGNALS]:
                    ending = endings.stopped(int(error.code) - 128, self._rank)  # Composer's handler, at its import.
                if ending:  # Raised inside the clean-up, so that wandb marks the run as unfinished.
                    self._report(ending)
                    if self._is_stuck:  # The clean-up would be too.
                        os._exit(ending.status)
                    raise SystemExit(ending.status) from None
        finally:
            signal.set_wakeup_fd(self._earlier_pipe)
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)
            for end in self._pipe:
                os.close(end)


class InProcessWatch(BaseWatch):
    """The watch of a run that shares its process with the user's program, as in a notebook. It never exits.

    A stop signal lets the step end and be saved. It then has the effect that it would have had without the run.
    """

    def __enter__(self) -> "InProcessWatch":
        is_main = threading.current_thread() is threading.main_thread()  # No other thread may set handlers.
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main}
        self._earlier_handlers = {number: handler for number, handler in handlers.items() if handler is not None}
        self.take_signals()
        return self

    def take_signals(self) -> None:
        """Must be called again after Composer is imported, which sets handlers that exit the process."""
        for number, earlier in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_IGN if earlier == signal.SIG_IGN else self._hear)

    def _hear(self, number: int, frame: object) -> None:
        can_wait = self.is_training and not (self.signal and number == signal.SIGINT)  # A second Ctrl-C cannot.
        self.signal = self.signal or number
        if not can_wait:
            raise KeyboardInterrupt

    def join_ranks(self) -> None:
        """There is only one rank."""

    def finish(self) -> None:
        self.is_training = False

    def _conclude(self, error: BaseException) -> None:
        """Saves the last completed step, and says so."""
        self.is_training = False
        aftermath = self._try_rescue(stepping=False)
        if aftermath:
            print_line(aftermath, sys.stderr)
        if not isinstance(error, Exception) or isinstance(error, Stopped):
            return
        ending = endings.of_exception(error, 0, self.memory_advice())
        self._recorded(dataclasses.replace(ending, aftermath=aftermath))
        if is_out_of_memory(error):
            raise UserError(ending.message) from error

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        try:
            with self.cleanup:
                if error:
                    self._conclude(error)
                    raise error  # Inside the clean-up, so that wandb marks the run as unfinished.
        finally:
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)
            if self.signal and self.signal != signal.SIGINT:
                signal.raise_signal(self.signal)
            if self.signal:
                raise KeyboardInterrupt from None
