"""Changing the data within a run. Most tests read the loader's requests, and only some train."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLS, SEP, assert_same_run, convert, metrics, refusal, snapshot, train, write_lines
from ranks import finish_on_ranks
from release import record
from streaming import MDSWriter

from bert_recipes import cooldown
from bert_recipes.config.load import load_recipe
from bert_recipes.data.mixture import mixes_up_to
from bert_recipes.errors import UserError
from bert_recipes.training.mixing import describe_mix, passes_by_stream
from bert_recipes.training.resolve import resolve

RUN = "runs/test"
STREAMS = "train_loader.dataset.streams"
QUIET = ["device=cpu", "probes=null", "eval_interval=0ba"]
SIZES = {"a": 27, "b": 13, "c": 20}
FIRST_WORDS = {"a": 0, "b": 30, "c": 60}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory, tokenizer_dir):
    """Each sample repeats a word that no other has. `c` has no validation split."""
    folder = tmp_path_factory.mktemp("corpora")
    for name, size in SIZES.items():
        lines = [f"w{FIRST_WORDS[name] + number} " * 40 for number in range(size)]
        for split in ("train",) if name == "c" else ("train", "val"):
            write_lines(folder / f"text-{name}/{split}.txt", lines[: 2 if (name, split) == ("b", "val") else None])
        splits = ["--splits", "train"] * (name == "c")
        convert(folder / f"text-{name}", folder / name, "--tokenizer", tokenizer_dir, "--max_seq_len", 128, *splits)
    return folder


@pytest.fixture(autouse=True)
def here(corpora, in_empty_folder):
    for name in SIZES:
        Path(name).symlink_to(corpora / name)


def plan_of(*overrides):
    return resolve(load_recipe("test/main", [*QUIET, "eval_loader=null", *overrides]))


def batches(*overrides):
    """The batches up to the command's last step, each as its masked and its original sequences."""
    plan, found = plan_of(*overrides), []
    while plan.train_loader.step < plan.timeline.last_step:
        for batch in plan.train_loader:
            originals = np.where(batch.labels == -100, batch.input_ids, batch.labels)
            found.append((batch.input_ids.tolist(), (originals[batch.starts + 1] - 5).tolist()))
            if plan.train_loader.step == plan.timeline.last_step:
                break
    return found


def step_to(*overrides):
    """Trains, and returns the batches that it has trained on."""
    found = batches(*overrides)
    train(*QUIET, "eval_loader=null", *overrides)
    return found


def read_of(name, found):
    return [word for _, words in found for word in words if 0 <= word - FIRST_WORDS[name] < 30]


def assert_whole_passes(name, found):
    read, size = read_of(name, found), SIZES[name]
    assert len(read) > size
    for first in range(0, len(read), size):
        assert len(set(read[first : first + size])) == len(read[first : first + size])


def phase(name, start, **shares):
    return [f"mix_phases.{name}.start={start}", *(f"mix_phases.{name}.mix.{key}={n}" for key, n in shares.items())]


def test_a_corpus_added_on_a_resume_gives_the_run_that_planned_it(capsys):
    run = [*QUIET, "data_local=a", "max_duration=3ep", "unigram_bias=true", "cooccurrence_embeddings=true"]
    planned = [*run, "corpora.b=b", "mix.b=0", *phase("late", "2ba", b=0.25)]
    train(*planned, "save_folder=planned")
    assert "step 3  mix main 75%, b 25%" in capsys.readouterr().out
    train(*run, "stop_at=2ba")
    train(*run, "corpora.b=b", "mix.b=0.25", "stop_at=5ba", "train_loader.num_workers=2")
    printed = capsys.readouterr().out
    assert "mix: from step 1, main 100%\nmix: from step 3, main 75%, b 25%\n" in printed
    assert "an epoch stays 27 samples" in printed
    train(*run, "corpora.b=b", "mix.b=0.25")
    assert_same_run("planned", RUN, evaluations=slice(-1, None))
    assert [(line["step"], line["mix"]) for line in metrics(RUN, "mix")] == [(3, {"main": 0.75, "b": 0.25})]
    assert len(metrics(RUN)) == 9
    assert {"eval_loss/main", "eval_loss/b"} < set(metrics(RUN, "eval_loss")[-1])
    stored = torch.load(f"{RUN}/latest-rank0.pt", weights_only=False)["bert_recipes"]["mixture"]
    assert mixes_up_to(stored, 2) == []
    assert mixes_up_to(stored, 3) == [
        {"first_step": 1, "shares": {"main": 1}},
        {"first_step": 3, "shares": {"main": 0.75, "b": 0.25}},
    ]


