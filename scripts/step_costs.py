"""Compares the cost of the trials' steps: `python scripts/step_costs.py CORPUS`. It needs Linux.

A shared machine's speed drifts by half within minutes. So a short run of encoder-tiny, which passes through all its
stages, shares one core with the peers, and all of them meet the same machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trials import PEERS

from bert_recipes.runlog import METRICS, parse_log

ENCODER = "encoder-tiny"
SHARED = "device=cpu eval_loader=null probes=null"


def start(words: str, corpus: Path, folder: Path) -> "subprocess.Popen[bytes]":
    recipe, *overrides = f"{words} {SHARED}".split()
    command = [Path(sys.executable).parent / "bert-recipes", "train", recipe, *overrides]
    places = [f"data_local={corpus}", f"save_folder={folder}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*command, *places], stdout=subprocess.DEVNULL, env=environment)


def step_seconds(folder: Path) -> list[float]:
    log = folder / METRICS
    return [line["seconds"] for line in parse_log(log.read_text()) if "seconds" in line] if log.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=100, help="of the encoder")
    args = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        peers = [start(words, args.corpus, out / peer) for peer, words in PEERS.items()]
        encoder = start(f"{ENCODER} max_duration={args.steps}ba", args.corpus, out / ENCODER)
        try:
            earlier = dict.fromkeys(PEERS, 1)  # A run's first step is slow, and does not count.
            while encoder.poll() is None:
                if not step_seconds(out / ENCODER):
                    earlier = {peer: max(len(step_seconds(out / peer)), 1) for peer in PEERS}
                time.sleep(1)
            if encoder.returncode or any(process.poll() is not None for process in peers):
                sys.exit("A run has failed. Its message is above.")
            own = statistics.mean(step_seconds(out / ENCODER)[1:])
            for peer in PEERS:
                seconds = step_seconds(out / peer)[earlier[peer] :]
                print(
                    f"{peer}: a step costs {statistics.mean(seconds) / own:.2f} of the encoder's ({len(seconds)} steps)"
                )
        finally:
            for process in (encoder, *peers):
                process.terminate()
                process.wait()


if __name__ == "__main__":
    main()
