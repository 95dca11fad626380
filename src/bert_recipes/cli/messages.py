"""Reports a user's mistake in the same way for every command: one message on stderr, no traceback, exit status 2."""

import contextlib
import io
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from bert_recipes.console import is_local_leader
from bert_recipes.errors import UserError, suggest

_WAIT_FOR_LEADER_SECONDS = 20


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Prints a `UserError` that is raised in the block, and exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except UserError as error:
        if not is_local_leader():
            # Only the first rank's output reaches the terminal, and the launcher ends it as soon as another rank
            # exits. It will most likely meet the same mistake, so it gets the time to say so.
            time.sleep(_WAIT_FOR_LEADER_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None


class Parser(ArgumentParser):
    """Raises a `UserError` for a wrong command line, and suggests the nearest flag for a misspelt one."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(formatter_class=RawDescriptionHelpFormatter, **kwargs)

    def parse_args(self, args: Sequence[str] | None = None) -> Namespace:  # type: ignore[override]
        parsed, unknown = self.parse_known_args(args)
        self.refuse_unknown(unknown)
        return parsed

    def parse_intermixed_args(self, args: Sequence[str] | None = None) -> Namespace:  # type: ignore[override]
        parsed, unknown = self.parse_known_intermixed_args(args)
        self.refuse_unknown(unknown)
        return parsed

    def refuse_unknown(self, unknown: Sequence[str]) -> None:
        """Raises a `UserError` if `parse_known_args` has left any arguments over."""
        if not unknown:
            return
        message = f"unrecognized arguments: {' '.join(unknown)}"
        if not unknown[0].startswith("--"):
            self.error(message)
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        misspelt = unknown[0].split()[0].partition("=")[0]
        raise UserError(f"{message}. {suggest(misspelt, flags, 'flags')}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def count(text: str) -> int:
    """Parses a flag's value as a positive integer, for argparse's `type`."""
    if not text.isdigit() or not int(text):
        raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)