def test_streams_are_added_renamed_reordered_removed_and_brought_back_where_they_were():
    run = ["max_duration=24ba"]
    found = step_to(*run, "data_local=a", "stop_at=2ba")
    named = [f"{STREAMS}.{key}" for key in ("b.local=b", "b.proportion=1", "first.local=a", "first.proportion=3")]
    found += step_to(*run, *named, "stop_at=7ba")
    found += step_to(*run, "data_local=null", "corpora.c=c", "corpora.b=b", "mix.b=0.5", "stop_at=11ba")
    found += batches(*run, "data_local=a", "corpora.b=b", "corpora.c=c", "mix_temperature=2")
    for name in SIZES:
        assert_whole_passes(name, found)
    assert [len(read_of("a", [batch])) for batch in found[:11]] == [8] * 2 + [6] * 5 + [0] * 4
    phases = [*phase("two", "2ba", b=0.25, c=0), *phase("three", "7ba", b=0.5, c=0.5)]
    phases += ["mix_phases.four.start=11ba", "mix_phases.four.mix={}", "mix_phases.four.temperature=2"]
    planned = [*run, "data_local=a", "corpora.c=c", "corpora.b=b", "mix.main=1", *phases, "save_folder=planned"]
    assert batches(*planned) == found
    passes = passes_by_stream(plan_of(*planned))
    assert [passes[name] * SIZES[name.replace("main", "a")] for name in ("main", "b", "c")] == pytest.approx(
        [len(read_of(name, found)) for name in SIZES]
    )


@pytest.mark.parametrize("option", ["seed=17", "train_loader.drop_last=false", "train_subset_num_batches=2"])
def test_a_resume_before_at_and_after_a_change_reads_what_the_unbroken_run_does(option):
    run = ["data_local=a", "corpora.b=b", "mix.b=0", *phase("late", "2ba", b=0.6), "max_duration=14ba", option]
    whole = batches(*run)
    for stop in (1, 2, 6):
        step_to(*run, f"stop_at={stop}ba")
        assert batches(*run) == whole[stop:]
    assert_whole_passes("b", whole)


def test_another_batch_size_after_a_change_skips_nothing():
    run = ["data_local=a", "corpora.b=b", "mix.b=0", *phase("late", "1ba", b=0.4), "max_duration=20ba"]
    found = step_to(*run, "stop_at=5ba") + batches(*run, "global_train_batch_size=12")
    for name in "ab":
        assert_whole_passes(name, found)


def test_two_ranks_train_through_a_change_as_one_does():
    run = [*QUIET, "data_local=a", "corpora.b=b", *phase("late", "2ba", b=0.75), "max_duration=4ba", "precision=fp32"]
    run += ["model.model_config.hidden_dropout_prob=0", "model.model_config.attention_probs_dropout_prob=0"]
    train(*run, "save_folder=one")
    train(*run, "stop_at=1ba")
    finish_on_ranks(*run, "device_train_microbatch_size=4")
    for key in ("loss", "eval_loss/b"):
        one, two = (metrics(folder, key)[-1][key] for folder in ("one", RUN))
        assert two == pytest.approx(one, rel=1e-4)


