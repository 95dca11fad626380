"""`tokenizer`, `convert` and `merge` neither delete nor replace a file that they did not write."""

from pathlib import Path

import pytest
from helpers import command, convert, make_documents, refusal, tree, write_lines

from bert_recipes.corpus.staging import Staging
from bert_recipes.tokenization import train


@pytest.fixture
def text():
    return write_lines(Path("a.txt"), make_documents(30))


@pytest.fixture(scope="module")
def part(tmp_path_factory, tokenizer_dir):
    folder = tmp_path_factory.mktemp("part")
    text = write_lines(folder / "a.txt", make_documents(30))
    convert(text, folder / "0", "--tokenizer", tokenizer_dir, "--part", 0, "--num_parts", 1)
    return folder / "0"


def is_left_alone(capsys, *words):
    before = tree("out")
    refusal(capsys, command, *words)
    return tree("out") == before


@pytest.mark.parametrize(
    "names",
    [
        ".incomplete/film.mkv",
        ".incomplete/.segments/0.json",
        ".incomplete/tokenizer.json tokenizer.json",
        ".incomplete/tokenizer_config.json tokenizer_config.json",
    ],
)
def test_tokenizer(names, text, capsys):
    for name in names.split():
        write_lines(Path("out", name), ["mine"])
    assert is_left_alone(capsys, "tokenizer", "--dataset", text, "--out", "out")


def test_a_tokenizer_that_was_killed_as_it_moved_its_files_is_made_again(text):
    for name in (".incomplete/tokenizer.json", "tokenizer_config.json"):
        write_lines(Path("out", name), ["half"])
    command("tokenizer", "--dataset", text, "--out", "out", "--vocab_size", 60)
    assert "tokenizer.json" in tree("out")
    assert b"half\n" not in tree("out").values()


def test_a_tokenizer_that_appears_during_training_stays(text, capsys, monkeypatch):
    def overtaken(*arguments, original=train.train_tokenizer):
        write_lines(Path("out/tokenizer.json"), ["mine"])
        return original(*arguments)

    monkeypatch.setattr(train, "train_tokenizer", overtaken)
    refusal(capsys, command, "tokenizer", "--dataset", text, "--out", "out", "--vocab_size", 60)
    assert tree("out") == {"tokenizer.json": b"mine\n"}


@pytest.mark.parametrize(
    "name",
    [
        *(".incomplete/film.mkv", ".incomplete/train/notes.txt", "tokenizer/tokenizer_config.json"),
        *("tokenizer/tokenizer.json", "manifest.json", "train/notes.txt"),
    ],
)
def test_convert_and_merge(name, text, part, tokenizer_dir, capsys):
    write_lines(Path("out", name), ["mine"])
    assert is_left_alone(capsys, "convert", "--dataset", text, "--out_root", "out", "--tokenizer", tokenizer_dir)
    assert is_left_alone(capsys, "merge", part, "--out_root", "out")


def test_other_files_stay_beside_a_corpus(text, tokenizer_dir):
    mine = {name: write_lines(Path("out", name), [name]).read_bytes() for name in ("notes.md", "tokenizer/notes.md")}
    convert(text, "out", "--tokenizer", tokenizer_dir)
    assert tree("out").items() > mine.items()


def test_a_merge_spares_an_unfinished_conversion(text, part, capsys, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Staging, "publish", interrupt)
        convert(text, "out")
    assert is_left_alone(capsys, "merge", part, "--out_root", "out")
