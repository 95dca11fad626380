"""Beside busy processes, OpenMP is made to stop spinning."""

import os
import sys
from pathlib import Path

import pytest
from helpers import shell

PROGRAM = """
import os, subprocess, threading, time, torch
from bert_recipes.training.hardware.busy_cores import share_busy_cores

def result():
    return torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).exp().sum().item()

alone, threads = result(), len(os.listdir("/proc/self/task"))
share_busy_cores()
busy = [subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"]) for _ in range(2)]
deadline = time.monotonic() + 60
while len(os.listdir("/proc/self/task")) < threads + 2 + os.cpu_count() and time.monotonic() < deadline:
    result()
print(*sorted(own.name for own in threading.enumerate()), torch.get_num_threads(), result() == alone, sep=",")
for process in busy:
    process.kill()
"""


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists() or os.cpu_count() < 2, reason="needs Linux and two cores")
def test_busy_cores_bring_the_idle_team_and_change_neither_the_threads_nor_a_result():
    cores = sorted(os.sched_getaffinity(0))[:2]
    pinned = f"import os; os.sched_setaffinity(0, {cores})\n{PROGRAM}"
    printed = shell(sys.executable, "-c", pinned, env={"OMP_NUM_THREADS": "2"}).stdout
    assert printed.strip() == "MainThread,busy cores,idle team,2,True"
