"""A run that is made longer: where it goes on from, its learning rate, and what stays of the shorter one."""

import itertools
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_weights, full_disk, metrics, refusal, saved_steps, snapshot, train

from bert_recipes.checkpoints.folder import RunFolder, open_checkpoint
from bert_recipes.checkpoints.reader import read_checkpoint
from bert_recipes.config.load import load_recipe
from bert_recipes.training.longer import before_decay

RUN = Path("runs/test")
PEAK = 1e-3
# The decay of a run of 12 steps begins after step 6.
STABLE = [
    *(
        "scheduler.name=warmup_stable_decay",
        "scheduler.t_decay=0.5dur",
        "scheduler.t_warmup=2ba",
        f"optimizer.lr={PEAK}",
    ),
    *("max_duration=12ba", "save_interval=4ba", "save_num_checkpoints_to_keep=1", "probes=null", "eval_interval=1dur"),
]
TWICE = "max_duration=24ba"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("longer")
    for name, more in (("short", []), ("planned", [TWICE])):
        train(f"data_local={corpus}", "device=cpu", *STABLE, *more, f"save_folder={folder / name}")
    return folder


@pytest.fixture
def run(runs, data):
    """The command of a finished run, which is in `RUN`."""
    shutil.copytree(runs / "short", RUN, symlinks=True)
    return [*data, *STABLE]


def finished_name():
    return next(RUN.glob("ep*-ba12-rank0.pt")).name


def rates(folder=RUN):
    return [line["lr"] / PEAK for line in metrics(folder)]


def steepest_rise(shares):
    return max(after - before for before, after in itertools.pairwise(shares))


def test_it_goes_on_from_before_the_decay_and_equals_a_run_that_was_planned_so(run, runs, capsys):
    assert saved_steps(RUN) == [6, 12]
    before, name = snapshot(RUN), finished_name()
    train(*run, TWICE, "stop_at=9ba")
    said = capsys.readouterr().out
    assert "goes on from its last checkpoint before the decay" in said
    assert f"the model of step 12 stays in {RUN / name}" in said
    assert open_checkpoint(str(RUN)).step == 9
    train(*run, TWICE)
    assert_same_weights(RUN, runs / "planned")
    assert rates() == rates(runs / "planned")
    after = snapshot(RUN)
    assert (after[name], after["metrics-ba12.jsonl"]) == (before[name], before["metrics.jsonl"])
    assert saved_steps(RUN) == [12, 12, 24]  # The new checkpoint before the decay has the finished model's step.


def test_it_can_be_made_longer_again_and_then_overwritten(run, data):
    train(*run, TWICE)
    finished = {path: path.read_bytes() for path in (RUN / finished_name(), *RUN.glob("ep*-ba24-rank0.pt"))}
    train(*run, "max_duration=32ba")
    assert {path: path.read_bytes() for path in finished} == finished
    assert rates()[2:17] == [1] * 15
    train(*run, "autoresume=false", "save_overwrite=true")
    assert (saved_steps(RUN), open_checkpoint(str(RUN)).step) == ([6, 12], 12)
    assert not [name for name in snapshot(RUN) if name.startswith(("superseded", "metrics-"))]


def test_a_longer_run_that_fails_before_it_saves_leaves_the_finished_one(run, capsys):
    before = snapshot(RUN)
    with full_disk(30_000):
        assert "cannot be written" in refusal(capsys, train, *run, TWICE)
    assert open_checkpoint(str(RUN)).step == 12
    train(*run)
    assert "already finished" in capsys.readouterr().out
    assert snapshot(RUN)["metrics.jsonl"] == before["metrics.jsonl"]


def test_it_warms_up_smoothly_if_that_checkpoint_is_gone_and_resumes_exactly(run, capsys):
    next(RUN.glob("ep*-ba6-rank0.pt")).unlink()
    shutil.copytree(RUN, "whole", symlinks=True)
    longer = [*run, "max_duration=40ba"]
    train(*longer, "save_folder=whole")
    assert "before the decay is gone, so the rate warms up again from 2% of its peak" in capsys.readouterr().out
    train(*longer, "stop_at=15ba")
    train(*longer)
    assert_same_weights(RUN, "whole")
    assert rates()[12] == pytest.approx(0.02)
    assert steepest_rise(rates()[2:]) < 0.1 < 0.8 < max(rates()[12:])
    assert 12 in saved_steps(RUN)


