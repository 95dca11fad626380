"""The same job on local processes, on a real Ray cluster, and on stand-ins for Slurm's commands."""

import contextlib
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from crawls import articles, edited, page, write_pages
from helpers import command, convert, make_documents, refusal, shell, started, stored, tree, wait_for, write_lines
from ranks import free_port

from bert_recipes import UserError, clean
from bert_recipes.cleaning import clean as cleaning
from bert_recipes.corpus import groups
from bert_recipes.executors.executor import Executor

SMALL_TASKS = """
from bert_recipes.cleaning import clean
from bert_recipes.cli.main import main
from bert_recipes.corpus import groups
clean.SHARD_CHARACTERS, groups.GROUP_BYTES = (150_000, 150_000), (1, 1)
main()"""
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
SLURM = {
    "sbatch": """[[ -z $REFUSE ]] || { echo "sbatch: error: invalid partition" >&2; exit 1; }
cp "${@: -1}" "job-$$.sh"
last=$(sed -n 's/^#SBATCH --array="0-\\([0-9]*\\).*/\\1/p' "job-$$.sh")
touch queued
{ for task in $(seq 0 $last); do SLURM_NODELIST=n SLURM_ARRAY_TASK_ID=$task bash job-$$.sh; done; rm queued; } &> log &
echo "Submitted batch job $$"
""",
    "squeue": "[[ ! -e queued ]] || echo running",
    "scontrol": "echo localhost",
}


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(cleaning, "SHARD_CHARACTERS", (150_000, 150_000))
    monkeypatch.setattr(groups, "GROUP_BYTES", (1, 1))


@pytest.fixture
def text(tokenizer_dir):
    """The flags that convert three files."""
    for number in range(3):
        write_lines(Path(f"text/{number}.txt"), make_documents(60, seed=number))
    return ["--tokenizer", tokenizer_dir, "--max_seq_len", 32, "--val_fraction", 0.1]


def test_convert_in_tasks_gives_the_samples_of_a_plain_conversion(text, capsys):
    plain = convert("text", "plain", *text)
    printed = capsys.readouterr().out
    assert convert("text", "out", *text, "--executor", "local") == plain
    assert capsys.readouterr().out == printed.replace("plain", "out")
    for view in ("train/32", "val/32"):
        ours, theirs = ([*map(list, stored(f"{root}/{view}", "input_ids"))] for root in ("out", "plain"))
        assert ours == theirs
    assert len([*Path("out/train/32").glob("shard*")]) == 3
    convert("text", "alone", *text, "--executor", "local", "--workers", 1)
    assert tree("alone") == tree("out")


def test_finished_tasks_of_a_conversion_are_kept(text, monkeypatch, capsys):
    from bert_recipes.corpus import in_tasks

    def write_segments(conversion, staging, readings):
        if staging.root.name in failing:
            raise OSError("No space left on device")
        return real(conversion, staging, readings)

    flags = [*text, "--executor", "local", "--workers", 1]
    convert("text", "whole", *flags)
    real, failing = in_tasks.write_segments, ["2"]
    monkeypatch.setattr(in_tasks, "write_segments", write_segments)
    assert "No space left" in refusal(capsys, convert, "text", "out", *flags)
    failing = ["0", "1"]
    convert("text", "out", *flags)
    assert tree("out") == tree("whole")


def test_deduplication_spans_the_files(capsys):
    for name in "ab":
        write_lines(Path(f"text/{name}.txt"), ["one text", "another text", name])
    convert("text", "out", "--splits", "train", "--deduplicate", "--executor", "local")
    assert stored("out/train", "text") == ["one text", "another text", "a", "b"]
    assert "converted by one task" in capsys.readouterr().err


def test_a_task_that_always_dies_and_a_bug_are_reported():
    with pytest.raises(UserError, match=r"1 of 2 task\(s\) ended early 3 times"):
        Executor().map("dying", lambda task: task or os._exit(1), 2, Path("a"))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        Executor().map("dividing", lambda task: 1 / task, 2, Path("b"))


@contextlib.contextmanager
def ray_cluster():
    """Gives its address and its process."""
    port = free_port()
    flags = ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    flags += [
        "--num-cpus=2",
        "--num-gpus=0",
        "--object-store-memory=100000000",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Its sockets need short paths.
        env = ON_LOOPBACK | {"RAY_TMPDIR": folder, "PYTHONUNBUFFERED": "1", "RAY_AUTH_TOKEN": secrets.token_hex()}
        with started("ray", "start", "--head", "--block", *flags, env=env, cwd=folder) as head:
            wait_for(head, "Ray runtime started")
            try:
                yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, psutil.Process(head.pid)
            finally:
                for process in psutil.Process(head.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def kill_a_filtering_worker(cluster, job):
    while job.poll() is None:
        for process in cluster.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("ray::") and any("/filter-" in f.path for f in process.open_files()):
                    process.kill()
                    return True
        time.sleep(0.01)
    return False


def test_ray_gives_the_same_bytes_though_a_worker_is_killed(text):
    good = articles(900)
    write_pages("in.jsonl", [page(body, number) for number, body in enumerate([*good, *map(edited, good[:99])])])
    assert clean("in.jsonl", "local")["kept"]["documents"] == 900
    convert("text", "local-corpus", *text, "--executor", "local")
    program = [sys.executable, "-c", SMALL_TASKS]
    with ray_cluster() as (env, cluster):
        with started(*program, "clean", "--dataset=in.jsonl", "--out=out", "--executor=ray", env=env) as job:
            assert kill_a_filtering_worker(cluster, job), job.stdout.read()
            output = job.communicate(timeout=250)[0]
            assert job.returncode == 0, output
        shell(
            *program, "convert", "--dataset=text", "--out_root=corpus", *text, "--executor=ray", "--workers=1", env=env
        )
    assert tree("out") == tree("local")
    assert tree("corpus") == tree("local-corpus")


def test_slurm_gets_an_array_for_each_stage(monkeypatch, capsys):
    write_pages("in.jsonl", [page(body, number) for number, body in enumerate(articles(20))])
    flags = ["--dataset=in.jsonl", "--skip=copies", "--out=my out", "--executor=slurm", "--workers=7"]
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}")
    assert "needs `sbatch`" in refusal(capsys, command, "clean", *flags)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.defpath}")
    for name, body in SLURM.items():
        write_lines(Path("bin", name), ["#!/usr/bin/env bash", body]).chmod(0o755)
    monkeypatch.setenv("REFUSE", "1")
    assert "SBATCH_PARTITION" in refusal(capsys, command, "clean", *flags)
    monkeypatch.delenv("REFUSE")
    command("clean", *flags)
    clean("in.jsonl", "local", skip="copies")
    assert tree("my out") == tree("local")
    assert ['--array="0-0%7"' in path.read_text() for path in Path().glob("job-*.sh")] == [True] * 4
