import shutil
from pathlib import Path

import pytest
from helpers import FAST, command, metrics, refusal, results, write_lines

from bert_recipes.suites import runner

OUT = Path("runs/suite")
OWN_TASK = """
from bert_recipes.tasks.classification.task import Classification

class Modest(Classification):
    lower_is_better = ("loss", "macro_f1")
"""
SUITE = """
seeds: [4]
max_duration: 4ba
device_train_microbatch_size: 64
tasks:
  <names>: {task: token_classification, train_file: train.conll, eval_file: dev.conll}
  own: {task: {_target_: suite_task.Modest}, best_metric: macro_f1, train_file: train.csv, eval_file: dev.csv}
"""


@pytest.fixture
def suite(trained):
    for name in ("train.csv", "dev.csv", "train.conll", "dev.conll"):
        shutil.copy(trained / name, name)
    write_lines(Path("suite_task.py"), [OWN_TASK])
    return ["suite", write_lines(Path("suite.yaml"), [SUITE]), trained / "pretrained", *FAST]


def test_models_are_compared_on_any_task_and_a_rerun_takes_only_what_is_new(suite, capsys, monkeypatch, trained):
    monkeypatch.setattr(runner, "_slots", lambda suite: ["0", "1"])
    command(*suite, "--tasks=<names>")
    command(*suite, "random", "save_num_checkpoints_to_keep=0")
    output, summary = capsys.readouterr().out, results(OUT)
    assert "3 job(s) to run, 1 finished earlier" in output
    assert [(task["metric"], task["lower_is_better"]) for task in summary["tasks"].values()] == [
        ("f1", False),
        ("macro_f1", True),
    ]
    folders = [Path(job["folder"]) for job in summary["jobs"]]
    cells = [(task["metric"], cell) for task in summary["tasks"].values() for cell in task["models"].values()]
    for folder, (metric, cell) in zip(folders, cells, strict=True):
        assert cell["seeds"] == {"4": results(folder)[metric]}
        assert f"{cell['mean']:.4f}" in output
    for folder, task in zip(folders[::2], summary["tasks"].values(), strict=True):
        assert task["baselines"]["linear"]["score"] == results(folder)["baselines"]["linear"][task["metric"]]
    assert "linear 1.0000" in output
    assert "On <names>, paired row by row with a linear model: pretrained is worse, beyond the noise" in output
    assert [model["random"] for model in summary["models"].values()] == [False, True]
    assert ["new weights: all" in (folder / "log.txt").read_text() for folder in folders] == [False, True] * 2
    assert [folder for folder in folders if any(folder.glob("*.pt"))] == folders[:1]
    assert len(metrics(folders[0])) == 4
    page = (OUT / "report.html").read_text("utf-8")
    assert "<h2>&lt;names&gt;</h2>" in page
    assert "<names>" not in page

    assert "finished with another optimizer.eps" in refusal(capsys, command, *suite, "optimizer.eps=1e-5")
    Path("dev.csv").write_text(Path("dev.csv").read_text() + "w1,low\n")
    assert "another content of eval_file" in refusal(capsys, command, *suite)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("tasks.own.eval_file=absent.csv", "seed 4: absent.csv is no file"),
        ("tasks.own.best_metric=acuracy", "Did you mean 'accuracy'"),
        ("./absent", "absent does not exist"),
        ("--tasks=onw", "Valid tasks: <names>, own"),
    ],
)
def test_a_mistake_in_the_last_job_is_named_before_the_first_starts(suite, capsys, argument, message):
    assert message in refusal(capsys, command, *suite, argument)
    assert not OUT.exists()


def test_a_runs_results_are_not_overwritten(suite, capsys, trained):
    assert "is not a suite's" in refusal(capsys, command, *suite, f"save_folder={trained}/tagger")
