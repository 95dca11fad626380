"""Output that cannot be written is an error, except in training, which goes on without it."""

import contextlib
import errno
import os
from pathlib import Path

import pytest
from helpers import command, make_documents, refusal, saved_steps, shell, train, write_lines

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
FULL = "error: The output cannot be written: No space left on device. Send it to another file, or make room."


@contextlib.contextmanager
def printing_to(target):
    with open(target, "w") as stream, contextlib.redirect_stdout(stream):  # noqa: PTH123 (It may be a descriptor.)
        yield


@pytest.mark.parametrize(
    "words",
    [
        "predict {trained}/classifier w1 --json",
        "predict {trained}/classifier w1",
        "evaluate {trained}/classifier --file {trained}/dev.csv --json",
        "evaluate {trained}/classifier --file {trained}/dev.csv",
        "plan test/main data_local={corpus} --gpu t4 --json",
        "doctor --device cpu",
        "report {trained}/pretrained",
        "tokenizer --dataset {trained}/train.csv --out made --vocab_size 60",
        "--version",
        "train --help",
    ],
)
def test_a_full_stdout_is_one_error(words, trained, corpus, capsys):
    with printing_to("/dev/full"):
        assert refusal(capsys, command, *words.format(trained=trained, corpus=corpus).split()) == FULL


def test_a_conversion_finishes_before_it_says_so(capsys):
    with printing_to("/dev/full"):
        text = write_lines(Path("a.txt"), make_documents(9))
        assert refusal(capsys, command, "convert", "--dataset", text, "--out_root", "out") == FULL
    assert Path("out/manifest.json").exists()


def test_a_closed_pipe_ends_predictions_at_once_and_quietly(trained, capsys, monkeypatch):
    from bert_recipes.cli.tables import PredictionPrinter

    batches, add = [], PredictionPrinter.add
    monkeypatch.setattr("bert_recipes.api.prediction._TEXTS_AT_ONCE", 1)
    monkeypatch.setattr(PredictionPrinter, "add", lambda *arguments: batches.append(add(*arguments)))
    reader, writer = os.pipe()
    os.close(reader)
    capsys.readouterr()
    with printing_to(writer), pytest.raises(SystemExit, match="141"):
        command("predict", trained / "classifier/best-rank0.pt", "w1", "w2", "w3", "--json")
    assert (len(batches), capsys.readouterr().err) == (1, "")


def test_a_closed_stdout_is_an_error():
    (line,) = shell("sh", "-c", "bert-recipes --help >&-", status=2).stderr.splitlines()
    assert line.startswith("error: The output cannot be written: Bad file descriptor")


def test_a_run_goes_on_without_its_log(data, capsys):
    with printing_to("/dev/full"):
        train(*data, "max_duration=2ba", "save_folder=run")
    assert saved_steps("run")[-1] == 2
    assert "The run went on without it" in capsys.readouterr().err


def test_any_file_on_a_full_disk_is_one_error(capsys, monkeypatch):
    def fill(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "scratch/job.yaml")

    monkeypatch.setattr("bert_recipes.suites.suite.load_suite", fill)
    assert "scratch/job.yaml cannot be written: No space left" in refusal(capsys, command, "suite", "a.yaml", "model")
