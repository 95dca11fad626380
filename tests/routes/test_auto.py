"""`auto`. No test depends on a clock: a budget is either ample, or over before the first encoder."""

import importlib
import json
import shlex
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from helpers import (
    WORDS,
    command,
    labelled_rows,
    make_documents,
    refusal,
    results,
    shell,
    started,
    tagged_sentences,
    wait_for,
    write_conll,
    write_csv,
    write_lines,
)
from inference.test_int8 import WITHOUT_TORCH
from tasks.cases import write_rows

import bert_recipes
from bert_recipes.api.options import as_overrides
from bert_recipes.api.ranks import train_as_rank
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.routes.hard_rows import write_hard_rows
from bert_recipes.routes.rows import read_splits
from bert_recipes.routes.steps import Signalled, Steps
from bert_recipes.suites import runner

HELD_OUT = " ".join(WORDS[19:9:-1])
DEAF_ONCE = """
import multiprocessing, os, pathlib, signal, time

def train(arguments):
    signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
    time.sleep(60)
    pathlib.Path("outlived").touch()
"""


@pytest.fixture
def linear_only(trained):
    return {"models": trained / "pretrained", "budget": "1s", "out": "out", "device": "cpu"}


def flags_of(options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def test_all_routes_are_tried_across_a_kill_and_the_winner_is_exported(trained, capsys):
    rows = [*dict.fromkeys(labelled_rows(200))]
    write_csv("train.csv", rows[:120])
    write_csv("test.csv", [*rows[120:], (HELD_OUT, "high"), rows[0]])
    write_lines(Path("text/a.txt"), [*make_documents(10), *(text for text, _ in labelled_rows(100, 3)), HELD_OUT])
    flags = ["--train_file", "train.csv", "--test_file", "test.csv", "--text", "text", "--device", "cpu"]
    flags += ["--models", trained / "pretrained", "--budget", "3h", "--out", "out"]
    with started("bert-recipes", "auto", *flags) as first:
        wait_for(first, "== trimmed pretrained")
        wait_for(first, "bert-recipes train classification")
        first.send_signal(signal.SIGKILL)
    before = json.loads(Path("out/auto.json").read_text())
    assert [*before["routes"]] == ["linear", "frozen pretrained"]

    command("auto", *flags)
    printed, found = capsys.readouterr().out, results("out")
    assert "== frozen" not in printed
    assert found["seconds"] > before["spent"] > 0
    routes = {route["name"].split()[0]: route for route in found["routes"]}
    assert {*routes} == {"linear", "frozen", "trimmed", "continued", "from", "student"}, found["not_tried"]
    assert all(route["megabytes"] > 0 and route["milliseconds"] > 0 for route in routes.values())
    winner = routes[found["winner"].split()[0]]
    assert winner["score"] == max(route["score"] for route in routes.values()) > 0.9
    assert Path("out/model/config.json").read_text() == Path("out", winner["export"], "config.json").read_text()
    assert [own["label"] for own in bert_recipes.predict("out/model", ["w1 w2 w3", "w11 w12 w13"])] == ["low", "high"]
    assert found["test"]["rows"] == len(rows) - 120 + 1
    assert found["test"]["routes"][found["winner"]]["score"] > 0.9
    assert Path("out/routes.png").read_bytes().startswith(b"\x89PNG")
    learnt = {json.loads(line)["text"] for line in Path("out/data/text/first.jsonl").read_text().splitlines()}
    scored = {json.loads(line)["text"] for line in Path("out/data/validation.jsonl").read_text().splitlines()}
    assert len(learnt) > 150
    assert not learnt & {HELD_OUT, *scored}

    assert f"  {routes['student']['commands'][-2]}\n" in printed

    # A route's printed commands alone give it again.
    again = routes["trimmed"]
    shutil.move("out", "kept")
    shutil.copytree("kept/data", "out/data")
    for line in again["commands"]:
        name, *words = shlex.split(line)[1:]
        bert_recipes.train(*words) if name == "train" else command(name, *words)
    (scores,) = bert_recipes.evaluate(Path("out", again["export"]), file="out/data/validation.jsonl")
    assert scores["macro_f1"] == pytest.approx(again["score"])
    shutil.rmtree("out")
    shutil.move("kept", "out")

    # A limit picks another winner among the finished routes.
    journal = json.loads(Path("out/auto.json").read_text())
    for name, route in journal["routes"].items():
        route["milliseconds"] = 4 if name == "from scratch" else 6
    Path("out/auto.json").write_text(json.dumps(journal))
    capsys.readouterr()
    command("auto", *flags, "--max_milliseconds", 5)
    assert "==" not in capsys.readouterr().out
    assert results("out")["winner"] == "from scratch"
    assert json.loads(Path("out/model/config.json").read_text())["model_type"] == "modernbert"
    assert "the fastest takes 4.00" in refusal(capsys, command, "auto", *flags, "--max_milliseconds", 3)


def test_a_linear_tagger_wins_a_short_budget_and_a_longer_one_goes_on(linear_only, capsys):
    write_conll("train.conll", tagged_sentences(150))
    found = bert_recipes.auto(train_file="train.conll", **linear_only)
    assert "The linear model was best" in capsys.readouterr().out
    assert (found["winner"], found["metric"], found["routes"][0]["score"]) == ("linear", "f1", 1)
    assert "its share of the time" in found["not_tried"]["frozen pretrained"]
    printed = shell(sys.executable, "-c", WITHOUT_TORCH, "predict", "out/model", "w4  w1 w2, w3", "", "--json").stdout
    entities, none = (json.loads(line)["prediction"] for line in printed.splitlines())
    assert [(own["entity_group"], own["start"], own["end"]) for own in entities] == [("PER", 4, 9), ("LOC", 11, 13)]
    assert none == []

    found = bert_recipes.auto(train_file="train.conll", **linear_only | {"budget": "1h"})
    assert {route["name"] for route in found["routes"]} == {"linear", "frozen pretrained", "trimmed pretrained"}
    assert [*found["not_tried"].values()] == ["they need raw text, from --text"]
    frozen = next(route for route in found["routes"] if route["name"].startswith("frozen"))
    assert (frozen["score"], frozen["against_linear"]["verdict"]) == (1, "within_noise")

    other = bert_recipes.export(linear_only["models"], "pretrained")  # It has the same name.
    found = bert_recipes.auto(train_file="train.conll", **linear_only | {"models": other})
    assert [route["name"] for route in found["routes"]] == ["linear"]
    assert "frozen pretrained-2" in found["not_tried"]


def labelled(kind):
    rows = labelled_rows(120)
    if kind == "pairs":
        return [{"premise": text, "hypothesis": "w50", "label": label} for text, label in rows]
    labels = {"classes": ("1", "2"), "several": (["a", "b"], ["c"]), "numbers": (0.5, 2.5)}[kind]
    return [{"text": text, "label": labels[label == "high"]} for text, label in rows]


@pytest.mark.parametrize(
    ("kind", "text", "wanted"),
    [
        ("classes", "w11 w12", ["2"]),
        ("several", "w1 w2", ["a", "b"]),
        ("numbers", "w11 w12", ["label"]),
        ("pairs", ("w1 w2", "w50"), ["low"]),
    ],
)
def test_the_linear_export_is_the_baseline_of_a_run_on_the_written_rows(linear_only, kind, text, wanted, trained):
    found = bert_recipes.auto(train_file=write_rows("rows.jsonl", labelled(kind)), **linear_only)
    (result,) = bert_recipes.predict("out/model", [text])
    assert sorted(own["label"] for own in (result if kind == "several" else [result])) == wanted
    assert kind != "numbers" or result["score"] == pytest.approx(2.5, abs=0.5)
    files = {"train_file": "out/data/train.jsonl", "eval_file": "out/data/validation.jsonl"}
    run = bert_recipes.train(
        "classification", load_path=trained / "pretrained", max_duration="1ba", device="cpu", **files
    )
    metric, score = found["metric"], found["routes"][0]["score"]
    assert results(run.folder)["baselines"]["linear"][metric] == pytest.approx(score)
    linear, encoder = bert_recipes.evaluate(["out/model", run.folder], file=files["eval_file"])
    assert linear[metric] == pytest.approx(score)
    assert encoder["differences"][metric]["difference"] == pytest.approx(encoder[metric] - score)


def test_the_readers_advice_works_as_it_is_written(linear_only, capsys):
    write_csv("train.csv", labelled_rows(60), header=("omtale", "dom"))
    Path("raw.jsonl").write_text(json.dumps({"body": "blåbær w1"}, ensure_ascii=False), "cp1252")
    flags = ["auto", "--train_file", "train.csv", "--text", "raw.jsonl", *flags_of(linear_only)]
    assert "--raw_encoding" in refusal(capsys, command, *flags)
    assert "--raw_column" in refusal(capsys, command, *flags, "--raw_encoding", "cp1252")
    flags += ["--raw_encoding", "cp1252", "--raw_column", "body"]
    assert "text_column=NAME and label_column=NAME" in refusal(capsys, command, *flags)
    command(*flags, "text_column=omtale", "label_column=dom")
    assert "blåbær w1" in Path("out/data/text/first.jsonl").read_text("utf-8")


def test_mistakes_are_refused_and_nothing_is_lost(linear_only, capsys):
    def message(*more):
        return refusal(capsys, command, "auto", "--train_file", "train.csv", *flags_of(linear_only), *more)

    write_csv("train.csv", labelled_rows(60))
    assert "must be a time" in message("--budget", "30")
    assert "without --text" in message("--raw_column", "body")
    assert "--text: absent does not exist" in message("--text", "absent")
    assert "holds no checkpoint" in message("--models", "./absent")
    assert "training or validation rows" in message("--test_file", "train.csv")
    assert "no earlier search" in message("--out", ".")
    assert [path.name for path in Path().iterdir()] == ["train.csv"]

    bert_recipes.auto(train_file="train.csv", **linear_only)
    with FileLock("out/.auto.lock"):
        assert "Another search is at work" in message()
    assert "is a linear model" in refusal(capsys, command, "export", "out/model", "other")
    assert "cannot follow this --task" in refusal(capsys, command, "predict", "out/model", "w1", "--task", "embed")
    write_csv("train.csv", labelled_rows(60, seed=1))
    assert "a search on other rows or text" in message()


def test_a_model_that_has_learnt_the_scored_rows_is_refused(linear_only, trained, capsys):
    options = flags_of(linear_only | {"models": trained / "classifier"})
    assert "would win unfairly" in refusal(capsys, command, "auto", "--train_file", trained / "train.csv", *options)


def test_a_later_test_file_is_scored_without_the_rows_that_the_raw_text_has(linear_only):
    write_rows("train.jsonl", [{"text": f"{text} \ud83d", "label": label} for text, label in labelled_rows(60)])
    write_csv("test.csv", [(HELD_OUT, "high"), ("w1 w2 w3 w4 w50", "low")])
    write_lines(Path("text/a.txt"), [f"w60 {HELD_OUT} w61 w62 w63 w64 w65 w66 w67 w68 w69 w70", "w80 w81"])
    options = {**linear_only, "train_file": "train.jsonl", "text": "text", "out": "text/search"}
    bert_recipes.auto(**options)
    assert bert_recipes.auto(**options, test_file="test.csv")["test"]["rows"] == 1


def test_a_run_that_outlasts_its_time_is_stopped_and_its_model_is_used(trained, capsys):
    steps = Steps(Path("out"), {}, train_as_rank, as_overrides)
    keys = {"load_path": trained / "pretrained", "train_file": trained / "train.csv", "device": "cpu"}
    keys |= {"max_duration": "1000000ba", "eval_interval": "1dur"}
    bert_recipes.train("classification", **keys, stop_at="2ba", save_folder="out/run")
    Path("out/run/results.json").unlink()
    export = steps.export(steps.run_recipe("classification", keys, Path("out/run"), seconds=0), Path("out/export"))
    assert "has run out, so its model is taken as it is" in capsys.readouterr().err
    assert bert_recipes.predict(export, "w1")["label"] in ("low", "high")


def test_a_job_that_misses_a_stop_is_told_again(trained, monkeypatch):
    monkeypatch.setattr(runner, "_SECONDS_BETWEEN_STOPS", 0.2)
    monkeypatch.syspath_prepend(write_lines(Path("deaf_once.py"), [DEAF_ONCE]).absolute().parent)
    steps = Steps(Path("out"), {}, importlib.import_module("deaf_once").train, as_overrides)
    steps.folder.mkdir()
    keys = {"load_path": trained / "pretrained", "train_file": trained / "train.csv", "device": "cpu"}
    with pytest.raises(Signalled) as stop:
        steps.run_recipe("classification", keys, Path("out/run"), seconds=600)
    assert stop.value.number == signal.SIGTERM
    assert not Path("outlived").exists()


def test_a_taggers_validation_rows_are_three_blocks_of_its_sentences(linear_only):
    write_conll("train.conll", [[(f"n{number}", "B-PER"), ("w4", "O")] for number in range(120)])
    bert_recipes.auto(train_file="train.conll", **linear_only)
    held = [json.loads(line)["tokens"][0] for line in Path("out/data/validation.jsonl").read_text().splitlines()]
    assert held == [f"n{number}" for start in (34, 74, 114) for number in range(start, start + 6)]


def test_the_teacher_gets_the_sentences_that_the_linear_tagger_is_least_sure_of(linear_only):
    sentences = [[(f"Name{n}", "B-PER"), ("ran", "O"), ("far", "O"), ("home", "O")] for n in range(20)]
    sentences += [[(f"Name{n}", "B-LOC"), ("lay", "O"), ("far", "O"), ("off", "O")] for n in range(20)]
    bert_recipes.auto(train_file=write_conll("train.conll", sentences), **linear_only)
    write_lines(Path("text/a.txt"), ["far far off home off far", "Name1 Name7 Name3 Name9", "off home far off far"])
    train = read_splits(LabelledOptions(train_file="train.conll"), None, "tag").train
    write_hard_rows(Path("out/model"), SimpleNamespace(folder="text"), train, 9, 1, Path("hard.jsonl"))
    assert json.loads(Path("hard.jsonl").read_text())["text"] == "Name1 Name7 Name3 Name9"


def test_entities_inside_words_reach_every_route_and_the_export(linear_only):
    places = ["서울", "부산", "대전"]
    rows = [{"text": f"{n}일 {places[n % 3]}에서 일한다.", "label": [[4, 6, "LOC"]]} for n in range(10, 50)]
    found = bert_recipes.auto(train_file=write_rows("train.jsonl", rows), **linear_only)
    assert found["routes"][0]["score"] == 1
    assert [entity["word"] for entity in bert_recipes.predict("out/model", "70일 부산에서 일한다.")] == ["부산"]
    assert read_splits(LabelledOptions(train_file="out/data/train.jsonl"), None, "tag").train.metadata["affixes"] == [
        "-에서"
    ]
