"""Shows a scorer's progress on stderr: a bar in a terminal, and an occasional line in a log."""

import sys
import time

from bert_recipes.console import print_line

_WIDTH = 24
_SECONDS_BETWEEN = {True: 0.1, False: 15.0}  # The key says whether stderr is a terminal.


class ProgressBar:
    def __init__(self, title: str) -> None:
        self._title = title
        self._is_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._shown = self._start

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done < total and now - self._shown < _SECONDS_BETWEEN[self._is_terminal]:
            return
        self._shown = now
        seconds = now - self._start
        timing = f"{seconds * (total - done) / done:,.0f} s left" if done < total else f"{seconds:,.1f} s"
        line = f"[{'#' * (_WIDTH * done // total):<{_WIDTH}}] {100 * done // total:3}% {self._title}, {timing}"
        if not self._is_terminal:
            print_line(line, sys.stderr)
        else:  # The escape sequence clears the rest of the previous bar.
            print(f"\r{line}\x1b[K", end="" if done < total else "\n", file=sys.stderr, flush=True)
