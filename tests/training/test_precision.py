"""Runs in bf16 on a CPU, the choice of a precision, and fp16's skipped steps."""

import math
from types import SimpleNamespace

import pytest
import torch
from composer.core import Precision
from helpers import NO_DROPOUT, assert_same_run, finetune, metrics, results, train
from ranks import run_ranks

from bert_recipes.errors import UserError
from bert_recipes.model import cpu
from bert_recipes.training.callbacks.guards import DivergenceGuard, GradientGuard
from bert_recipes.training.callbacks.health import Health

BF16 = "precision=amp_bf16"


def losses(folder):
    return [line["loss"] for line in metrics(folder)]


@pytest.mark.parametrize("choice", ["optimizer.name=muon", "model.name=hf_bert"])
def test_bf16_follows_fp32_and_resumes_exactly(data, either_bf16, choice):
    run = [*data, choice, "max_duration=6ba", "global_train_batch_size=16"]
    train(*run, BF16, "save_folder=whole")
    train(*run, BF16, "stop_at=2ba")
    train(*run, BF16)
    assert_same_run("whole", "runs/test", slice(-1, None))
    for precision in ("fp32", "amp_bf16"):
        train(*run, *NO_DROPOUT, f"precision={precision}", f"save_folder={precision}")
    assert losses("amp_bf16") == pytest.approx(losses("fp32"), abs=0.01)
    assert losses("amp_bf16") != pytest.approx(losses("fp32"), abs=1e-5)


def test_two_ranks_resume_exactly_in_bf16(data):
    run = [*data, BF16, "max_duration=4ba", "device_train_microbatch_size=2", "optimizer.name=muon"]
    for overrides in (["save_folder=whole"], ["stop_at=1ba"], []):
        assert run_ranks(*run, *overrides)[0] == [0, 0]
    assert_same_run("whole", "runs/test", slice(-1, None))


def test_fine_tuning_learns_and_resumes_exactly_in_bf16(trained, either_bf16):
    run = [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv", BF16, "max_duration=4ep"]
    for overrides in (["save_folder=whole"], ["stop_at=5ba"], []):
        finetune(trained / "pretrained", *run, *overrides)
    assert losses("whole") == losses("runs/classification")
    assert results("whole")["accuracy"] > 0.9


@pytest.fixture
def cpu_with_bf16(monkeypatch):
    """Only the choice sees the other processor. The products stay those that this one can compute."""
    module = "bert_recipes.training.hardware.cards.cpu"
    return lambda has: monkeypatch.setattr(module, SimpleNamespace(**{**vars(cpu), "NATIVE_BF16": has}))


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "amp_bf16"), (False, "fp32")])
def test_auto_follows_the_processor_and_a_resumed_run_keeps_its_own(data, capsys, cpu_with_bf16, has_bf16, precision):
    cpu_with_bf16(has_bf16)
    train(*data, "save_folder=whole")
    train(*data, "stop_at=5ba")
    assert f"precision: {precision} (this CPU has" in capsys.readouterr().out
    cpu_with_bf16(not has_bf16)
    train(*data)
    assert f"precision: {precision} (the run began in it" in capsys.readouterr().out
    assert_same_run("whole", "runs/test")
    train(*data, "load_path=runs/test", "max_seq_len=512", "max_duration=1ba")
    assert f"precision: {precision}" not in capsys.readouterr().out  # A new phase chooses anew.


def test_a_change_of_precision_that_was_asked_for_is_reported(data, capsys):
    train(*data, "precision=fp32", "stop_at=2ba")
    train(*data, BF16, "stop_at=3ba")
    assert "The run was in fp32, but the recipe asks for another" in capsys.readouterr().err


def test_emulated_bf16_says_that_it_is_slow(data, capsys, monkeypatch):
    monkeypatch.setattr(cpu, "NATIVE_BF16", False)
    train(*data, BF16, "max_duration=1ba")
    assert "bf16 is emulated" in capsys.readouterr().err


class ScaledRun:
    """Composer scales losses only on a GPU, so its steps are taken here, with a real scaler and the real guards."""

    def __init__(self, last_step, scale=2.0**16):
        model, scaler = torch.nn.Linear(2, 1), torch.GradScaler("cpu", scale)
        self.state = SimpleNamespace(model=model, scaler=scaler, precision=Precision.AMP_FP16)
        self.optimizer, self.gradient = torch.optim.SGD(model.parameters(), 0.1), GradientGuard(None)
        self.guard, self.steps = DivergenceGuard(Health(), self.gradient, None, last_step, set()), 0

    def step(self, size):
        """Whether the weights moved. The bias's gradient is `size` times the loss scale, in fp16."""
        state, before = self.state, self.state.model.bias.item()
        self.optimizer.zero_grad()
        state.scaler.scale(state.model(torch.zeros(2)).half().float().sum() * size).backward()
        state.scaler.unscale_(self.optimizer)
        self.gradient.after_train_batch(state, None)
        state.scaler.step(self.optimizer)
        state.scaler.update()
        self.steps += 1
        state.timestamp, state.total_loss_dict = SimpleNamespace(batch=self.steps), {"loss/train/total": 1.0}
        self.guard.batch_end(state, None)
        return state.model.bias.item() != before


def test_each_fp16_overflow_is_reported_and_the_run_goes_on(capsys):
    run, logged = ScaledRun(100), []
    for _ in range(9):
        logged.append((run.step(100), run.gradient.values["skipped"], run.gradient.values["loss_scale"]))
    assert logged == [(False, True, 2 ** (16 - n)) for n in range(7)] + [(True, False, 512)] * 2
    assert capsys.readouterr().err.count("overflowed fp16 at step") == 7


def test_gradients_that_no_loss_scale_makes_finite_end_the_run():
    run = ScaledRun(100)
    with pytest.raises(UserError, match="not finite from step 17 to step 21"):
        [run.step(math.nan) for _ in range(30)]


def test_an_fp16_run_that_skipped_every_step_has_not_finished():
    run = ScaledRun(2)
    run.step(100)
    with pytest.raises(UserError, match="no weight was trained"):
        run.step(100)
