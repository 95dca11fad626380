"""`cooldown`: a short branch from a run, which is left alone."""

import contextlib
import itertools
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL_ENCODER, metrics, snapshot, started, train

import bert_recipes
from bert_recipes import UserError, cooldown
from bert_recipes.checkpoints.folder import open_checkpoint
from bert_recipes.training.cooldown import cooldown_folder

RUN = Path("runs/test")
# The warm-up takes 8 steps, and the causal stage 25.
LONG = [*SMALL_ENCODER, "max_duration=100ba", "scheduler.t_warmup=8ba", "cooccurrence_embeddings=false", "probes=null"]
LONG += ["max_seq_len=16", "save_interval=4ba", "eval_subset_num_batches=2"]


def stop(data, step, *overrides):
    train(*data, *LONG, f"stop_at={step}ba", *overrides, recipe="encoder-tiny")


def falls(lines):
    return all(after["lr"] <= before["lr"] for before, after in itertools.pairwise(lines))


@pytest.mark.parametrize(
    ("step", "last"), [(4, 14), (12, 24), (55, 66), (96, 100)], ids=["warm-up", "causal", "decay", "end"]
)
def test_the_rate_only_falls_and_the_model_is_usable(data, step, last):
    stop(data, step)
    before = snapshot(RUN)
    branch = cooldown(RUN)
    assert snapshot(RUN) == before
    lines = metrics(branch.folder)
    assert (branch.folder, lines[:step]) == (RUN / f"cooldown-{step}", metrics(RUN))
    assert [line["step"] for line in lines] == [*range(1, last + 1)]
    assert falls(lines[step - 1 :])
    assert lines[step]["lr"] > 0.8 * lines[step - 1]["lr"] > 2 * lines[-1]["lr"]
    assert not any("causal" in line for line in lines[step:])
    record = open_checkpoint(str(branch.folder)).record
    assert record.is_finished
    assert record.run_id != open_checkpoint(str(RUN)).record.run_id
    assert len(bert_recipes.predict(branch.folder, ["w1 [MASK] w3"])[0]) == 5


def test_the_same_command_resumes_it_exactly_though_the_run_has_moved_on(data, capsys):
    stop(data, 12)
    whole = cooldown(RUN, out="whole")
    with contextlib.suppress(KeyboardInterrupt), cooldown_folder(str(RUN), None) as folder:
        train("stop_at=18ba", recipe=f"{folder.location}/recipe.yaml")
        raise KeyboardInterrupt
    stop(data, 30)
    resumed = cooldown(RUN)
    assert resumed.folder == RUN / "cooldown-12"
    weights = (open_checkpoint(str(run.checkpoint)).weights for run in (whole, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not (resumed.folder / "start.pt").exists()
    assert cooldown(RUN, steps=2).metrics["step"] == 32
    capsys.readouterr()
    assert cooldown(RUN).metrics["step"] == 32
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="has 2 steps"):
        cooldown(RUN, steps=3)


def test_it_takes_the_data_from_another_place_and_can_be_moved(data, corpus, capsys):
    stop(data, 4, f"data_local={shutil.copytree(corpus, 'here')}")
    Path("here").rename("there")
    assert cooldown(RUN, data_local="there", steps=1, out="try #2").folder == Path("try #2")
    Path("try #2").rename("moved")
    cooldown(RUN, out="moved")
    assert "already finished" in capsys.readouterr().out


def test_another_model_at_the_same_step_gets_its_own(data):
    stop(data, 4)
    first = snapshot(cooldown(RUN, steps=1).folder)
    stop(data, 4, "autoresume=false", "save_overwrite=true", "seed=1")
    assert cooldown(RUN, steps=1).folder == RUN / "cooldown-4-v2"
    assert snapshot(RUN / "cooldown-4") == first
    with pytest.raises(UserError, match="already holds other files"):
        cooldown(RUN, out=RUN / "cooldown-4")


@pytest.mark.slow
def test_a_live_run_that_prunes_at_every_step_goes_on(data):
    live = [*data, *LONG, "max_duration=1000000ba", "save_interval=1ba", "save_num_checkpoints_to_keep=1"]
    with started(sys.executable, ROOT / "main.py", "encoder-tiny", *live, "log_to_console=false") as process:
        assert any("ba3-" in line for line in process.stdout)
        process.stdout.close()
        branch = cooldown(RUN, steps=2, save_interval="1dur")
        reached = len(metrics(RUN))
        while len(metrics(RUN)) == reached and process.poll() is None:
            time.sleep(0.05)
        assert process.poll() is None
    assert branch.folder.name == f"cooldown-{branch.metrics['step'] - 2}"


@pytest.mark.slow
def test_in_a_bucket_and_from_a_released_run(data, bucket):
    stop(data, 4, f"save_folder=s3://{bucket.name}/run")
    assert cooldown(f"s3://{bucket.name}/run", steps=2).folder == f"s3://{bucket.name}/run/cooldown-4"
    assert open_checkpoint(f"s3://{bucket.name}/run").step == 4
    files = ROOT / "tests/release/6c9e282/files"
    for name in ("stopped-muon", "corpus"):
        shutil.copytree(files / name, name, symlinks=True)
    lines = metrics(cooldown("stopped-muon", steps=2).folder)
    assert (len(lines), falls(lines[2:])) == (5, True)


def test_what_cannot_be_cooled_down(data, trained):
    stop(data, 4)
    before = sorted(Path().rglob("*"))
    for arguments, message in {
        (trained / "pretrained",): "needs no cooldown",
        (trained / "classifier",): "is from fine-tuning",
        ("runs/absent",): "holds no checkpoint yet",
        (RUN, "max_duration=5ba"): "with --steps",
        (RUN, "scheduler.alpha_f=1"): "falls in a line",
        (RUN, "data_locl=x"): "data_locl",
    }.items():
        with pytest.raises(UserError, match=message):
            cooldown(*arguments)
    with pytest.raises(UserError, match="Use `bert-recipes cooldown RUN`"):
        bert_recipes.train("encoder-tiny", *data, *LONG, "cooldown=auto")
    assert sorted(Path().rglob("*")) == before