def test_a_phase_that_has_begun_stays_when_the_run_is_made_longer():
    run = [
        "data_local=a",
        "corpora.b=b",
        "mix.b=0",
        *phase("last", "0.8dur", b=0.5),
        *phase("middle", "0.3dur", b=0.25),
    ]
    step_to(*run, "stop_at=4ba")
    mixes = mixes_up_to(plan_of(*run, "max_duration=20ba").train_loader.mixture)
    assert [(mix["first_step"], mix["shares"].get("b")) for mix in mixes] == [(1, None), (4, 0.25), (17, 0.5)]
    with pytest.raises(UserError, match=r"mix.b would have no effect.*Set mix_phases.middle.mix.b"):
        plan_of(*run, "mix.b=0.9")
    branch = plan_of(*run, "mix.b=0.9", "mix_phases=null", f"load_path={RUN}", "save_folder=branch")
    assert mixes_up_to(branch.train_loader.mixture)[2:] == [{"first_step": 5, "shares": {"main": 0.1, "b": 0.9}}]


def test_a_cooldown_may_take_another_mix_and_leaves_a_later_phase_out(capsys):
    train(*QUIET, "data_local=a", "corpora.c=c", "mix.c=0", *phase("late", "0.9dur", c=0.5), "stop_at=3ba")
    branch = cooldown(RUN, "corpora.b=b", "mix.b=0.5", steps=2).folder
    assert "never begins" not in capsys.readouterr().err
    assert [(line["step"], line["mix"]) for line in metrics(branch, "mix")] == [(4, {"main": 0.5, "b": 0.5})]
    assert metrics(branch, "eval_loss/b")[-1]["step"] == 5


def test_what_cannot_go_on_from_the_stored_positions_is_refused(capsys):
    run = [*QUIET, "eval_loader=null", "data_local=a", "corpora.b=b"]
    train(*run, "stop_at=2ba")
    before = snapshot(RUN)
    for change, message in [
        ("corpora.b=c", "The stream 'b' now has other content"),
        ("data_local=c", "The stream 'main' now has other content"),
        ("data_local=null corpora.b=null corpora.c=c", "None of its streams is left"),
        ("seed=3 mix.b=0.5", "changed: seed"),
        ("train_loader.dataset.epoch_size=16", "An epoch keeps its 40 samples"),
        ("mix.b=0.5 stop_at=2ba", "no step left"),
        (f"{STREAMS}.main.repeat=2 stop_at=2ba", "no step left"),
    ]:
        assert message in refusal(capsys, train, *run, *change.split())
    assert snapshot(RUN) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mix.legl=0.3", "mix.legl names no stream. Did you mean 'legal'"),
        ("mix.legal=30", "leaves nothing for main"),
        ("mix.legal=0 mix.main=0", "no stream has a share"),
        ("corpora.main=b", "has a stream 'main' already"),
        ("corpora.legal=nowhere", "corpora.legal is nowhere, which is no folder"),
        ("mix_phases.late.start=0.5dur", "mix_phases.late changes nothing"),
        ("mix_phases.late.temperature=2", "mix_phases.late.start is not set"),
        ("mix_phases.late.start=1dur mix_phases.late.temperature=2", "before its end"),
        ("mix_phases.late.start=2ba mix_phases.late.mix.x=1", "mix_phases.late.mix.x names no stream"),
        ("mix_phases.a.start=2ba mix_phases.a.mix.main=1 train_loader.dataset.sampling_method=fixed", "Keep one"),
        ("data_local=null corpora.legal=null", "train_loader has no data"),
        ("data_local=null corpora.legal=c", "no 'val' split in the stream legal, so nothing can be evaluated"),
    ],
)
def test_a_mistake_in_the_mix_is_named(capsys, overrides, message):
    assert message in refusal(capsys, train, *QUIET, "data_local=a", "corpora.legal=b", *overrides.split())


def test_a_forgotten_stream_and_keys_without_effect_are_pointed_out(capsys):
    step_to("data_local=a", "corpora.c=c", "stop_at=1ba")
    describe_mix(plan_of("data_local=a", "corpora.b=b", "mix.b=0.5", "mix_temperature=2", *phase("late", "10ba", b=1)))
    notices = capsys.readouterr().err
    assert "goes on without c," in notices
    assert "mix_phases.late never begins" in notices
    assert "temperature has no effect" in notices


