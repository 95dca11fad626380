"""Conversions with segments of some kilobytes, also in a process that is killed."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

from helpers import command
from ranks import CONTEXT

from bert_recipes.corpus import convert as whole
from bert_recipes.corpus import segments as conversion
from bert_recipes.corpus import tokenizing


def shrink(patch=setattr):
    patch(conversion, "CHARACTERS_PER_SEGMENT", 4000)
    patch(tokenizing, "_CHARACTERS_PER_BATCH", 300)


def run_until_killed(folder, arguments, renames):
    """Runs `bert-recipes convert`, and dies just before its rename of that number."""
    os.chdir(folder)
    shrink()
    events = []

    def count(event, _):
        if event == "os.rename":
            events.append(event)
            if len(events) == renames:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    command("convert", *arguments)


def is_killed(arguments, renames):
    """Returns False if the command finishes with fewer renames."""
    process = CONTEXT.Process(target=run_until_killed, args=(Path.cwd(), arguments, renames))
    process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


@contextlib.contextmanager
def damaged_on_the_way(path):
    """The file is whole when the validation documents are chosen, and no text when it is converted."""
    text, survey = Path(path).read_bytes(), whole.survey

    def survey_and_damage(*arguments):
        chosen = survey(*arguments)
        Path(path).write_bytes(b"\xff" * len(text))
        return chosen

    with mock.patch.object(whole, "survey", survey_and_damage):
        yield
    Path(path).write_bytes(text)
