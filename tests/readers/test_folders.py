"""Which files of a folder are read, and which split each goes to."""

import gzip
import json
from pathlib import Path

import pytest
from helpers import command, convert, refusal, stored, write_lines

from bert_recipes.api.options import open_dataset
from bert_recipes.errors import UserError
from bert_recipes.evaluation.text_files import files_of

STORIES = ["the-night-train.txt", "the-acid-test.txt", "dev-diary.txt", "notes.md"]


def lay_out(names):
    for name in names:
        write_lines(Path("in", name), [f"the text of {name}"])


def splits(dataset="in", **options):
    found = open_dataset(dataset, options, Path("out")).splits
    return {split: {entry.name.removeprefix("in/") for entry in inputs} for split, inputs in found.items()}


def test_titles_are_ordinary_documents_for_both_commands(capsys):
    lay_out(STORIES)
    convert("in", "out", "--splits", "train")
    assert sorted(stored("out/train", "text")) == sorted(f"the text of {name}" for name in STORIES)
    command("tokenizer", "--dataset", "in", "--out", "tokenizer", "--vocab_size", 60)
    said = capsys.readouterr()
    assert all(said.out.count(f"in/{name} (") == 2 for name in STORIES)
    assert "left out" not in said.err


@pytest.mark.parametrize(
    "names",
    [
        "the-night-train.txt the-acid-test.txt dev-diary.txt",
        "the-night-train.txt a-valid-point.txt poem.txt",
        "train.txt dev-diary.txt poem.txt",
        "train-journeys/a.txt test-matches/b.txt dev/c.txt poems/d.txt",
        "dev/a.txt test/b.txt ops/c.txt val.txt",
        "A.TXT B.MD c.rst d.tex e.log news.nb chapter1 Dr.Jekyll README.md LICENSE",
        "README.md",
    ],
)
def test_all_is_training_text(names):
    lay_out(names.split())
    assert splits() == {"train": {*names.split()}}


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.txt", "val.txt", ""),
        ("training.txt", "validation.txt", "testing.txt"),
        ("TRAIN.TXT", "Dev.txt", "test.txt"),
        ("train.txt notes.md", "valid.txt", "test.txt"),
        ("train/a.txt train/the-acid-test.txt train/test.txt train/dev/b.txt", "val/night-train.txt", ""),
        ("train_data/a.txt", "val.txt", "test_set/a.txt"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""),
        ("train-00000-of-00001-9fe1.parquet", "validation-00000-of-00001-ab3c.parquet", ""),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("corpus.train", "corpus.dev", ""),
        ("train-v1.1.json", "dev-v1.1.json", ""),
        ("reviews_train.csv", "", "reviews_test.csv"),
        ("wiki_train.txt books_train.txt", "val.txt", "test.txt"),
        ("test/train.txt prod/train.txt", "test/val.txt prod/val.txt", ""),
        ("wiki/train.txt books/the-acid-test.txt books/poem.txt", "", "wiki/test.txt"),
    ],
)
def test_a_data_sets_splits_are_kept(train, val, test, capsys):
    wanted = {split: {*names.split()} for split, names in {"train": train, "val": val, "test": test}.items() if names}
    lay_out(["README.md", *f"{train} {val} {test}".split()])
    assert splits() == wanted
    assert "such as in/README.md" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("test/a.txt train/a.txt bus/a.txt", "test"),
        ("val/a.txt train/a.txt poems/a.txt", "val"),
        ("test.txt train.txt car.txt", "test"),
        ("dev-diary.txt train.txt val.txt", "val"),
        ("test_clean.txt train.txt", "test"),
        ("news_val.txt wiki_train.txt", "val"),
        ("books_test.jsonl wiki_train.jsonl other.jsonl", "test"),
        ("medicine/validation.txt transport/train.txt transport/bus.txt", "val"),
    ],
)
def test_a_layout_with_two_readings_is_a_question(names, split):
    lay_out(names := names.split())
    with pytest.raises(UserError, match="--split_by_name yes"):
        splits()
    with pytest.raises(UserError, match="Name the files or the folder"):
        files_of("in", None)
    assert splits(split_by_name="no") == {"train": {*names}}
    assert names[0] in splits(split_by_name="yes")[split]


@pytest.mark.parametrize("dataset", ["in", "in/*"])
def test_text_is_known_by_its_bytes_and_the_rest_is_named(dataset, capsys):
    lay_out(["page.html", "a.txt", "a.txt.bak", "paper.PDF"])
    files = {"wide": "wide text".encode("utf-16"), "packed.gz": gzip.compress(b"packed text"), "empty.md": b""}
    for name, data in (files | {"photo.xyz": b"\x89PNG\r\n\x1a\n\0\0"}).items():
        Path("in", name).write_bytes(data)
    convert(dataset, "out", "--splits", "train")
    assert stored("out/train", "text") == ["the text of a.txt", "packed text", "wide text"]
    assert "left out: 1 .bak, 1 .html, 1 .pdf, 1 .xyz," in capsys.readouterr().err
    assert splits("in/*.html") == {"train": {"page.html"}}


@pytest.mark.parametrize(("data", "message"), [("blåbær\n".encode("cp1252"), "is not utf-8"), (b"a\0\n", "has a NUL")])
def test_faulty_text_is_not_taken_for_a_binary_file(data, message, capsys):
    lay_out(["a.txt"])
    Path("in/brev").write_bytes(data)
    assert f"in/brev, line 1, {message}" in refusal(capsys, convert, "in", "out")


def test_a_document_beside_a_saved_data_set_is_read():
    lay_out(["data.arrow", "cache-1.arrow", "dataset_info.json", "notes.txt"])
    Path("in/state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    assert splits() == {"train": {"data.arrow", "notes.txt"}}


def test_an_output_folder_inside_the_input_hides_no_document(capsys):
    lay_out(["a.txt", "old/b.txt"])
    assert "in/old is a part of the input" in refusal(capsys, convert, "in", "in/old")
    convert("in", "in/new", "--splits", "train")
    convert("in", "in/new", "--splits", "train_small")
    assert len(stored("in/new/train_small", "text")) == 2


def test_a_lone_validation_file_is_named(capsys):
    lay_out(["corpus.txt", "validation.txt"])
    assert splits() == {"train": {"corpus.txt", "validation.txt"}}
    assert "validation.txt is read as ordinary text" in capsys.readouterr().err
