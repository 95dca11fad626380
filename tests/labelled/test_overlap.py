"""No score counts a row that the model has learnt from."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from helpers import WORDS, command, finetune, metrics, refusal, results, write_conll, write_csv, write_lines
from tasks.cases import write_rows, writer

from bert_recipes.labelled.overlap import key_of


def text(number):
    return f"{WORDS[number % 90]} {WORDS[number * 7 % 89]} w1"


def disguised(row):
    """Returns a copy in capitals and full-width digits."""
    change = {ord("w"): "W", ord("1"): "\uff11"}

    def cell(value):
        return [*map(cell, value)] if isinstance(value, list) else value.translate(change)

    kept = ("label", "tags", "answers", "summary")
    return {name: value if name in kept else cell(value) for name, value in row.items()}


ROWS = {
    "classes": lambda n: {"text": text(n), "label": "ab"[n % 2]},
    "pairs": lambda n: {"text": "w2", "text_pair": text(n), "label": "ab"[n % 2]},
    "regression": lambda n: {"text": text(n), "label": n / 16},
    "token-classification": lambda n: {"tokens": text(n).split(), "tags": ["B-X", "O", "O"]},
    "question-answering": lambda n: {
        "question": text(n),
        "context": "w2 w3",
        "answers": {"text": ["w3"], "answer_start": [3]},
    },
    "embedding": lambda n: {"query": text(n), "positive": text(n + 40)},
    "summarization": lambda n: {"text": text(n), "summary": "w2"},
}


def evaluated(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json")
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("kind", ROWS)
def test_every_task_scores_only_new_rows(kind, trained, capsys):
    row = ROWS[kind]
    write_rows("train.jsonl", map(row, range(12)))
    write_rows("dev.jsonl", [*map(row, range(12, 16)), row(0), disguised(row(1))])
    write_rows("clean.jsonl", map(row, range(20, 25)))
    write_rows("test.jsonl", [disguised(row(2)), row(3), row(12), *map(row, range(20, 25))])
    keys = ["train_file=train.jsonl", "eval_file=dev.jsonl", "test_file=test.jsonl", "probes.file=test.jsonl"]
    source = trained / "pretrained"
    if kind == "summarization":
        writer("t5")
        source, keys = "writer", [*keys, "task.max_summary_len=5"]
    recipe = "classification" if kind in ("classes", "pairs", "regression") else kind
    finetune(source, *keys, "max_duration=1ba", "save_folder=run", recipe=recipe)
    found, printed = results("run"), capsys.readouterr().err
    assert (found["rows_left_out"], found["test"]["rows_left_out"], found["test"]["samples"]) == (2, 3, 5)
    for words in ("2 of the 6 rows of dev.jsonl", "3 of the 8 rows of test.jsonl"):
        assert words in printed
        assert sum(words in warning for warning in found["warnings"]) == 1

    expected = {"question-answering": ["overlap"], "embedding": ["bm25"], "summarization": ["lead"]}
    for scores in (found, found["test"]):
        assert [*scores["baselines"]] == [*scores["against_baselines"]] == expected.get(kind, ["majority", "linear"])

    Path("train.jsonl").unlink()
    (clean,), (mixed,), (dev,) = (evaluated(capsys, "run", "--file", f"{n}.jsonl") for n in ("clean", "test", "dev"))
    assert (clean["counts"]["rows_left_out"], mixed["counts"]["rows_left_out"], dev["samples"]) == (0, 3, 4)
    metric = found["best_metric"]
    assert dev[metric] == pytest.approx(found[metric], abs=1e-5)
    probed = metrics("run", f"probe/{metric}")[-1][f"probe/{metric}"]
    assert [found["test"][metric], mixed[metric], probed] == pytest.approx([clean[metric]] * 3, abs=1e-5)


def test_what_counts_as_a_copy():
    assert key_of("Blåbær  er\u00a0GODT\u200b") == key_of(unicodedata.normalize("NFD", "blåbær er godt"))
    assert key_of("\u0130STANBUL ILIK") == key_of("istanbul \u0131l\u0131k")
    assert key_of("ọkọ̀") != key_of("ọkọ")
    assert key_of("a b", "c") != key_of("a", "b c")


def labelled(path, numbers):
    return write_csv(path, [(text(n), "ab"[n % 2]) for n in numbers])


@pytest.fixture
def run(trained):
    labelled("train.csv", range(20))
    return [trained / "pretrained", "train_file=train.csv", "max_duration=1ba", "save_folder=run"]


def test_the_automatic_split_has_no_copy_of_a_training_row(run):
    write_csv("train.csv", [(form(text(n)), "ab"[n % 2]) for n in range(20) for form in (str.upper, str.lower)])
    finetune(*run)
    seen = torch.load("run/best-rank0.pt", weights_only=False)["bert_recipes"]["seen_rows"]
    assert seen["doubt"] is None
    assert "4 rows of that are not trained on" in " ".join(results("run")["warnings"])


def test_files_that_overlap_wholly(run, capsys):
    labelled("sample.csv", range(4))
    dev = f"eval_file={labelled('dev.csv', range(60, 64))}"
    assert "none is left to score" in refusal(capsys, finetune, *run, dev, "test_file=sample.csv")
    assert not Path("run").exists()
    finetune(*run, "eval_file=sample.csv")
    assert "4 rows of that are not trained on" in " ".join(results("run")["warnings"])
    assert results("run")["unreliable"] == {}
    labelled("learnt.csv", range(8, 12))
    assert "none is left to score" in refusal(capsys, command, "evaluate", "run", "--file", "learnt.csv")

    finetune(*run, "eval_file=train.csv", "save_folder=same")
    for found in (results("same"), *evaluated(capsys, "same", "--file", "train.csv")):
        assert "was trained on" in found["unreliable"]["accuracy"]


def test_models_are_compared_on_rows_that_none_has_seen(run, capsys):
    dev = f"eval_file={labelled('dev.csv', range(60, 64))}"
    finetune(*run, dev)
    finetune("run", f"train_file={labelled('more.csv', range(20, 30))}", dev, "max_duration=1ba", "save_folder=more")
    labelled("test.csv", range(15, 35))
    command("export", "run", "export", "--allow_collapsed")
    for arguments, samples in (
        (["export"], [20]),
        (["export", "--train_file", "train.csv"], [15]),
        (["more"], [5]),
        (["export", "more"], [5, 5]),
    ):
        assert [line["samples"] for line in evaluated(capsys, *arguments, "--file", "test.csv")] == samples


def test_a_beir_query_that_was_trained_with_its_document_is_left_out(trained):
    write_rows("train.jsonl", map(ROWS["embedding"], range(8)))
    write_rows("beir/queries.jsonl", [{"_id": f"q{n}", "text": text(n)} for n in range(5, 12)])
    write_rows("beir/corpus.jsonl", [{"_id": n, "title": "w9" * (n % 2), "text": text(n + 40)} for n in range(5, 12)])
    write_lines(Path("beir/qrels/test.tsv"), [f"q{n}\t{n}\t1" for n in range(5, 12)])
    keys = ["train_file=train.jsonl", "eval_file=beir", "test_file=beir", "max_duration=1ba", "save_folder=run"]
    finetune(trained / "pretrained", *keys, recipe="embedding")
    found = results("run")
    assert (found["rows_left_out"], found["test"]["samples"], found["test"]["documents"]) == (3, 4, 7)


def test_a_linear_probe_is_scored_on_new_sentences(trained, capsys):
    sentences = [[*zip(text(n).split(), ["B-X", "O", "O"], strict=True)] for n in range(12)]
    files = write_conll("a.conll", sentences[:8]), write_conll("b.conll", sentences[5:])
    assert evaluated(capsys, trained / "pretrained", "--probe", *files)[0]["counts"]["probe_dev_rows"] == 4


def test_a_run_of_an_earlier_release_goes_on_with_its_own_validation_rows(run, capsys, monkeypatch):
    keys = [*run, f"eval_file={labelled('dev.csv', range(17, 24))}", "max_duration=4ba", "eval_interval=1ba"]
    with monkeypatch.context() as earlier:  # It compared no rows, and stored no hashes.
        earlier.setattr("bert_recipes.labelled.overlap.KeyedFile.outside", lambda self, _: range(len(self.rows)))
        earlier.setattr("bert_recipes.tasks.finetuning.Finetuning.seen_rows", lambda self: {})
        finetune(*keys, "stop_at=2ba")
    shutil.copytree("run", "stored", symlinks=True)
    for stop in ("3ba", "null"):
        finetune(*keys, f"stop_at={stop}", "test_file=dev.csv")
    found = results("run")
    assert (found["samples"], found["test"]["samples"]) == (7, 4)
    assert "was trained on" in found["unreliable"]["accuracy"]
    assert evaluated(capsys, "stored", "--file", "dev.csv")[0]["samples"] == 4
