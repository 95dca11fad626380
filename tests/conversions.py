"""Conversions with segments of some kilobytes, also in a process that is killed."""

import os
import signal
import sys

from helpers import convert

from bert_recipes.corpus import convert as conversion
from bert_recipes.corpus import tokenizing


def shrink(patch=setattr):
    patch(conversion, "CHARACTERS_PER_SEGMENT", 4000)
    patch(tokenizing, "_CHARACTERS_PER_BATCH", 300)


def convert_until_killed(folder, flags, renames):
    os.chdir(folder)
    shrink()
    events = []

    def count(event, _):
        if event == "os.rename":
            events.append(event)
            if len(events) == renames:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    convert("in", f"out{renames}", *flags)
