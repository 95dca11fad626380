"""The launcher's own part, with small programs for ranks."""

import signal
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import refusal, shell

from bert_recipes.cli.main import main

LAUNCH = """
import sys
from pathlib import Path
from bert_recipes.supervision.launcher import Node, supervise
ending, _ = supervise([sys.executable, "rank.py"], Node(2, 2), 2, lambda folder, text: Path(folder).write_text(text))
sys.exit(ending and ending.status)
"""
RANK = """
import os, signal, sys, time
from pathlib import Path
from bert_recipes.supervision.watch import Watch
rank = int(os.environ["RANK"])
with Watch(2) as watch:
    watch.record_failures("failure.txt", Path("failure.txt").write_text)
{setup}
    Path(f"ready{{rank}}").touch()
    while not Path(f"ready{{1 - rank}}").exists():
        time.sleep(0.01)
    if rank:
        {action}
    time.sleep(600)
"""
STUCK = "watch.rescue = lambda stepping: time.sleep(600)\nwatch.rescue_limit = lambda: "
PARENT = """
import multiprocessing, os, signal, sys, time
from bert_recipes.supervision.launcher import stop_with_parent
from bert_recipes.supervision.watch import Watch

def job(parent):
    stop_with_parent()
    with Watch(2) as watch:
        watch.rescue = lambda stepping: "Saved."
        os.kill(parent, signal.SIGKILL)
        time.sleep(600)

if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[1]).Process(target=job, args=[os.getpid()]).start()
"""


def launch(action, status, setup="pass"):
    Path("rank.py").write_text(RANK.format(action=action, setup=textwrap.indent(setup, "    ")))
    return shell(sys.executable, "-c", LAUNCH, status=status).stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_the_launcher_reaches_every_rank(name):
    rescue = "watch.rescue = lambda stepping: Path(f'saved{rank}').touch() or 'Saved.'"
    output = launch(f"os.kill(os.getppid(), signal.{name})", 128 + signal.Signals[name], rescue)
    assert output == f"Stopped by {name}. Saved. Run the same command to go on.\n"
    assert sorted(path.name for path in Path().glob("saved*")) == ["saved0", "saved1"]


def test_ranks_that_outlast_the_grace_period_are_killed():
    output = launch("os.kill(os.getppid(), signal.SIGTERM)", 143, STUCK + "600")
    assert "grace_period=2s ran out" in output


def test_a_rescue_that_hangs_does_not_keep_the_cause_back():
    output = launch("1 / 0", 1, STUCK + "0.1")
    assert output.endswith(
        "rank 1: ZeroDivisionError: division by zero\nThe last step could not be saved within 0 s.\n"
    )


def test_ranks_stop_when_their_launcher_is_killed():
    assert "Stopped by the loss of its launcher" in launch("os.kill(os.getppid(), signal.SIGKILL)", -9)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_job_saves_and_stops_when_its_parent_is_killed(method):
    Path("parent.py").write_text(PARENT)
    assert "Saved." in shell(sys.executable, "parent.py", method, status=-9).stderr


@pytest.mark.parametrize(
    ("action", "status", "cause"),
    [
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        ("bytearray(2**60)", 2, "Lower device_train_microbatch_size"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "lack of memory: Lower device_train_microbatch_size"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 1, "crashed with SIGSEGV"),
        ("os._exit(7)", 7, "exited with status 7"),
        ("os._exit(255)", 255, "exited with status 255"),
    ],
)
def test_the_root_cause_and_its_rank_are_the_last_line(action, status, cause):
    output = launch(action, status)
    assert output.splitlines()[-1].startswith("error: rank 1: ")
    assert cause in output.splitlines()[-1]
    assert output == Path("failure.txt").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 2 --world_size 3", "multiple of this machine's 2"),
        ("-n 1 --world_size 2 --node_rank 1", "needs --master_addr and --master_port"),
        ("-n 1 --node_rank 1", "makes 1 machine"),
        ("grace_period=5ba", "a time such as 90s"),
    ],
)
def test_a_mistake_is_named(capsys, flags, message):
    assert message in refusal(capsys, main, ["train", "test/main", *flags.split()])
