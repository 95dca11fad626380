"""Starts this machine's ranks for `bert-recipes train`, forwards signals to them, and reports how they ended."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from bert_recipes.console import notice, print_line
from bert_recipes.supervision import endings
from bert_recipes.supervision.endings import STOP_SIGNALS, STOP_STATUSES, Ending

# This variable holds the descriptor of a temporary file, to which the ranks append lines of JSON.
REPORT_FD = "BERT_RECIPES_REPORT_FD"
_COMPOSER_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Node:
    """This machine's place in the run."""

    ranks: int
    world_size: int
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int | None = None


def find_launcher(grace_period: float) -> tuple[int | None, float]:
    """Returns the process id of this rank's launcher, or None, and the grace period that the launcher allows."""
    if REPORT_FD in os.environ:
        return int(os.environ[REPORT_FD + "_OWNER"]), grace_period
    command: list[str] = []
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(os.getppid()).cmdline()
    if "RANK" not in os.environ or "composer" not in [Path(word).name for word in command[:3]]:
        return None, grace_period
    if grace_period > _COMPOSER_GRACE_SECONDS:
        notice("The composer launcher cuts grace_period to 30s. For more, start the run with `bert-recipes train`.")
    return os.getppid(), min(grace_period, _COMPOSER_GRACE_SECONDS)


def stop_with_parent() -> None:
    """Makes a process of `multiprocessing` get SIGTERM once its parent is gone, as after `kill -9`.

    It waits for the pipe between the two to close, which works on any system and also under a fork server.
    """

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _start(command: Sequence[str], node: Node, report_fd: int) -> dict[int, subprocess.Popen[bytes]]:
    """Starts a process for each of this machine's ranks, and returns them by global rank."""
    shared = {
        "WORLD_SIZE": node.world_size,
        "LOCAL_WORLD_SIZE": node.ranks,
        "NODE_RANK": node.node_rank,
        "MASTER_ADDR": node.master_addr,
        "MASTER_PORT": node.master_port or _free_port(),
        REPORT_FD: report_fd,
        REPORT_FD + "_OWNER": os.getpid(),
    }
    processes = {}
    for local_rank in range(node.ranks):
        rank = node.node_rank * node.ranks + local_rank
        variables = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": local_rank}.items()}
        processes[rank] = subprocess.Popen(command, env={**os.environ, **variables}, pass_fds=[report_fd])
    return processes


def _wait(processes: dict[int, subprocess.Popen[bytes]], signals: list[int], grace_period: float) -> list[int]:
    """Waits for the ranks to exit, and stops them all on a signal or a failure. Returns those that it had to kill."""

    def running() -> list[int]:
        return [rank for rank, process in processes.items() if process.poll() is None]

    while running() and not signals and not any(process.returncode for process in processes.values()):
        time.sleep(0.05)
    for process in processes.values():
        process.send_signal(signals[0] if signals else signal.SIGTERM)
    deadline = time.monotonic() + grace_period
    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    late = running()
    for process in processes.values():
        process.kill()
        process.wait()
    return late


def _root_cause(statuses: dict[int, int], reported: list[Ending]) -> Ending | None:
    """Returns why the run ended early, or None. A crash comes first, since what the others report follows from it."""
    aftermath = next((ending.aftermath for ending in reported if ending.aftermath), "")
    for rank, status in statuses.items():
        if status < 0 and -status not in STOP_SIGNALS:
            return Ending(1, endings.vanished(rank, -status).message, rank, aftermath=aftermath)
    if failures := [ending for ending in reported if not ending.is_stop]:
        return failures[0]
    for rank, status in statuses.items():
        if status > 0 and status not in STOP_STATUSES:
            return Ending(status, f"It exited with status {status}. Its own output is above.", rank)
    early = [endings.stopped(abs(status) % 128, rank) for rank, status in statuses.items() if status]
    return next(iter([*reported, *early]), None)


def supervise(
    command: Sequence[str], node: Node, grace_period: float, write_failure: Callable[[str, str], None]
) -> tuple[Ending | None, str | None]:
    """Runs the ranks to their end. Returns why the run ended early (or None), and the run's folder.

    `write_failure` is called with the folder and the text of a failure that no rank has reported.
    """
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    with tempfile.TemporaryFile("a+") as reports:
        processes = _start(command, node, reports.fileno())
        late = _wait(processes, signals, grace_period)
        reports.seek(0)
        messages = [json.loads(line) for line in reports if line.endswith("}\n")]
    statuses = {rank: process.returncode for rank, process in processes.items() if rank not in late}
    reported = [Ending(**line["ending"]) for line in messages if "ending" in line]
    ending = _root_cause(statuses, reported)
    if late and not ending:
        overrun = f"The ranks were killed when grace_period={grace_period:g}s ran out, so the last steps may be lost."
        ending = endings.stopped(signals[0], late[0])
        ending = Ending(ending.status, ending.message, ending.rank, aftermath=overrun)
    folder = next((line["folder"] for line in messages if "folder" in line), None)
    if ending is None:
        return None, folder
    if folder and not ending.is_stop and ending not in reported:
        with contextlib.suppress(Exception):  # The disk or the store may be what failed. It is printed anyway.
            write_failure(folder, ending.text() + "\n")
    print_line(ending.text(name_rank=node.world_size > 1 or ending not in reported), sys.stderr)
    return ending, folder
