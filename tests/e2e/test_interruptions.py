"""The real launchers, interrupted. `scripts/soak.py` does the same at many random moments."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    ROOT,
    assert_same_run,
    convert,
    make_documents,
    metrics,
    read_only,
    refusal,
    shell,
    started,
    train,
    wait_for,
    write_lines,
)
from ranks import Fault, finish_on_ranks, free_port, run_ranks

RUN = Path("runs/test")
COMPOSER = ["composer", "-n", 1, ROOT / "main.py", "test/main"]
OURS = ["bert-recipes", "train", "test/main", "-n", 2]


def test_a_run_killed_in_every_way_ends_with_the_same_weights(data, capsys):
    run = [*data, "max_duration=100000ba", "save_interval=7ba", "train_loader.num_workers=1", "eval_interval=20ba"]
    run += ["console_log_interval=1000ba"]
    rng = random.Random(0)

    def interrupt(act, status):
        with started(*OURS, *run) as process:
            wait_for(process, "saved ")
            time.sleep(rng.uniform(0, 0.2))
            act(process)
            lines = process.communicate(timeout=120)[0].splitlines()
            assert process.returncode == status, lines
            return lines

    def kill_rank_1(process):
        os.killpg(process.pid, signal.SIGSTOP)  # The run is alive and holds its lock, but takes no steps.
        assert "Another run is writing" in refusal(capsys, train, *run)
        next(p for p in psutil.Process(process.pid).children() if p.environ()["RANK"] == "1").kill()
        os.killpg(process.pid, signal.SIGCONT)

    lines = interrupt(lambda process: os.killpg(process.pid, signal.SIGUSR1), 128 + signal.SIGUSR1)
    assert lines[-1].startswith(f"Stopped by SIGUSR1. Step {len(metrics(RUN))} is saved in")
    assert "Traceback" not in "".join(lines)
    lines = interrupt(kill_rank_1, 1)
    assert lines[-2].startswith("error: rank 1: It was killed by SIGKILL")
    assert (RUN / "failure.txt").read_text().splitlines() == lines[-2:]
    run.append(f"stop_at={len(metrics(RUN)) + 2}ba")
    finish_on_ranks(*run)
    finish_on_ranks(*run, "save_folder=whole")
    assert_same_run(RUN, "whole")


@pytest.mark.parametrize(
    ("send", "number", "status"), [(os.kill, signal.SIGTERM, 143), (os.killpg, signal.SIGUSR1, -signal.SIGUSR1)]
)
def test_under_the_stock_launcher_a_signal_saves(data, send, number, status):
    with started(*COMPOSER, *data, "max_duration=100000ba", "save_interval=0ba", "grace_period=2m") as process:
        wait_for(process, "cuts grace_period to 30s")
        wait_for(process, "step 2/")
        send(process.pid, number)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == status
    assert f"Stopped by {number.name}. Step {len(metrics(RUN))} is saved in" in output


@pytest.mark.slow
def test_two_stock_launchers_resume_from_a_store_as_nodes_with_empty_disks(corpus, bucket):
    for path in filter(Path.is_file, corpus.rglob("*")):
        bucket.upload_file(str(path), f"corpus/{path.relative_to(corpus)}")
    finish_on_ranks(f"data_local={corpus}", "device=cpu", "save_folder=whole")
    run = [f"data_remote=s3://{bucket.name}/corpus", "device=cpu", f"save_folder=s3://{bucket.name}/run"]
    assert run_ranks(*run, nodes=True, fault=Fault("SIGTERM", step=3, rank=1))[0] == [143, 143]
    cluster = ["--world_size", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    with contextlib.ExitStack() as stack:
        nodes = []
        for number, disk in enumerate(Path(f"empty{n}").absolute() for n in range(2)):
            disk.mkdir()
            command = ["composer", *cluster, "--node_rank", number, *COMPOSER[1:], *run]
            nodes.append(stack.enter_context(started(*command, cwd=disk, env={"TMPDIR": str(disk)})))
        outputs = [node.communicate(timeout=280)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert all("(step 3)" in output for output in outputs)
    Path("copy").mkdir()
    bucket.download_file("run/ep1-ba10-rank0.pt", "copy/latest-rank0.pt")
    bucket.download_file("run/metrics.jsonl", "copy/metrics.jsonl")
    assert_same_run("copy", "whole")


def test_after_kill_9_nothing_is_left_behind_and_the_cache_serves_again(corpus):
    run = [f"data_remote={corpus}", "data_local=cache", "device=cpu", "train_loader.num_workers=1"]
    run += ["eval_loader.dataset.split=train", "eval_loader.num_workers=1"]
    assert run_ranks(*run, ranks=1, fault=Fault("group:SIGKILL", step=7))[0] == [-9]
    left = {path.name for path in Path().iterdir() if not path.name.startswith(("torchinductor", "pymp-"))}
    assert left == {"cache", "runs", "rank0.log"}  # The rank's TMPDIR was this folder.
    train(*run)
    train(*run, "save_folder=whole")
    assert_same_run(RUN, "whole")


@pytest.mark.slow
def test_a_read_only_folder_of_compressed_shards_is_left_as_it_is(tokenizer_dir):
    convert(write_lines(Path("a.txt"), make_documents(30)), "a", "--tokenizer", tokenizer_dir, "--compression", "zstd")
    before = sorted(Path("a").rglob("*"))
    with read_only("a") as as_user:
        done = shell(*as_user, *OURS[:3], "data_local=a", "device=cpu", env={"TMPDIR": str(Path.cwd())})
    assert "compressed and read-only" in done.stderr
    assert sorted(Path("a").rglob("*")) == before
