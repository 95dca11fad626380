"""What a run measures beside its loss: probes, each stream's loss, and an even sample. Also its milestones."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_same_run,
    command,
    convert,
    make_documents,
    metrics,
    refusal,
    saved_steps,
    train,
    untimed,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from ranks import Fault, finish_on_ranks, run_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bert_recipes.data.order import Mix, StreamOrder, even_sample
from bert_recipes.evaluation.word_order import WordOrder


def probes(folder="runs/test"):
    return [untimed(line) for line in metrics(folder, "probe_seconds")]


@pytest.fixture
def all_probes(trained):
    write_lines(Path("held-out.txt"), make_documents(12, seed=7))
    pairs = [{"sentence_good": f"w{n} w{n + 1} w{n + 2}", "sentence_bad": f"w{n} w{n + 2} w{n + 1}"} for n in range(20)]
    write_lines(Path("pairs.jsonl"), map(json.dumps, pairs))
    files = f"[{trained}/train.conll,{trained}/dev.conll]"
    return ["probes.text=held-out.txt", "probes.pairs=pairs.jsonl", f"probes.probe={files}", "probes.interval=4ba"]


def test_word_order_is_probed_by_default(data, capsys):
    train(*data)
    (line,) = probes()
    assert line["step"] == 10
    assert 0 <= line["probe/word_order/low"] <= line["probe/word_order"] < line["probe/word_order/high"] <= 1
    assert f"probes word_order {line['probe/word_order']:.3f} (" in capsys.readouterr().out
    for number, off in enumerate(("probes=null", "probes.word_order=false", "eval_loader=null")):
        train(*data, off, "max_duration=1ba", f"save_folder=off{number}")
        assert not probes(f"off{number}")


def test_probes_give_the_scores_of_evaluate_reach_the_loggers_and_change_nothing(data, all_probes, trained, capsys):
    train(*data, *all_probes, "loggers.tensorboard=true")
    train(*data, "probes=null", "save_folder=plain")
    assert_same_run("runs/test", "plain")
    assert [line["step"] for line in probes()] == [4, 8, 10]
    capsys.readouterr()
    files = [
        "--text",
        "held-out.txt",
        "--pairs",
        "pairs.jsonl",
        "--probe",
        trained / "train.conll",
        trained / "dev.conll",
    ]
    command("evaluate", "runs/test", *files, "--json")
    scores = json.loads(capsys.readouterr().out)
    for name in ("loss", "accuracy", "pairs_accuracy", "probe_accuracy"):
        assert probes()[-1][f"probe/{name}"] == pytest.approx(scores[name], abs=1e-5)
    logged = EventAccumulator("runs/test/tensorboard/test").Reload().Scalars("probe/loss")
    assert [(event.step, event.value) for event in logged] == [
        (own["step"], pytest.approx(own["probe/loss"])) for own in probes()
    ]


def test_a_finished_run_no_longer_needs_the_files_of_its_probes(data, capsys):
    write_lines(Path("held-out.txt"), make_documents(12, seed=7))
    run = [*data, "max_duration=1ba", "probes.text=held-out.txt"]
    train(*run)
    Path("held-out.txt").unlink()
    train(*run)
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize("failing_call", [1, 3])
def test_a_restart_makes_up_for_an_interrupted_probe(data, monkeypatch, failing_call):
    run = [*data, "probes.interval=4ba", "save_interval=100ba"]
    train(*run, "save_folder=whole")
    score, calls = WordOrder.score, []

    def failing(*arguments):
        calls.append(None)
        return 1 / 0 if len(calls) == failing_call else score(*arguments)

    monkeypatch.setattr(WordOrder, "score", failing)
    with pytest.raises(SystemExit):
        train(*run)
    assert saved_steps("runs/test") == [{1: 4, 3: 10}[failing_call]]
    train(*run)
    assert probes() == probes("whole")
    assert_same_run("runs/test", "whole")


def test_probes_on_two_ranks_survive_a_stop(data, all_probes):
    run = [*data, *all_probes, "device_train_microbatch_size=4"]
    finish_on_ranks(*run, "save_folder=whole")
    assert run_ranks(*run, fault=Fault("SIGTERM", step=4, rank=1))[0] == [143, 143]
    finish_on_ranks(*run)
    assert probes() == probes("whole")
    assert len(probes()) == 3
    assert_same_run("runs/test", "whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("probes.pairs=nowhere.jsonl", "nowhere.jsonl"),
        ("probes.word_ordr=true", "Did you mean 'word_order'"),
        ("probes.word_order=true eval_loader=null", "needs held-out text"),
        ("probes.interval=2ba eval_loader=null", "this run has no probe"),
        ("probes.file=a.csv", "is for fine-tuning"),
        ("probes.text=latin.csv", "not for probes.text, so save the file as UTF-8"),
        ("probes.pairs=latin.csv", "not for probes.pairs, so save the file as UTF-8"),
        ("probes.label_column=tag", "without probes.probe"),
        ("save_keep_every=2ba save_folder=null", "without a save_folder"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(data, capsys, overrides, message):
    Path("a.csv").touch()
    Path("latin.csv").write_text("text,sentence_good,sentence_bad\n\xe9 w1,w1 w2,w2 w1\n", "cp1252")
    assert message in refusal(capsys, train, *data, *overrides.split())
    assert not Path("runs").exists()


def test_each_evaluation_stream_has_its_own_loss(data, corpus, tokenizer_dir):
    write_lines(Path("text/train.txt"), ["w90 w90 w90"])
    write_lines(Path("text/val.txt"), ["w90 " * (9 + number) for number in range(15)])
    convert("text", "dull", "--tokenizer", tokenizer_dir, "--max_seq_len", 128, "--pack")
    streams = {"usual": corpus, "dull": "dull"}
    both = [f"eval_loader.dataset.streams.{name}.local={place}" for name, place in streams.items()]
    train(*data, "precision=fp32", *both, "device_eval_batch_size=3")
    line = metrics("runs/test", "eval_loss")[-1]
    low, high = sorted(line[f"eval_loss/{name}"] for name in streams)
    assert low < line["eval_loss"] < high
    # The first stream's samples have the same numbers alone, and so the same masks.
    train(*data, "precision=fp32", "save_folder=alone")
    alone = metrics("alone", "eval_loss")[-1]
    assert line["eval_loss/usual"] == pytest.approx(alone["eval_loss"], abs=1e-5)
    assert not any("/" in key for key in alone if key.startswith("eval_"))


def test_a_subset_of_the_evaluation_stands_for_the_whole_split(tokenizer_dir):
    # The split begins with the only kind of text that the model has seen.
    write_lines(Path("text/train.txt"), ["w1 " * 60] * 40)
    write_lines(Path("text/val.txt"), ["w1 " * 60] * 40 + ["w50 " * 60] * 40)
    convert("text", "corpus", "--tokenizer", tokenizer_dir, "--max_seq_len", 128)
    run = ["data_local=corpus", "device=cpu", "optimizer.lr=3e-2", "global_eval_batch_size=8"]
    train(*run, "eval_subset_num_batches=-1", "save_folder=whole")
    train(*run, "eval_subset_num_batches=2", "save_folder=sample")
    whole, sample = (metrics(folder, "eval_loss")[-1] for folder in ("whole", "sample"))
    assert (whole["eval_samples"], sample["eval_samples"]) == (80, 16)
    assert whole["eval_accuracy"] == pytest.approx(0.5, abs=0.1)
    assert sample["eval_accuracy"] == pytest.approx(whole["eval_accuracy"], abs=0.15)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=3), st.data())
def test_an_even_sample_takes_each_streams_share_from_all_over_it(sizes, data):
    mix = Mix([StreamOrder([number], [size], None) for number, size in enumerate(sizes)], sizes)
    count = data.draw(st.integers(1, mix.size))
    ids = even_sample(mix, count).take(0, 0, count)
    assert len({*ids.tolist()}) == count
    for first, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        own = np.sort(ids[(ids >= first) & (ids < first + size)]) - first
        assert abs(len(own) - size * count / mix.size) <= len(sizes)
        assert np.diff([0, *own, size]).max() <= 2 * size / max(len(own), 1) + 1


def test_an_even_sample_sees_both_of_two_classes_that_take_turns():
    ids = even_sample(Mix([StreamOrder([0], [1000], None)], [1000]), 100).take(0, 0, 100)
    assert 35 < np.sum(ids % 2) < 65


def test_milestones_are_saved_and_survive_pruning_and_a_restart(data):
    run = [*data, "eval_loader=null", "save_interval=2ba", "save_num_checkpoints_to_keep=1", "save_keep_every=3ba"]
    train(*run, "stop_at=4ba")
    assert saved_steps("runs/test") == [3, 4]
    train(*run)
    assert saved_steps("runs/test") == [3, 6, 9, 10]
