"""Carries out the steps of a route. Each is an ordinary command, which is printed and has its output in a log."""

import contextlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.config.load import load_recipe
from bert_recipes.console import collected_messages, notice, say
from bert_recipes.errors import UserError
from bert_recipes.inference.export import Forms, export
from bert_recipes.runlog import COLLAPSED, RESULTS
from bert_recipes.suites.jobs import Job, Suite
from bert_recipes.suites.runner import Runner, Train

LOG = "log.txt"


class Signalled(BaseException):
    """A stop signal has ended a run, which has saved its work."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class Steps:
    """`commands` are the functions of `bert_recipes` by their names, and `spell` turns keys into `key=value`."""

    folder: Path
    commands: Mapping[str, Callable[..., object]]
    train: Train
    spell: Callable[[Mapping[str, Any]], list[str]]
    _lines: dict[Path, list[str]] = field(default_factory=dict)  # The commands that lead to each product.

    def lines_of(self, product: Path) -> list[str]:
        return self._lines[product]

    def _note(self, words: Sequence[object], inputs: Sequence[object], product: Path) -> str:
        line = shlex.join(["bert-recipes", *map(str, words)])
        earlier = (own for value in inputs if isinstance(value, Path) for own in self._lines.get(value, ()))
        self._lines[product] = [*dict.fromkeys(earlier), line]
        return line

    def adopt(self, product: Path, lines: Sequence[str]) -> None:
        """Tells of a product that an earlier command has made."""
        self._lines[product] = [*lines]

    @contextlib.contextmanager
    def _logged(self, line: str) -> Iterator[None]:
        say(f"  {line}")
        with collected_messages() as messages, (self.folder / LOG).open("a", encoding="utf-8") as log:
            try:
                with contextlib.redirect_stderr(log):  # The libraries' progress bars.
                    yield
            finally:
                log.write("\n".join([f"$ {line}", *(message.text for message in messages), ""]))

    def run_command(self, name: str, arguments: Sequence[object], flags: dict[str, Any], last_file: Path) -> Path:
        """Returns the folder of `last_file`. The command is left out if it has written that file already."""
        words = [word for flag, value in flags.items() for word in (f"--{flag}", value) if word is not True]
        line = self._note([name, *arguments, *words], [*arguments, *flags.values()], last_file.parent)
        if not last_file.exists():
            with self._logged(line):
                self.commands[name](*arguments, **flags)
        return last_file.parent

    def run_recipe(self, recipe: str, keys: dict[str, Any], run: Path, seconds: float) -> Path:
        """Trains on the suites' runner, and returns the run's folder. After `seconds`, it saves and stops short."""
        overrides = self.spell({**keys, "save_folder": run})
        line = self._note(["train", recipe, *overrides], [*keys.values()], run)
        with self._logged(line):
            job = Job(name=recipe, recipe=load_recipe(recipe, overrides))
            runner = Runner(Suite("auto", recipe, str(self.folder), False, [job]), self.train, has_logs=True)
            runner.run(seconds)
        if runner.signal:
            raise Signalled(runner.signal)
        if runner.is_late and RunFolder(str(run)).checkpoints():
            notice(f"The time for {run} has run out, so its model is taken as it is.")
        elif runner.failed:
            raise UserError(f"{runner.failed[job]} Its output is in {run / LOG}.")
        return run

    def export(self, run: Path, out: Path) -> Path:
        """The search scores the graph itself, so this does not also measure what int8 costs."""
        has_collapsed = json.loads(RunFolder(str(run)).read_text(RESULTS) or "{}").get(COLLAPSED)
        words = ["export", run, out, "--onnx", "--int8", *["--allow_collapsed"] * bool(has_collapsed)]
        with self._logged(self._note(words, [run], out)):
            export(str(run.absolute()), out, forms=Forms(onnx=True, int8=True), overwrite=True, allow_collapsed=True)
        return out
