"""The best model is the best of the steps that a run has, and is never lost to another run."""

from pathlib import Path

import pytest
from helpers import finetune, metrics, refusal, results, snapshot

from bert_recipes.checkpoints.folder import open_checkpoint

RUN = Path("runs/classification")


@pytest.fixture
def tune(trained):
    """Fine-tunes with a loss that falls at each evaluation. `until` stops it early."""

    def run(*overrides, until=None):
        files = [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv", "best_metric=loss"]
        steps = ["max_duration=40ba", "eval_interval=5ba", "save_interval=20ba", "optimizer.lr=2e-3"]
        finetune(trained / "pretrained", *files, *steps, *overrides, *([f"stop_at={until}ba"] if until else []))

    return run


def best_step(name="best-rank0.pt"):
    return open_checkpoint(str(RUN / name)).step


def lose(*patterns):
    for pattern in patterns:
        for path in RUN.glob(pattern):
            path.unlink()


def killed_at_35(tune):
    tune("save_num_checkpoints_to_keep=2", until=35)
    lose("ep*-ba35-*", "latest*", "results.json")
    assert best_step() == 35


def test_a_resume_that_takes_another_way_has_the_best_of_its_own_steps(tune):
    killed_at_35(tune)
    tune("optimizer.weight_decay=0.9", "max_duration=25ba")  # That decay undoes the training.
    logged = min(metrics(RUN, "eval_loss"), key=lambda line: line["eval_loss"])
    assert (best_step(), results()["step"], results()["loss"]) == (20, logged["step"], logged["eval_loss"])
    assert best_step("abandoned-best-ba35-rank0.pt") == 35


def test_an_exact_resume_leaves_what_an_uninterrupted_run_does(tune):
    tune("save_folder=whole")
    killed_at_35(tune)
    tune()
    assert snapshot(RUN).keys() == snapshot("whole").keys()
    assert open_checkpoint(str(RUN / "best-rank0.pt")).identity == open_checkpoint("whole/best-rank0.pt").identity


def test_the_best_of_a_finished_run_stays_when_it_is_made_longer(tune):
    tune("max_duration=10ba")
    finished = (RUN / "best-rank0.pt").read_bytes()
    tune(until=25)
    tune()
    assert (best_step(), (RUN / "best-ba10-rank0.pt").read_bytes()) == (40, finished)


@pytest.mark.parametrize("lost", [("ep*", "latest*"), ("ep*", "latest*", "*.json*", "*.yaml")])
def test_a_best_model_alone_is_not_replaced_by_another_run(tune, trained, capsys, lost):
    tune("max_duration=5ba")
    lose(*lost)
    before = snapshot(RUN)
    assert "best-rank0.pt" in refusal(
        capsys, tune, "max_duration=5ba", f"train_file={trained}/dev.csv", f"eval_file={trained}/train.csv"
    )
    assert snapshot(RUN) == before
    tune("max_duration=3ba", "autoresume=false", "save_overwrite=true")
    assert best_step() == 3


def test_a_run_that_is_killed_before_its_first_checkpoint_starts_again(tune):
    tune(until=10)
    lose("ep*", "latest*", "results.json")
    tune(until=15)
    assert [path.name for path in RUN.glob("*best*")] == ["best-rank0.pt"]
    assert best_step() == 15
