"""Kills runs at random moments, and checks that each ends as an uninterrupted one does.

python scripts/soak.py CORPUS OUT [--kills 60] [--seed 0]
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

BIN, MAIN = Path(sys.executable).parent, Path(__file__).resolve().parents[1] / "main.py"
# Dropout is on. An epoch has 20 steps, and saves and evaluations take a good share of the time.
SETTINGS = (
    "test/main device=cpu max_duration=130ba save_interval=3ba eval_interval=10ba eval_subset_num_batches=2 "
    "train_subset_num_batches=20 train_loader.num_workers=1 device_train_microbatch_size=3 "
    "global_train_batch_size=8 max_seq_len=32 log_to_console=true"
)
KILLS_IN_START_UP = 0.1
STEPS_BETWEEN_KILLS = 25  # At most.


def start(launcher: str, ranks: int, corpus: str, folder: Path) -> subprocess.Popen[str]:
    command = ["train", "-n", ranks] if launcher == "bert-recipes" else ["-n", ranks, MAIN]
    command = [BIN / launcher, *command, *SETTINGS.split(), f"data_local={corpus}", f"save_folder={folder}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*map(str, command)], start_new_session=True, text=True, **pipes)


def interrupt(process: subprocess.Popen[str], rng: random.Random) -> tuple[str, str] | None:
    """The signal and its target, or None if the run was over first."""
    if rng.random() < KILLS_IN_START_UP:
        time.sleep(rng.uniform(0, 10))
    else:
        steps = (line for line in process.stdout or [] if " tokens/s " in line)
        collections.deque(itertools.islice(steps, rng.randint(1, STEPS_BETWEEN_KILLS)), 0)
        time.sleep(rng.uniform(0, 0.5))
    number, target = rng.choice([signal.SIGKILL, signal.SIGTERM]), rng.choice(["group", "launcher", "one rank"])
    if process.poll() is not None:
        return None
    with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
        if target == "group":
            os.killpg(process.pid, number)
        else:
            ranks = psutil.Process(process.pid).children() if target == "one rank" else []
            os.kill(rng.choice(ranks or [process]).pid, number)
    return number.name, target


def outcome(folder: Path) -> tuple[dict[str, object], list[dict[str, float]]]:
    state = torch.load(folder / "latest-rank0.pt", weights_only=False)["state"]
    logged = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    lines = [{key: line[key] for key in line if not re.search("second|mfu|late_|restart", key)} for line in logged]
    return {"weights": state["model"], "moments": [o["state"] for o in state["optimizers"].values()]}, lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir()
    rng, kills = random.Random(args.seed), collections.Counter[tuple[str, str]]()
    for number in itertools.count():
        if kills.total() >= args.kills:
            break
        ranks, launcher = 1 + number % 2, "composer" if number % 6 >= 4 else "bert-recipes"
        folder, whole, before = args.out / f"run{number}", args.out / f"whole{ranks}", kills.total()
        if not whole.exists():
            start("bert-recipes", ranks, args.corpus, whole).communicate()
        while True:
            process = start(launcher, ranks, args.corpus, folder)
            how = interrupt(process, rng)
            output = process.communicate(timeout=120)[0]  # Until the last process of the run is gone.
            with (args.out / f"run{number}.log").open("a") as log:
                print(f"==== {how}, exit status {process.returncode}\n{output}", file=log)
            if process.returncode == 0:
                break
            if how is None:
                sys.exit(f"{folder} failed by itself:\n{output}")
            kills[how] += 1
        (tensors, lines), (expected_tensors, expected_lines) = outcome(folder), outcome(whole)
        torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
        if lines != expected_lines:
            sys.exit(f"{folder}/metrics.jsonl is not that of {whole}.")
        print(f"{launcher}, {ranks} rank(s), {kills.total() - before} kills: the same weights and metrics", flush=True)
    print(f"{kills.total()} kills in {number} runs:", *(f"\n  {n} x {s} to {t}" for (s, t), n in sorted(kills.items())))


if __name__ == "__main__":
    main()
