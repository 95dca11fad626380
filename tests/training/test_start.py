"""Resuming, and going from 128 tokens to 512."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    WORDS,
    assert_same_weights,
    convert,
    locked_only,
    make_documents,
    make_tokenizer,
    metrics,
    refusal,
    snapshot,
    state,
    train,
    write_lines,
)

FIRST, SECOND = "runs/test", "runs/test/phase2-512"
LOAD = f"load_path={FIRST}/latest-rank0.pt"
BOTH_MODELS = pytest.mark.parametrize("model", ["model.name=mosaic_bert", "model.name=hf_bert"])


def column(folder, key):
    return [line[key] for line in metrics(folder)]


def adam_steps(folder):
    (optimizer,) = state(folder)["optimizers"].values()
    return {int(values["step"]) for values in optimizer["state"].values()}


@pytest.mark.parametrize("stop", [2, 6, 14], ids=["mid-epoch", "epoch's end", "third epoch"])
@pytest.mark.parametrize("variant", ["optimizer.name=muon", "model.name=hf_bert", "train_loader.num_workers=1"])
def test_a_resumed_run_equals_an_uninterrupted_one(data, stop, variant):
    run = [*data, variant, "max_duration=16ba"]
    train(*run, "save_folder=whole")
    train(*run, f"stop_at={stop}ba")
    train(*run)
    assert_same_weights("whole", FIRST)
    assert [column(FIRST, key) for key in ("step", "loss", "lr")] == [
        column("whole", k) for k in ("step", "loss", "lr")
    ]
    assert snapshot(FIRST).keys() >= {"ep2-ba16-rank0.pt"} <= snapshot("whole").keys()


def test_steps_after_the_last_checkpoint_are_logged_once(data):
    train(*data)
    losses = column(FIRST, "loss")
    Path(FIRST, "ep1-ba10-rank0.pt").unlink()
    with Path(FIRST, "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    train(*data)
    assert column(FIRST, "loss") == losses


def test_a_finished_run_says_so_and_refuses_changes_that_could_not_act(data, capsys):
    train(*data)
    before = snapshot(FIRST)
    train(*data)
    assert "already finished" in capsys.readouterr().out
    assert "optimizer.lr would have no effect" in refusal(capsys, train, *data, "optimizer.lr=0.5")
    assert snapshot(FIRST) == before
    train(*data, "max_duration=12ba")
    assert column(FIRST, "step") == list(range(1, 13))


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.01",
        "optimizer.betas=[0.5,0.9]",
        "optimizer.eps=0.1",
        "optimizer.weight_decay=0.01",
        "scheduler.alpha_f=0.9",
        "mlm_probability=0.5",
        "global_train_batch_size=4",
        "model.model_config.hidden_dropout_prob=0.3",
    ],
)
def test_a_change_on_resume_takes_effect(data, capsys, change):
    train(*data, "stop_at=4ba")
    shutil.copytree(FIRST, "changed", symlinks=True)
    train(*data)
    train(*data, "save_folder=changed", change)
    assert f"changed: {change.partition('=')[0]} from" in capsys.readouterr().out
    assert column("changed", "loss")[:4] == column(FIRST, "loss")[:4]
    assert column("changed", "loss")[-1] != column(FIRST, "loss")[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.model_config.hidden_size=64", "has 32"),
        ("model.model_config.num_attention_heads=4", "has 2"),
        ("model.name=hf_bert", "holds a mosaic_bert"),
        ("optimizer.name=muon", "Pass optimizer.name=decoupled_adamw"),
        ("seed=3", "changed: seed, train_loader.dataset.shuffle_seed"),
        ("train_loader.dataset.split=val", "is not what"),
        ("max_seq_len=512", "add load_path="),
        ("tokenizer_name=other", "does not match"),
        ("autoresume=false", "save_overwrite=true"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused(data, capsys, change, message):
    make_tokenizer("other", WORDS[::-1])
    train(*data, "stop_at=2ba")
    before = snapshot(FIRST)
    assert message in refusal(capsys, train, *data, change)
    assert snapshot(FIRST) == before


def test_data_may_move_but_not_change(data, corpus, tokenizer_dir, capsys):
    train(*data, "stop_at=2ba")
    convert(write_lines(Path("a.txt"), make_documents(52, seed=9)), "other", "--tokenizer", tokenizer_dir)
    assert "is not what" in refusal(capsys, train, *data, "data_local=other")
    train(*data, f"data_local={shutil.copytree(corpus, 'moved')}")
    assert len(metrics(FIRST)) == 10


def test_overwriting_replaces_the_old_run(data):
    train(*data)
    train(*data, "autoresume=false", "save_overwrite=true", "max_duration=2ba")
    assert {name for name in snapshot(FIRST) if name.startswith("ep")} == {"ep0-ba2-rank0.pt"}
    assert column(FIRST, "step") == [1, 2]


@BOTH_MODELS
def test_a_finished_run_goes_on_at_512_by_overrides_alone(data, capsys, model):
    train(*data, model)
    before = snapshot(FIRST)
    capsys.readouterr()
    second = [*data, model, LOAD, "max_seq_len=512", "optimizer.lr=1e-4", "scheduler.t_warmup=0ba", "max_duration=4ba"]
    train(*second, "save_num_checkpoints_to_keep=1", "save_interval=1ba")
    output = capsys.readouterr().out
    for line in ("kept: weights, optimizer moments\n", "reset: clock, place in the schedule, data position\n"):
        assert line in output
    assert "4 steps will follow" in output
    assert f"saving to: {SECOND}" in output
    assert snapshot(FIRST) == before
    assert (column(SECOND, "step"), column(SECOND, "lr")[0], adam_steps(SECOND)) == ([1, 2, 3, 4], 1e-4, {14})
    assert metrics(SECOND, "eval_loss")[0] == {**metrics(FIRST, "eval_loss")[-1], "step": 0}


def test_a_new_phase_at_the_same_length_carries_exactly_the_weights_and_moments(data):
    flat = [*data, "scheduler.name=constant_with_warmup", "scheduler.t_warmup=0ba"]
    train(*flat)
    frozen = ["max_duration=1ba", "optimizer.lr=1e-30", "optimizer.weight_decay=0", "mlm_probability=1e-9"]
    train(*flat, LOAD, *frozen)  # A step with a zero gradient.
    before, after = state(FIRST), state("runs/test/phase2-128")
    torch.testing.assert_close(after["model"], before["model"])
    (old,), (new,) = before["optimizers"].values(), after["optimizers"].values()
    for name, values in old["state"].items():
        torch.testing.assert_close(new["state"][name]["exp_avg"], 0.9 * values["exp_avg"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("folder", [FIRST, "elsewhere"])
@pytest.mark.parametrize("mode", ["auto", "weights"])
def test_a_restarted_phase_2_continues_phase_2(data, capsys, folder, mode):
    train(*data)
    second = [*data, LOAD, "max_seq_len=512", f"load_mode={mode}"]
    train(*second, "save_folder=whole")
    train(*second, f"save_folder={folder}", "stop_at=3ba")
    for name in [name for name in snapshot(FIRST) if folder != FIRST and name.endswith(".pt")]:
        Path(FIRST, name).unlink()  # Phase 2 no longer needs them.
    train(*second, f"save_folder={folder}")
    assert_same_weights("whole", SECOND if folder == FIRST else folder)
    capsys.readouterr()
    train(*second, f"save_folder={folder}")
    assert "already finished" in capsys.readouterr().out


@BOTH_MODELS
@pytest.mark.parametrize("duration", ["20ba", "160sp"])
def test_stop_at_gives_90_and_10_percent_on_one_schedule(data, capsys, model, duration):
    run = [*data, model, f"max_duration={duration}"]
    train(*run, "save_folder=whole")
    train(*run, "stop_at=0.9dur")
    train(*run, "stop_at=0.9dur")
    assert "already reached stop_at" in capsys.readouterr().out
    assert "Leave out stop_at" in refusal(capsys, train, *run, LOAD, "max_seq_len=512", "stop_at=0.9dur")
    train(*run, LOAD, "max_seq_len=512")
    assert "reset: data position\n" in capsys.readouterr().out
    assert (column(SECOND, "step"), adam_steps(SECOND)) == ([19, 20], {20})
    assert column(FIRST, "lr") + column(SECOND, "lr") == column("whole", "lr")


@pytest.mark.parametrize("duration", ["4ep", "480sp"])
def test_the_schedule_stays_continuous_when_the_steps_change_size(data, duration):
    run = [*data, f"max_duration={duration}", "scheduler.alpha_f=0"]
    train(*run, "max_seq_len=16", "stop_at=0.5dur")
    train(*run, LOAD, "max_seq_len=512", "global_train_batch_size=5")
    first, second = column(FIRST, "lr"), column(SECOND, "lr")
    assert second[0] == pytest.approx(2 * first[-1] - first[-2])
    assert second[-1] == pytest.approx(second[-2] - second[-1])


def test_load_path_into_its_own_unfinished_run_goes_on_in_place(data, capsys):
    train(*data, "save_folder=whole")
    train(*data, "stop_at=3ba")
    train(*data, LOAD, "stop_at=7ba")
    train(*data, LOAD)
    assert_same_weights("whole", FIRST)
    assert column(FIRST, "step") == list(range(1, 11))
    capsys.readouterr()
    train(*data, LOAD)
    assert "already finished" in capsys.readouterr().out
    train(*data, LOAD, "load_mode=new_phase", "max_duration=12ba")
    assert "in the order that the checkpoint saw" in capsys.readouterr().err
    assert (len(metrics(FIRST)), len(metrics("runs/test/phase2-128"))) == (10, 12)


def test_a_phase_2_continued_by_another_command_is_still_known_to_its_own(data):
    train(*data)
    second = [*data, "max_seq_len=512", "save_folder=p2"]
    train(*second, LOAD, "stop_at=2ba")
    train(*second, "load_path=p2", "stop_at=4ba")
    train(*second, LOAD)
    assert column("p2", "step") == list(range(1, 11))


@locked_only
def test_a_baseline_with_relative_positions_resumes(data):
    relative = [*data, "model.name=hf_bert", "model.model_config.position_embedding_type=relative_key"]
    train(*relative, "stop_at=2ba")
    train(*relative)
    assert adam_steps(FIRST) == {10}


def test_going_back_to_an_earlier_checkpoint_spares_the_later_ones(data):
    train(*data)
    before = snapshot(FIRST)
    train(*data, f"load_path={FIRST}/ep0-ba5-rank0.pt")
    assert snapshot(FIRST) == before
    assert_same_weights(FIRST, "runs/test/phase2-128")


@pytest.mark.parametrize("how", [f"{LOAD} load_weights_only=true", f"model.pretrained_checkpoint={FIRST}"])
def test_weights_mode_keeps_only_the_weights(data, how):
    train(*data)
    train(*data, *how.split(), "save_folder=b", "max_duration=1ba")  # The first step's learning rate is 0.
    assert_same_weights(FIRST, "b")
    assert adam_steps("b") == {1}


def test_the_512_recipe_takes_architecture_and_tokenizer_from_the_checkpoint(data, capsys):
    train(*data, "stop_at=5ba")
    second = [*data, LOAD, "global_train_batch_size=4", "max_duration=8sp"]
    train(*second, "stop_at=1ba", recipe="mosaic-bert-base-512")
    train(*second, recipe="mosaic-bert-base-512")
    output = capsys.readouterr()
    assert "start: new_phase" in output.out
    assert "hidden_size is 32 as in the checkpoint" in output.err
    assert adam_steps("runs/mosaic-bert-base-512") == {7}
    train("save_folder=again", recipe="runs/mosaic-bert-base-512/recipe.yaml")
    assert_same_weights("again", "runs/mosaic-bert-base-512")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("load_mode=resume save_folder=b", "Raise max_duration, or pass load_mode=new_phase"),
        ("model.model_config.hidden_size=64", "has 32"),
        ("max_seq_len=512", "position table ends at 128"),
        ("algorithms.alibi.max_sequence_length=128", "trained without algorithms.alibi"),
    ],
)
def test_a_load_that_cannot_work_is_refused(data, capsys, overrides, message):
    run = [*data, "model.name=hf_bert", "model.model_config.max_position_embeddings=128"]
    train(*run)
    assert message in refusal(capsys, train, *run, LOAD, *overrides.split())


def test_a_phase_2_whose_start_has_changed_is_not_continued_or_restarted_silently(data, capsys):
    train(*data)
    second = [*data, LOAD, "max_seq_len=512"]
    train(*second, "stop_at=2ba")
    assert "began with load_mode=new_phase" in refusal(capsys, train, *second, "load_mode=weights")
    train(*data, "max_duration=12ba")
    advice = refusal(capsys, train, *second).partition("now another checkpoint. To continue that run, pass ")[2]
    train(*second, "load_mode=new_phase", *advice.partition(". ")[0].split())
    assert column(SECOND, "step") == list(range(1, 11))


def test_both_phases_and_a_resume_work_in_an_object_store(data, bucket, monkeypatch, tmp_path):
    train(*data)
    train(*data, LOAD, "max_seq_len=512")
    remote = f"s3://{bucket.name}/run"
    for number, extra in enumerate((["stop_at=3ba"], [], [f"load_path={remote}/latest-rank0.pt", "max_seq_len=512"])):
        (tmp_path / f"disk{number}").mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / f"disk{number}"))
        train(*data, f"save_folder={remote}", *extra)
    Path("copy").mkdir()
    bucket.download_file("run/phase2-512/ep1-ba10-rank0.pt", "copy/latest-rank0.pt")
    bucket.download_file("run/metrics.jsonl", "copy/metrics.jsonl")
    assert_same_weights("copy", SECOND)
    assert column("copy", "loss") == column(FIRST, "loss")
