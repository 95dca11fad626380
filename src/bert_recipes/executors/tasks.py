"""A function as a step of a datatrove pipeline. Its results, messages and errors come back through files."""

import contextlib
import json
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from datatrove.executor.base import PipelineExecutor
from datatrove.pipeline.base import PipelineStep
from loguru import logger

from bert_recipes.console import Message, collected_messages, say, show
from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError, first_line

_SECONDS_BETWEEN_REPORTS = 30


class Tasks(PipelineStep):
    type = "bert-recipes"

    def __init__(self, title: str, function: Callable[[int], Any], count: int, folder: Path) -> None:
        self.name = title
        super().__init__()
        self.count = count
        self.folder = folder
        self._function = function
        self._working_folder = Path.cwd()
        self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        self._failures = folder / "failures"
        self._failures.mkdir(parents=True, exist_ok=True)
        for earlier in self._failures.iterdir():
            earlier.unlink()

    def _result(self, rank: int) -> Path:
        return self.folder / "results" / f"{rank}.json"

    def run(self, data: None, rank: int = 0, world_size: int = 1) -> None:
        os.chdir(self._working_folder)
        with collected_messages() as messages:
            result = self._function(rank)
        write_durably(self._result(rank), json.dumps([result, messages]))

    @property
    def has_failed(self) -> bool:
        return any(self._failures.glob("*.json"))

    def note_failure(self, rank: int, error: Exception) -> None:
        if isinstance(error, OSError):
            error = UserError(f"{self.name} has failed: {first_line(error)}. Mend that, and run the same command.")
        is_mistake = isinstance(error, UserError)
        text = str(error) if is_mistake else "".join(traceback.format_exception(error))
        with contextlib.suppress(OSError):  # On a full disk, the task counts as killed.
            write_durably(self._failures / f"{rank:06}.json", json.dumps([is_mistake, text]))

    def raise_failure(self) -> None:
        for path in sorted(self._failures.glob("*.json")):
            is_mistake, text = json.loads(path.read_bytes())
            raise UserError(text) if is_mistake else RuntimeError(f"A task of '{self.name}' has failed.\n{text}")

    def report_progress(self) -> None:
        if time.monotonic() > self._report_at:
            say(f"{self.name}: {len([*self.folder.glob('results/*.json')]):,} of {self.count:,} tasks are done")
            self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def results(self) -> list[Any]:
        """Also prints the first task's lines, and every task's notices."""
        stored = [json.loads(self._result(rank).read_bytes()) for rank in range(self.count)]
        messages = ((rank, Message(*message)) for rank, (_, own) in enumerate(stored) for message in own)
        show(dict.fromkeys(message for rank, message in messages if message.is_notice or not rank))
        return [result for result, _ in stored]


class QuietExecutor(PipelineExecutor):
    """The part that the three executors share. No task starts once one has failed."""

    advice = "Check the free disk space and memory, or pass fewer --workers."

    @property
    def step(self) -> Tasks:
        return self.pipeline[0]

    def _run_for_rank(self, rank: int, local_rank: int = 0, node_rank: int = -1) -> None:
        logger.disable("datatrove")
        try:
            if not self.step.has_failed:
                PipelineExecutor._run_for_rank(self, rank, local_rank, node_rank)
        except Exception as error:
            self.step.note_failure(rank, error)

    def save_executor_as_json(self, indent: int = 4) -> None:
        """Saves nothing, since a task's function holds open sources and tokenizers."""


logger.disable("datatrove")
