"""Makes a command fail if what it prints is lost, as on a full disk."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

from bert_recipes.console import notice, print_line, take_output_error
from bert_recipes.errors import UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _stand_in(descriptor: int) -> TextIO:
    """Returns a stream whose writes fail, for a closed one. Otherwise the next opened file would get its number."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    os.set_inheritable(descriptor, True)
    return os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False)


def check_output() -> None:
    """Raises if some of stdout has been lost. If a pipe's reader has left, it exits quietly, as Unix tools do."""
    error = take_output_error()
    if isinstance(error, BrokenPipeError):
        raise SystemExit(128 + signal.SIGPIPE)
    if error:
        raise UserError(f"The output cannot be written: {error.strerror}. Send it to another file, or make room.")


def print_result(text: str, stream: TextIO | None = None) -> None:
    """Prints a result on `stream` or stdout, and ends the command at once if that fails."""
    print_line(text, stream or sys.stdout)
    check_output()


@contextlib.contextmanager
def checked_output(is_training: bool = False) -> Iterator[None]:
    """Lets the block finish its work whatever becomes of stdout, and then raises if any of that was lost.

    A training run's result is its folder, so it still succeeds.
    """
    sys.stdout = sys.stdout or _stand_in(1)
    sys.stderr = sys.stderr or _stand_in(2)
    take_output_error()
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise UserError(f"{error.filename or 'A file'} cannot be written: {error.strerror}. Make room.") from None
    if not is_training:
        check_output()
    elif (lost := take_output_error()) and not isinstance(lost, BrokenPipeError):
        notice(f"The output could not be written: {lost.strerror}. The run went on without it.")