def test_evaluation_follows_the_training_streams_and_keeps_a_small_one(capsys):
    streams = [f"{STREAMS}.{name}.{key}" for name in "bac" for key in (f"local={name}", "proportion=1")]
    train(*QUIET, *streams, "max_duration=1ba", "eval_subset_num_batches=1")
    assert "no 'val' split in the stream c, which evaluation therefore leaves out" in capsys.readouterr().err
    (line,) = metrics(RUN, "eval_loss")
    assert {key for key, value in line.items() if "/" in key and value} == {"eval_loss/a", "eval_loss/b"}
    assert line["eval_samples"] == 8
    for stated, names in (("streams.own.local=b", ["own", "new"]), ("local=b", ["main", "new"])):
        overrides = [*QUIET, *streams, "corpora.new=a", f"eval_loader.dataset.{stated}", "save_folder=other"]
        assert resolve(load_recipe("test/main", overrides)).eval_loader.dataset.stream_names == names


def test_a_rise_of_the_loss_at_a_change_of_data_is_no_collapse(capsys, tokenizer_dir):
    convert(write_lines(Path("dull.txt"), ["w1 " * 20] * 16), "dull", "--tokenizer", tokenizer_dir, "--splits", "train")
    run = [*QUIET, "eval_loader=null", "data_local=dull", "corpora.b=b", "mix.b=0", *phase("late", "25ba", b=1)]
    train(*run, "max_duration=65ba", "optimizer.lr=2e-2", "scheduler.t_warmup=1ba", "save_interval=0ba")
    losses = [line["loss"] for line in metrics(RUN)]
    assert min(losses[25:]) > np.mean(losses[:25]) + 1
    assert "has risen" not in capsys.readouterr().err


def test_a_run_of_an_earlier_release_takes_a_new_corpus():
    shutil.copytree(Path(record.__file__).with_name("6c9e282") / "files", ".", symlinks=True, dirs_exist_ok=True)
    convert("text", "more", "--tokenizer", "tokenizer", "--max_seq_len", 32)
    shutil.copytree("stopped", "same", symlinks=True)
    record.run("stopped", "save_folder=same", "corpora.more=more", "mix.more=0")
    record.run("stopped", "corpora.more=more", "mix.more=0.5")
    assert [(line["step"], line["mix"]) for line in metrics("stopped", "mix")] == [(4, {"main": 0.5, "more": 0.5})]
    recorded = json.loads((Path(record.__file__).with_name("6c9e282") / "record.json").read_text())
    assert [line["loss"] for line in metrics("same")] == pytest.approx(recorded["resumed"]["stopped"]["losses"], 2e-4)


def test_a_checkpoint_that_has_only_a_fingerprint_gives_its_streams_positions():
    run = [f"{STREAMS}.{key}" for key in ("b.local=b", "b.proportion=1", "a.local=a", "a.proportion=2")]
    step_to(*run, "stop_at=3ba")
    changes = [run, [f"{STREAMS}.renamed.local=a", "corpora.c=c"], [*run, "mix.b=0.5"]]
    expected = [batches(*change) for change in changes]
    file = Path(RUN, "latest-rank0.pt").resolve()
    content = torch.load(file, weights_only=False)
    del content["bert_recipes"]["mixture"]
    torch.save(content, file)
    assert [batches(*change) for change in changes] == expected
    with pytest.raises(UserError, match="is not what"):
        plan_of(*run, f"{STREAMS}.b.local=c")


@pytest.mark.parametrize("hashes", [[], ["sha1"]])
def test_the_fingerprint_follows_the_content_of_shards_without_our_hashes(tokenizer_dir, hashes):
    for folder, last in (("one", 9), ("copy", 9), ("other", 8)):
        with MDSWriter(out=f"{folder}/train", columns={"tokens": "bytes"}, size_limit=500, hashes=hashes) as writer:
            for word in [7] * 30 + [last]:
                writer.write({"tokens": np.array([CLS, word, SEP]).tobytes()})
    places = (["data_local=one"], ["data_local=cache", "data_remote=copy"], ["data_local=other"])
    one, copy, other = (plan_of(*p, f"tokenizer_name={tokenizer_dir}").train_loader.dataset.fingerprint for p in places)
    assert one == copy != other
