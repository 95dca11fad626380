"""Which checkpoints a run writes, keeps and goes on from."""

import itertools
import os
import re
import resource
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
from composer import Trainer
from helpers import assert_same_run, metrics, refusal, saved_steps, snapshot, train
from ranks import Fault

from bert_recipes.data.streaming_patches import ShardCache

RUN = Path("runs/test")
LATEST = RUN / "latest-rank0.pt"


def cut(path):
    path.write_bytes(path.read_bytes()[:-2000])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(f"data_local={corpus}", "device=cpu", f"save_folder={folder}")
    return folder


@pytest.fixture
def run(finished):
    """A copy of a finished run, with checkpoints at steps 5 and 10."""
    return Path(shutil.copytree(finished, RUN, symlinks=True))


@pytest.mark.parametrize("damage", [cut, flip_a_bit, lambda path: path.write_bytes(b"")])
def test_a_corrupt_newest_checkpoint_is_set_aside(data, run, finished, capsys, damage):
    damage(run / "ep1-ba10-rank0.pt")
    damaged = (run / "ep1-ba10-rank0.pt").read_bytes()
    train(*data)
    output = capsys.readouterr()
    assert "ep1-ba10-rank0.pt is corrupt" in output.err
    assert "ep0-ba5-rank0.pt (step 5)" in output.out
    assert (run / "ep1-ba10-rank0.pt.corrupt").read_bytes() == damaged
    assert_same_run(run, finished)


@pytest.mark.parametrize("loss", [cut, Path.unlink, lambda path: path.rename(f"{path}.corrupt")])
def test_with_no_good_checkpoint_the_run_does_not_start_again(data, run, capsys, loss):
    for path in list(run.glob("ep*.pt")):
        loss(path)
    before = snapshot(run)
    assert "none can be read now" in refusal(capsys, train, *data)
    assert snapshot(run) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(data, run, capsys, monkeypatch):
    monkeypatch.setattr("bert_recipes.checkpoints.reader.FORMAT_VERSION", 0)
    assert "ep1-ba10-rank0.pt has format_version 6" in refusal(capsys, train, *data)
    assert saved_steps(run) == [5, 10]


@pytest.mark.parametrize(
    "replace",
    [
        lambda: None,
        lambda: LATEST.symlink_to("gone.pt"),
        lambda: LATEST.symlink_to("ep0-ba5-rank0.pt"),
        lambda: LATEST.write_text("ep1-ba10-rank0.pt"),
        lambda: shutil.copy(RUN / "ep0-ba5-rank0.pt", LATEST),
        lambda: (RUN / "ep1-ba10-rank0.pt").rename(LATEST),
    ],
    ids=["missing", "dangling", "behind", "text", "older copy", "only copy"],
)
def test_the_newest_checkpoint_is_found_whatever_became_of_the_link(data, run, finished, capsys, replace):
    LATEST.unlink()
    replace()
    train(*data, f"load_path={LATEST}", "save_folder=next", "max_duration=1ba", "eval_loader=null")
    assert "(step 10)" in capsys.readouterr().out
    train(*data)
    assert "already finished, at step 10" in capsys.readouterr().out
    assert_same_run(run, finished)


def test_a_disk_without_links_gets_a_copy(data, finished, monkeypatch):
    monkeypatch.setattr(Path, "symlink_to", lambda *_: os.symlink("a", "no/such/folder"))  # noqa: PTH211
    train(*data, "stop_at=5ba")
    train(*data)
    assert not LATEST.is_symlink()
    assert_same_run(RUN, finished)


def test_keep_n_holds_across_restarts_and_spares_other_files(data, finished):
    options = [*data, "save_interval=2ba", "save_num_checkpoints_to_keep=2", "max_duration=11ba", "eval_loader=null"]
    train(*options, "stop_at=5ba")
    assert saved_steps(RUN) == [4, 5]
    for name in ("ep0-ba1-rank0.pt", "best.pt"):  # The first is named like one of the run's own, and is not.
        shutil.copy(finished / "ep0-ba5-rank0.pt", RUN / name)
    train(*options)
    assert saved_steps(RUN) == [1, 10, 11]
    assert (RUN / "best.pt").exists()


