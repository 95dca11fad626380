"""The examples of docs/extending.md, as files in the user's folder."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_weights,
    command,
    labelled_rows,
    metrics,
    predictions,
    refusal,
    state,
    train,
    untimed,
    write_lines,
)
from ranks import Fault, finish_on_ranks, run_ranks
from safetensors.torch import load_file

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
MODULES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
RECIPES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


def recipe_with(word):
    (text,) = (text for text in RECIPES if word in text)
    Path("mine.yaml").write_text(text if "extends:" in text else f"extends: test/main\n{text}")
    return "mine.yaml"


def forget_modules():
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def user_files(in_empty_folder, trained):
    for name, code in MODULES.items():
        Path(f"{name}.py").write_text(code)
    Path("runs").mkdir()
    Path("runs/teacher").symlink_to(trained / "pretrained")
    for name, count in (("train", 40), ("dev", 12)):
        write_lines(Path(f"{name}.tsv"), [f"{int(label == 'high')}\t{text}" for text, label in labelled_rows(count)])
    yield
    forget_modules()


def log(folder):
    return [untimed(line) for line in metrics(folder, "step") if "loss" in line or line["step"] == 10]


def whole_and_resumed(word, *overrides):
    """Trains the example twice, once with a stop, and checks that both end alike."""
    recipe = recipe_with(word)
    train(*overrides, "save_folder=whole", recipe=recipe)
    train(*overrides, "save_folder=resumed", "stop_at=3ba", recipe=recipe)
    train(*overrides, "save_folder=resumed", recipe=recipe)
    assert_same_weights("whole", "resumed")
    assert log("whole") == log("resumed")
    assert len(metrics("resumed")) == 10


def test_every_example_on_the_page_is_tested_here():
    assert [*MODULES] == ["my_callback", "my_optimizer", "my_schedule", "my_task", "my_scorer"]
    assert len(RECIPES) == 6


def test_the_callback_keeps_its_count_through_a_resume(data):
    whole_and_resumed("MaskCounter", *data)
    counts = {line["step"]: line["masks_seen"] for line in metrics("resumed", "masks_seen")}
    assert [*counts] == [2, 4, 6, 8, 10]
    assert counts[10] > 3 * counts[2] > 0
    assert [*state("resumed")["optimizers"]] == ["RAdam"]


def test_the_optimizer_trains_and_resumes(data):
    whole_and_resumed("Signum", *data)
    stored = state("resumed")["optimizers"]["Signum"]
    assert stored["param_groups"][0]["momentum"] == 0.8
    assert all(own.keys() == {"average"} for own in stored["state"].values())
    train(*data, "save_folder=still", "optimizer.lr=1e-12", recipe="mine.yaml")
    assert metrics("resumed", "eval_loss")[-1]["eval_loss"] < metrics("still", "eval_loss")[-1]["eval_loss"]


def test_the_schedule_sets_the_rates(data):
    whole_and_resumed("Halvings", *data, "optimizer.lr=0.004")
    assert [line["lr"] * 1000 for line in metrics("resumed")] == pytest.approx([0, 2, 4, 4, 4, 2, 2, 2, 1, 1])


def test_the_early_stopper_ends_the_run_at_the_same_step_after_a_resume(data, capsys):
    # No gain is large enough, so the first evaluation stays the best.
    run = [*data, "eval_interval=1ba", "callbacks.early_stopper.min_delta=100"]
    recipe = recipe_with("early_stopper")
    train(*run, "save_folder=whole", recipe=recipe)
    assert "Ended by a callback at step 4" in capsys.readouterr().out
    for stop in (["stop_at=2ba"], [], []):
        train(*run, *stop, "save_folder=resumed", recipe=recipe)
    assert "A callback has already ended the run, at step 4" in capsys.readouterr().out
    assert_same_weights("whole", "resumed")
    assert [line["step"] for line in metrics("resumed", "eval_loss")] == [1, 2, 3, 4]
    train(*data, "save_folder=resumed")
    assert metrics("resumed")[-1]["step"] == 10


def test_the_task_trains_its_projection_and_leaves_its_teacher_out(data, capsys):
    whole_and_resumed("MatchTeacher", *data, "eval_interval=5ba")
    first, *_, last = metrics("whole", "eval_distance")
    assert last["eval_distance"] < first["eval_distance"]
    weights = state("resumed")["model"]
    assert {key.partition(".")[0] for key in weights} == {"model", "projection"}
    assert "is not used" not in capsys.readouterr().err
    assert "task" in refusal(capsys, train, *data, "save_folder=resumed", "max_duration=12ba")

    # What it wrote opens without its code, and never imports that.
    forget_modules()
    Path("my_task.py").write_text("raise SystemExit('imported')")
    command("export", "resumed", "out")
    extras = load_file("out/extras.safetensors")
    torch.testing.assert_close(extras, {key: weights[key] for key in ("projection.weight", "projection.bias")})
    assert len(predictions(capsys, "out", "w1 [MASK]")[0]) == 5
    train(*data, "load_path=resumed", "load_mode=weights", "max_duration=1ba")
    assert "further models of" in capsys.readouterr().err
    assert "my_task" not in sys.modules


def test_the_task_can_be_planned(data, capsys):
    command("plan", recipe_with("MatchTeacher"), *data, "device=gpu", "--gpu", "a100-80gb", "--json")
    planned = json.loads(capsys.readouterr().out)["checkpoint_bytes"]
    train(*data, "max_duration=1ba", recipe="mine.yaml")
    assert planned == pytest.approx(Path("runs/test/latest-rank0.pt").stat().st_size, rel=0.05)


def test_the_task_and_the_callback_resume_on_two_ranks_after_a_signal(data):
    recipe = recipe_with("MatchTeacher")
    run = [*data, "callbacks.masks._target_=my_callback.MaskCounter", "device_train_microbatch_size=2"]
    finish_on_ranks(*run, "save_folder=whole", recipe=recipe)
    statuses, _ = run_ranks(*run, "save_folder=resumed", recipe=recipe, fault=Fault("SIGTERM", step=4, rank=1))
    assert statuses == [143, 143]
    finish_on_ranks(*run, "save_folder=resumed", recipe=recipe)
    assert_same_weights("whole", "resumed")
    assert log("whole") == log("resumed")


def test_the_scorer_fine_tunes_resumes_and_predicts(capsys):
    fast = ["load_path=runs/teacher", "device=cpu", "global_train_batch_size=8", "optimizer.lr=5e-3"]
    whole_and_resumed("Scoring", *fast, "max_duration=10ba")
    train(*fast, "max_duration=60ba", "eval_interval=60ba", "save_folder=longer", recipe="mine.yaml")
    assert json.loads(Path("resumed/results.json").read_text())["best_metric"] == "loss"
    command("export", "longer", "out")
    low, high = predictions(capsys, "out", "w1 w2 w3 w4", "w11 w12 w13 w14", "--task", "my_scorer.Scoring")
    assert low < 0.25 < 0.75 < high
    command("predict", "out", "w1")
    assert "my_scorer.Scoring trained this model" in capsys.readouterr().err
