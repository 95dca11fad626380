"""The watch over a run that shares its process with the user's program, as in a notebook. It never exits."""

import dataclasses
import signal
import sys
import threading

from bert_recipes.console import print_line
from bert_recipes.errors import UserError, is_out_of_memory
from bert_recipes.supervision import endings
from bert_recipes.supervision.endings import STOP_SIGNALS, Stopped
from bert_recipes.supervision.watch import BaseWatch


class InProcessWatch(BaseWatch):
    """A stop signal lets the step end and be saved. It then has the effect that it would have had without the run."""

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
