"""`convert --add_length`, against conversions that had the length from the start."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conversions import is_killed, shrink
from helpers import ROOT, WORDS, command, convert, make_documents, refusal, stored, train, tree, write_lines

from bert_recipes.corpus import writers

# At length 16 a sequence holds 14 tokens, so the ends of the first two do not show in that view.
DOCUMENTS = [" ".join(WORDS[:14]), " ".join(WORDS[:28]), *make_documents(80)]


@pytest.fixture
def made(monkeypatch, tokenizer_dir):
    shrink(monkeypatch.setattr)
    write_lines(Path("in.txt"), DOCUMENTS)

    def make(out, *flags):
        return convert("in.txt", out, "--tokenizer", tokenizer_dir, "--val_fraction", 0.1, *flags)

    return make


def add(root, *flags):
    command("convert", "--out_root", root, "--add_length", *flags)


def without_boundaries(root):
    """Makes a corpus like one of the release ab7c6ac."""
    for folder in Path(root).glob("*/documents"):
        shutil.rmtree(folder)
    return tree(root)


@pytest.mark.parametrize("flags", [[], ["--pack"], ["--compression", "zstd"]], ids=str)
def test_added_lengths_have_the_bytes_of_a_conversion_with_them(made, monkeypatch, flags):
    real = writers.MDSWriter
    monkeypatch.setattr(writers, "MDSWriter", lambda **options: real(**{"size_limit": 1500, **options}))
    monkeypatch.setattr("bert_recipes.corpus.writers._OPEN_PACKS", 3)
    made("whole", "--max_seq_len", 8, 16, 64, *flags)
    made("out", "--max_seq_len", 16, *flags)
    Path("in.txt").unlink()
    add("out", 64, 8)
    assert tree("out") == tree("whole")


def test_training_names_the_command_and_then_reads_the_new_view(made, capsys):
    made("out", "--max_seq_len", 16)
    run = ["data_local=out", "device=cpu", "max_seq_len=64", "max_duration=1ba"]
    assert "`bert-recipes convert --out_root out --add_length 64`" in refusal(capsys, train, *run)
    assert "--add_length" in refusal(capsys, made, "out", "--max_seq_len", 16, 64)
    add("out", 64)
    train(*run)
    assert "out/train/64" in capsys.readouterr().out


def test_a_kill_before_any_rename_leaves_a_whole_corpus_and_the_rerun_finishes(made, capsys):
    write_lines(Path("in.txt"), DOCUMENTS[:45])
    made("whole", "--max_seq_len", 16, 64)
    made("short", "--max_seq_len", 16)
    for renames in range(1, 99):
        out = shutil.copytree("short", f"out{renames}")
        if not is_killed(["--out_root", out, "--add_length", 64], renames):
            break
        for split in json.loads(Path(out, "manifest.json").read_text())["splits"].values():
            assert all(
                len(stored(Path(out, view["path"]), "input_ids")) == view["sequences"] for view in split["views"]
            )
        add(out, 64)
        assert tree(out) == tree("whole")
    assert renames > 10
    assert "kept from an earlier try" in capsys.readouterr().out


def test_an_unfinished_conversion_of_another_split_is_left_alone(made, capsys):
    made("out", "--max_seq_len", 16, "--splits", "val")
    Path("bad.txt").write_bytes(b"\xff")
    flags = ["out", "--max_seq_len", 16, "--splits", "train"]
    refusal(capsys, made, *flags, "--dataset", "in.txt", "bad.txt")
    add("out", 64)
    manifest = made(*flags)
    assert "kept from an earlier try" in capsys.readouterr().out
    assert [len(manifest["splits"][split]["views"]) for split in ("train", "val")] == [1, 2]


def test_merged_parts_take_a_length(made):
    for name, lengths in (("out", [16]), ("whole", [16, 64])):
        for part in range(2):
            made(f"{name}{part}", "--max_seq_len", *lengths, "--pack", "--part", part, "--num_parts", 2)
        command("merge", f"{name}0", f"{name}1", "--out_root", name)
    add("out", 64)
    assert tree("out") == tree("whole")


def test_an_earlier_releases_corpus_takes_a_length_where_its_views_show_every_end(made, monkeypatch):
    monkeypatch.setattr("bert_recipes.corpus.stored.INFERRED_TOKENS_PER_SEGMENT", 500)
    expected = made("whole", "--max_seq_len", 16, 25, 64)
    made("out", "--max_seq_len", 16, 25)
    without_boundaries("out")
    add("out", 64)
    assert json.loads(Path("out/manifest.json").read_text()) == expected
    assert [*map(list, stored("out/train/64", "input_ids"))] == [*map(list, stored("whole/train/64", "input_ids"))]


def test_ends_that_no_view_shows_are_counted_and_joined_only_when_allowed(tokenizer_dir, capsys):
    text = write_lines(Path("in.txt"), [" ".join(WORDS[:size]) for size in (5, 14, 3, 28)])
    convert(text, "out", "--tokenizer", tokenizer_dir, "--max_seq_len", 16, "--splits", "train")
    before = without_boundaries("out")
    assert "1 of 4 documents" in refusal(capsys, add, "out", 64)
    assert tree("out") == before
    add("out", 64, "--allow_inexact")
    assert "1 of 4 documents" in capsys.readouterr().err
    assert [len(row) - 2 for row in stored("out/train/64", "input_ids")] == [5, 17, 28]


def unpacked(view):
    """Returns the sequences of a packed view without their special tokens, sorted."""
    samples = zip(stored(view, "input_ids"), stored(view, "lengths"), strict=True)
    return sorted(row[1:-1].tolist() for ids, lengths in samples for row in np.split(ids, np.cumsum(lengths)[:-1]))


def cut(sequences, room):
    return sorted(row[start : start + room] for row in sequences for start in range(0, len(row), room))


def test_the_releases_packed_corpus_takes_lengths_and_keeps_its_files(monkeypatch):
    """None of its documents is longer than its longest view, so they can all be read back."""
    monkeypatch.setattr("bert_recipes.corpus.stored.INFERRED_TOKENS_PER_SEGMENT", 1000)
    before = tree(shutil.copytree(ROOT / "tests/release/ab7c6ac/files/corpus", "out"))
    add("out", 16, 128)
    documents = unpacked("out/train/64")
    assert len(documents) == 120
    assert unpacked("out/train/128") == documents
    assert unpacked("out/train/16") == cut(documents, 14)
    assert before.items() - tree("out").items() == {("manifest.json", before["manifest.json"])}


def test_the_cuts_in_an_earlier_releases_packed_corpus_are_counted_and_kept_only_when_allowed(tokenizer_dir, capsys):
    text = write_lines(Path("in.txt"), [" ".join(WORDS[:size]) for size in (5, 14, 3, 30)])
    convert(text, "out", "--tokenizer", tokenizer_dir, "--max_seq_len", 16, "--splits", "train", "--pack")
    before = without_boundaries("out")
    assert "4 documents were cut in 2 places" in refusal(capsys, add, "out", 64)
    assert tree("out") == before
    add("out", 64, "--allow_inexact")
    assert "longer than 16 tokens" in capsys.readouterr().err
    assert unpacked("out/train/64") == unpacked("out/train/16")


def test_what_cannot_be_done_is_named_and_changes_nothing(made, capsys):
    made("out", "--max_seq_len", 16)
    made("joined", "--concat_tokens", 16)
    made("part", "--part", 0, "--num_parts", 2)
    convert("in.txt", "text")
    shard = Path(shutil.copytree("out", "corrupt"), "train/16/shard.00000.mds")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\7")
    shutil.rmtree(Path(shutil.copytree("out", "untold"), "tokenizer"))
    write_lines(Path(shutil.copytree("out", "taken"), "train/64/mine.txt"), ["mine"])
    before = tree(".")
    for arguments, message in (
        (["missing", 64], "has no manifest.json"),
        (["text", 64], "serves any length"),
        (["joined", 64], "--concat_tokens"),
        (["part", 64], "after `bert-recipes merge`"),
        (["corrupt", 64], "shard.00000.mds is corrupt"),
        (["untold", 64], "which made the shards"),
        (["taken", 64], "does not list it"),
        (["s3://bucket/corpus", 64], "works on a disk"),
        (["out", 2], "leaves no room"),
        (["out", 64, "--pack"], "--pack has no effect"),
        (["out", 64, "--dataset", "in.txt"], "--dataset has no effect"),
        (["out", 64, "--splits", "trian"], "Did you mean 'train'"),
    ):
        assert message in refusal(capsys, add, *arguments)
    assert "Pass --dataset" in refusal(capsys, command, "convert", "--out_root", "out")
    add("out", 16)
    assert "already has length 16" in capsys.readouterr().err
    assert {name: data for name, data in tree(".").items() if ".incomplete" not in name} == before