@pytest.mark.parametrize(
    ("schedule", "stop"),
    [
        ("scheduler.name=linear_decay_with_warmup", "1dur"),
        ("scheduler.name=polynomial_with_warmup", "0.9dur"),
        ("scheduler._target_=composer.optim.CosineAnnealingWithWarmupScheduler", "1dur"),
    ],
)
def test_no_schedule_jumps(data, schedule, stop):
    run = [*data, schedule, f"optimizer.lr={PEAK}", "scheduler.t_warmup=0.2dur", "probes=null", "eval_loader=null"]
    train(*run, f"stop_at={stop}", "save_num_checkpoints_to_keep=1")
    train(*run, "max_duration=320sp", "save_num_checkpoints_to_keep=1")
    assert len(rates()) == 40
    assert steepest_rise(rates()[2:]) < 0.12
    assert (10 in saved_steps(RUN)) == (stop == "1dur")


def test_a_warm_up_that_is_over_does_not_begin_again(data):
    run = [*data, *STABLE, "scheduler.t_warmup=0.25dur", "eval_loader=null"]
    train(*run, "stop_at=4ba")
    train(*run, "max_duration=100ba", "stop_at=6ba")
    train(*run, "max_duration=100ba", "stop_at=8ba")
    assert rates()[3:] == [1] * 5


def test_a_few_more_steps_in_the_middle_of_the_decay_repeat_none(data):
    run = [*data, *STABLE, "eval_loader=null"]
    train(*run, "stop_at=11ba")
    taken = metrics(RUN)
    train(*run, "max_duration=14ba")
    assert metrics(RUN)[:11] == taken
    assert steepest_rise(rates()[2:]) < 0.1


def test_a_finished_model_that_was_copied_as_the_latest_stays(run):
    finished = (RUN / "latest-rank0.pt").read_bytes()
    shutil.rmtree(RUN)
    RUN.mkdir()
    (RUN / "latest-rank0.pt").write_bytes(finished)
    train(*run, "max_duration=17ba")
    assert (RUN / finished_name()).read_bytes() == finished


def test_where_nothing_can_be_deleted_it_keeps_its_progress(data, monkeypatch):
    monkeypatch.setattr("bert_recipes.stores.location.LocalFolder.can_delete", False)
    for more in ([], [TWICE, "stop_at=7ba"]):
        train(*data, *STABLE, "eval_loader=null", "save_num_checkpoints_to_keep=2", *more)
    assert open_checkpoint(str(RUN)).step == 7


def test_a_checkpoint_at_the_finished_step_is_told_apart_and_the_finished_one_can_stand_alone(run):
    first, longer = RUN / finished_name(), [*run, TWICE, "global_train_batch_size=16"]
    train(*longer, "stop_at=12ba")
    taken = metrics(RUN)
    train(*longer, "stop_at=13ba")
    assert (metrics(RUN)[:12], (RUN / "metrics-ba12.jsonl").exists()) == (taken, True)
    assert open_checkpoint(str(RUN)).record.run_id != open_checkpoint(str(first)).record.run_id
    for path in {*RUN.glob("*.pt")} - {first}:
        path.unlink()
    assert open_checkpoint(str(RUN)).path == str(first)


@pytest.mark.parametrize(
    ("duration", "goes_back"), [("13ba", False), ("14ba", True), ("192sp", True), ("20s", False), ("60s", True)]
)
def test_it_goes_back_only_where_that_pays(run, duration, goes_back):
    newest = open_checkpoint(str(RUN))
    newest.timestamp["total_wct"] = timedelta(seconds=10)
    found = before_decay(load_recipe("test/main", [*run, f"max_duration={duration}"]), RunFolder(str(RUN)), newest)
    assert (found and found.step) == (6 if goes_back else None)


def test_a_decay_that_is_put_off_does_not_make_the_rate_jump(data):
    run = [*data, *STABLE, "eval_loader=null", "max_duration=30ba", "scheduler.t_decay=0.9dur"]
    train(*run, "stop_at=16ba")
    train(*run, "scheduler.t_decay=0.1dur", "stop_at=24ba")
    assert steepest_rise(rates()[2:]) < 0.1 < rates()[-1] - rates()[15]


def test_in_a_bucket(data, runs, bucket):
    run = [*data, *STABLE, f"save_folder=s3://{bucket.name}/run"]
    for more in ([], [TWICE, "stop_at=9ba"], [TWICE]):
        train(*run, *more)
    ended = open_checkpoint(f"s3://{bucket.name}/run")
    torch.testing.assert_close(ended.weights, open_checkpoint(str(runs / "planned")).weights, rtol=0, atol=0)
    assert f"run/{next((runs / 'short').glob('ep*-ba12-*')).name}" in [item.key for item in bucket.objects.all()]


def test_a_released_checkpoint_knows_where_its_decay_began():
    record = read_checkpoint(ROOT / "tests/release/6c9e282/files/encoder-base/ep2-ba3-rank0.pt").record
    assert record.decay_step == record.total_steps // 2