def test_saving_by_the_clock(data, monkeypatch):
    count = Trainer._accumulate_time_across_ranks
    minute = timedelta(minutes=1)
    monkeypatch.setattr(Trainer, "_accumulate_time_across_ranks", lambda *given: (*count(*given)[:2], minute))
    options = [*data, "save_interval=4m", "save_num_checkpoints_to_keep=-1", "eval_loader=null"]
    train(*options, "stop_at=5ba")
    train(*options)
    assert saved_steps(RUN) == [4, 5, 8, 10]


def test_a_late_resume_reads_only_the_samples_that_follow(data, monkeypatch):
    options = [*data, "max_duration=16ba", "eval_loader=null"]
    train(*options, "stop_at=14ba")
    reads, read = itertools.count(), ShardCache.get_item
    monkeypatch.setattr(ShardCache, "get_item", lambda *given: (next(reads), read(*given))[1])
    train(*options)
    assert next(reads) == 2 * 8


def test_too_small_a_disk_is_refused_with_both_numbers(data, capsys):
    endless = [*data, "max_duration=1e12ba", "save_interval=1ba"]
    message = refusal(capsys, train, *endless, "save_num_checkpoints_to_keep=-1")
    assert re.search(r"need 1,000,000,000,000 x [\d.]+ kB = [\d,.]+ TB, and runs/test has [\d,.]+ [MGT]B free", message)
    assert not (RUN / "metrics.jsonl").exists()
    train(*endless, "stop_at=5ba", "model.model_config.hidden_size=256")
    count, size = re.findall(r"disk: checkpoints need (\d+) x ([\d.]+) MB", capsys.readouterr().out)[0]
    assert (int(count), float(size)) == (3, pytest.approx(LATEST.stat().st_size / 1e6, rel=0.03))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
@pytest.mark.parametrize("how", ["at once", "half-way"])
def test_a_disk_that_fills_leaves_the_earlier_checkpoint(data, finished, capsys, monkeypatch, how):
    options = [*data, "save_num_checkpoints_to_keep=1"]
    train(*options, "stop_at=5ba")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if how == "at once":
        fault = Fault("", step=7)
        fault.strike = lambda: (RUN / ".checkpoint.tmp").symlink_to("/dev/full")
        fault.install(monkeypatch.setattr)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (LATEST.stat().st_size // 2, limits[1]))
    try:
        message = refusal(capsys, train, *options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search("ba10-rank0.pt cannot be written: (No space left|File too large)", message)
    assert saved_steps(RUN) == [5]
    assert not list(RUN.glob(".*.tmp"))
    if how == "at once":
        fault.step = 0
    train(*options)
    assert_same_run(RUN, finished)


def test_wandb_goes_on_with_the_same_run(data, monkeypatch):
    options = [*data, "loggers.wandb.project=test", "eval_loader=null"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        Fault("raise", step=4).install(patch.setattr)
        train(*options)
    train(*options)
    assert len(metrics(RUN)) == 10
    runs = [path.name.split("-")[3] for path in Path("wandb").glob("offline-run-*")]
    assert len(runs) == 2
    assert runs[0] == runs[1]


def test_what_a_kill_left_of_a_checkpoint_is_cleared_before_the_disk_is_measured(data, monkeypatch):
    train(*data, "stop_at=2ba")
    leftover, real = Path("runs/test/.checkpoint.tmp"), shutil.disk_usage
    leftover.write_bytes(b"half")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=0 if leftover.exists() else 10**9))
    train(*data)
    assert saved_steps("runs/test") == [5, 10]


def test_a_run_that_came_and_went_during_the_start_is_not_overwritten(data, capsys, monkeypatch):
    train(*data, "save_folder=other", "max_duration=1ba")
    monkeypatch.setattr("bert_recipes.training.run.describe", lambda *_: shutil.copytree("other", "runs/test"))
    assert "Another run wrote" in refusal(capsys, train, *data)
    assert saved_steps("runs/test") == [1]
