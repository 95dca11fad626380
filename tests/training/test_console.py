"""What a run shows on a terminal, and in a log."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from helpers import ROOT, SMALL_ENCODER, environment, train


def on_terminal(*command, status=0):
    """Returns the lines that a terminal of 100 columns ends up showing, and all that was sent to it."""
    ours, theirs = pty.openpty()
    variables = environment({"TERM": "xterm", "COLUMNS": "100"})
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=variables) as process:
        os.close(theirs)
        sent = b""
        with contextlib.suppress(OSError):  # Linux ends a closed terminal with an error.
            while chunk := os.read(ours, 4096):
                sent += chunk
    os.close(ours)
    assert process.returncode == status, sent.decode()
    return [line.rpartition("\r\x1b[K")[2] for line in sent.decode().split("\r\n")], sent.decode()


@pytest.mark.slow
def test_a_terminal_has_one_bar_below_the_other_lines(data):
    shown, sent = on_terminal(sys.executable, ROOT / "main.py", "test/main", *data, "console_log_interval=1ba")
    bars = re.findall(r"\x1b\[Kstep (\d+)/10 \[#* *\] loss \d\.\d+  [\d,]+ tokens/s  \d+:\d\d:\d\d left", sent)
    assert {*map(int, bars)} == {*range(1, 11)}
    (bar,) = [line for line in shown if "tokens/s" in line]
    assert re.match(r"step 10/10 \[#+\] ", bar)
    assert sum(line.startswith(("step 5  validation", "step 10  validation")) for line in shown) == 2


def test_the_bar_is_ended_when_a_signal_ends_a_run_in_the_middle_of_a_step():
    program = (
        "import signal, time; from bert_recipes import console; from bert_recipes.supervision.watch import Watch\n"
        "with Watch(1): console.draw_bar(0.5, 'step 1/2', 'left'); signal.raise_signal(15); time.sleep(60)"
    )
    (bar, stopped, prompt), _ = on_terminal(sys.executable, "-c", program, status=143)
    assert (bar[:8], stopped[:18], prompt) == ("step 1/2", "Stopped by SIGTERM", "")


def test_a_log_has_about_ten_lines_before_those_of_the_steps(data, capsys):
    train(*data, *SMALL_ENCODER, recipe="encoder-tiny")
    said = capsys.readouterr().out
    assert "\x1b" not in said
    assert len(said.partition("step 1/")[0].splitlines()) <= 12, said
