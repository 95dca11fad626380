"""Runs that diverge."""

import math
import random
from pathlib import Path

import pytest
from helpers import metrics, refusal, saved_steps, state, train
from ranks import Fault

from bert_recipes.training.callbacks.health import Health
from bert_recipes.training.callbacks.step import StepSetup
from bert_recipes.training.composer_model import ObjectiveModel

RUN = Path("runs/test")
OFTEN = ["save_interval=2ba", "save_num_checkpoints_to_keep=1", "eval_loader=null"]


@pytest.fixture
def distort(monkeypatch):
    """Takes a function of the step and the loss, which gives the loss to use."""

    def install(change):
        steps, begin = [0], StepSetup.batch_start
        monkeypatch.setattr(
            StepSetup,
            "batch_start",
            lambda s, state, log: (steps.append(state.timestamp.batch + 1), begin(s, state, log)),
        )
        monkeypatch.setattr(ObjectiveModel, "loss", lambda model, loss, batch: change(int(steps[-1]), loss))

    return install


def test_a_real_divergence_stops_the_run_and_keeps_a_checkpoint_that_works(data, capsys):
    options = [*data, *OFTEN, "max_duration=40ba"]
    train(*options, "stop_at=5ba")
    good = (RUN / "ep0-ba5-rank0.pt").read_bytes()
    for _ in range(2):  # The second time it resumes from step 6, whose weights are finite but useless.
        message = refusal(capsys, train, *options, "optimizer.lr=1e30")
        assert "not finite from step 7 to step 11" in message
        assert f"last good checkpoint is {RUN}/ep0-ba5-rank0.pt" in message
        assert message.removeprefix("error: ") in (RUN / "failure.txt").read_text()
    assert saved_steps(RUN) == [5, 6]
    assert (RUN / "ep0-ba5-rank0.pt").read_bytes() == good
    train(*options, f"load_path={RUN}/ep0-ba5-rank0.pt", "stop_at=8ba")
    assert all(line["loss"] < 5 for line in metrics(RUN / "phase2-128"))


def test_one_bad_step_is_skipped_and_puts_off_its_save(data, capsys, distort):
    distort(lambda step, loss: loss * math.nan if step == 4 else loss)
    train(*data, *OFTEN, "max_duration=6ba", "save_num_checkpoints_to_keep=-1")
    assert "not finite at step 4" in capsys.readouterr().err
    assert [line["loss"] is None for line in metrics(RUN)] == [False, False, False, True, False, False]
    assert saved_steps(RUN) == [2, 5, 6]
    assert all(tensor.isfinite().all() for tensor in state(RUN)["model"].values())


def test_a_run_that_ends_in_bad_steps_does_not_count_as_finished(data, capsys, distort):
    distort(lambda step, loss: loss * math.inf if step > 3 else loss)
    assert "from step 4 to step 5" in refusal(capsys, train, *data, *OFTEN, "max_duration=5ba")
    assert saved_steps(RUN) == [2]


def test_a_lasting_rise_is_reported_and_the_checkpoint_before_it_spared(data, capsys, distort):
    distort(lambda step, loss: loss + 3 * (step > 19))
    options = [*data, *OFTEN, "max_duration=60ba"]
    for stop in (30, 50, 60):  # The rise is noticed, and the checkpoint stays spared, across restarts.
        train(*options, f"stop_at={stop}ba")
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "has risen" in line]
    assert "since step 19" in warning
    assert "ba18-rank0.pt" in warning
    assert saved_steps(RUN) == [18, 60]


def test_noise_a_spike_and_steps_without_masks_are_no_rise():
    health, rng, most = Health(), random.Random(0), 0
    for step in range(1, 20_000):
        loss = 2 + 8 * 0.99**step + rng.gauss(0, 0.4) + 6 * (step % 1000 < 3)
        health.observe(step, 0 if step % 7 == 0 else loss, True)
        most = max(most, health.high_steps)
    assert most < 20
    assert health.sound_step > 19_900


def test_a_signal_after_a_skipped_step_still_saves(data, distort):
    def bad_step_and_signal(step, loss):
        if step == 3:
            Fault("SIGTERM").strike()
        return loss * math.nan if step == 3 else loss

    distort(bad_step_and_signal)
    with pytest.raises(SystemExit, match="143"):
        train(*data)
    assert saved_steps(RUN) == [3]
