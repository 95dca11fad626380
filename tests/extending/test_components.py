"""Components by `_target_`: PyTorch's, Composer's, and ones that misbehave."""

from pathlib import Path

import pytest
import torch
from extending import own_components
from helpers import assert_same_weights, metrics, refusal, saved_steps, state, train
from ranks import finish_on_ranks

OWN = "extending.own_components"
# SparseAdam needs sparse gradients, and torch's own Muon takes only matrices.
OPTIMIZERS = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type)
    and issubclass(value, torch.optim.Optimizer)
    and name not in ("Optimizer", "SparseAdam", "Muon")
]


@pytest.fixture
def short(data):
    return [*data, "max_duration=4ba", "eval_loader=null", "scheduler.t_warmup=0ba"]


def assert_resumes(*run):
    train(*run, "save_folder=whole")
    train(*run, "save_folder=resumed", "stop_at=2ba")
    halfway = state("resumed")["model"]
    train(*run, "save_folder=resumed")
    assert_same_weights("whole", "resumed")
    assert any(not torch.equal(weight, halfway[key]) for key, weight in state("resumed")["model"].items())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_of_torch_trains_and_resumes(short, name):
    assert_resumes(*short, f"optimizer._target_=torch.optim.{name}", "optimizer.lr=0.01")


def test_a_resume_takes_new_options_and_refuses_another_optimizer(short, capsys):
    train(*short, "optimizer._target_=torch.optim.SGD", "optimizer.momentum=0.5", "stop_at=2ba")
    assert "Pass optimizer._target_=torch.optim.SGD" in refusal(capsys, train, *short)
    train(*short, "optimizer._target_=torch.optim.SGD", "optimizer.momentum=0.7")
    assert state("runs/test")["optimizers"]["SGD"]["param_groups"][0]["momentum"] == 0.7


def test_a_scheduler_of_composer_gives_its_rates(short):
    scheduler = [
        "_target_=composer.optim.MultiStepWithWarmupScheduler",
        "milestones=[4ba]",
        "gamma=0.5",
        "t_warmup=2ba",
    ]
    train(*short, "optimizer.lr=0.004", "max_duration=5ba", *(f"scheduler.{option}" for option in scheduler))
    assert [line["lr"] for line in metrics("runs/test")] == pytest.approx([0, 0.002, 0.004, 0.004, 0.002])


def test_an_algorithm_keeps_its_state_and_a_logger_gets_the_losses(short):
    own_components.Collects.losses.clear()
    assert_resumes(*short, f"algorithms.mine._target_={OWN}.ShrinksLoss", f"loggers.mine._target_={OWN}.Collects")
    losses = [line["loss"] for line in metrics("whole")]
    assert own_components.Collects.losses == losses * 2
    assert losses[3] < losses[0] / 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer._target_=torch.optim.RAdm", "Did you mean 'RAdam'?"),
        ("optimizer._target_=torch.optim.SGD optimizer.momentun=0.9", "Did you mean 'momentum'?"),
        ("optimizer._target_=torch.optim.SGD optimizer.momentum=-1", "SGD refuses the options of optimizer"),
        ("optimizer._target_=torch.optim.SparseAdam", "cannot take a step"),
        ("optimizer._target_=torch.nn.Linear", "not a torch.optim.Optimizer"),
        ("optimizer._target_=no_such_package.Mine", "cannot be imported"),
        ("optimizer._target_=os.system", "not a class"),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR", "keeps a state"),
        (f"callbacks.mine._target_={OWN}.Options", "callbacks.mine.needed is not set"),
        (f"callbacks.mine._target_={OWN}.Options callbacks.mine.neded=x", "Did you mean 'needed'?"),
        (f"callbacks.mine={{_target_:\t{OWN}.Options,needed:\tx,every:\toften}}", "callbacks.mine.every is 'often'"),
        (f"callbacks.mine._target_={OWN}.Collects", "Put it under `loggers`"),
        ("callbacks.early_stoper.monitor=loss", "Did you mean 'early_stopper'?"),
        ("callbacks.early_stopper.monitor=acuracy", "Did you mean 'accuracy'?"),
        ("callbacks.early_stopper.monitor=loss eval_loader=null", "this run has none"),
        ("callbacks.saver._target_=composer.callbacks.CheckpointSaver", "Use save_folder and load_path"),
        ("algorithms.ema=true", "never saved or exported"),
        ("algorithms.mix._target_=composer.algorithms.MixUp", "made for image models"),
        ("task=mlmm", "Did you mean 'mlm'?"),
        ("task.teacher=x", "task.teacher"),
        ("task._target_=torch.nn.Linear", "which is no task"),
        (f"task._target_={OWN}.WithRoles task.role=frozen task.part=teachr", "Did you mean 'teacher'?"),
        (f"task._target_={OWN}.WithRoles task.role=unsaved task.part=teacher", "neither trained nor exported"),
        (f"callbacks.mine._target_={OWN}.KeepsAnObject", "holds Python objects"),
        (f"algorithms.mine._target_={OWN}.AddsALayer", "changed the model's layers"),
    ],
)
def test_mistakes_are_named_before_the_first_step(data, capsys, overrides, message):
    assert message in refusal(capsys, train, *data, *overrides.split(" "))
    assert not saved_steps("runs/test")


def test_a_callback_that_fails_loses_no_step(short, capsys):
    with pytest.raises(SystemExit) as stop:
        train(*short, f"callbacks.mine._target_={OWN}.FailsAt", "callbacks.mine.step=3")
    assert stop.value.code == 1
    assert "my own bug" in Path("runs/test/failure.txt").read_text()
    assert saved_steps("runs/test") == [3]
    train(*short)
    train(*short, "save_folder=whole")
    assert_same_weights("whole", "runs/test")


def test_one_rank_can_end_the_run_for_all(data):
    output = finish_on_ranks(*data, f"callbacks.mine._target_={OWN}.StopsAt", "callbacks.mine.step=3")
    assert "Ended by a callback at step 3" in output
    assert saved_steps("runs/test") == [3]
    assert metrics("runs/test", "eval_loss")[-1]["step"] == 3


def test_logged_values_never_replace_the_runs_own(data, capsys):
    train(*data, "max_duration=2ba", "probes=null", f"callbacks.mine._target_={OWN}.LogsOddly")
    assert capsys.readouterr().err.count("'word' is not a single number") == 1
    *steps, evaluation = metrics("runs/test", "step")
    assert [(line["logged/loss"], line["logged/eval_loss"], line["tensor"]) for line in steps] == [(-1, -2, 3)] * 2
    assert min(steps[0]["loss"], evaluation["eval_loss"]) > 0
    assert evaluation["in_evaluation"] == 4


def test_composers_threshold_stopper_and_monitors_work(data):
    monitors = ["callbacks.nan_monitor=true", "callbacks.system_metrics_monitor=true"]
    train(*data, *monitors, "callbacks.threshold_stopper={monitor: loss, threshold: 100}")
    assert saved_steps("runs/test") == [5]  # That of the first evaluation.
    assert any("cpu" in key for key in metrics("runs/test")[-1])
