"""The disk estimate against what is then written, and how little a trial reads."""

import bz2
import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from conversions import damaged_on_the_way, shrink
from helpers import command, convert, make_documents, refusal, stored, tree, write_lines
from pyarrow import parquet, table

from bert_recipes.corpus import estimate
from bert_recipes.corpus.routing import SMALL_SPLITS

DOCUMENTS = make_documents(6000)


@pytest.fixture
def set_free(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda free: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))


def needed(error):
    number, unit = re.search(r"needs about ([\d.]+) (\w+) of disk", error).groups()
    return float(number) * {"bytes": 1, "kB": 1e3, "MB": 1e6}[unit]


def shard_bytes(root):
    return sum(path.stat().st_size for path in Path(root).rglob("shard.*"))


def write_input(kind):
    Path("in").mkdir()
    lines = "".join(json.dumps({"text": text, "url": "u" * 50}) + "\n" for text in DOCUMENTS).encode()
    if kind == "parquet":
        parquet.write_table(table({"text": DOCUMENTS}), "in/a.parquet", row_group_size=500)
    elif kind == "jsonl.gz":
        Path("in/a.jsonl.gz").write_bytes(gzip.compress(lines, compresslevel=0))
    else:
        Path("in/packed.jsonl.bz2").write_bytes(bz2.compress(lines[: lines.index(b"\n", 100_000) + 1]))
        for number in range(30):
            write_lines(Path(f"in/{number}.txt"), DOCUMENTS[: 10 * number + 1])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("jsonl.gz", ""),
        ("jsonl.gz", "--part 0 --num_parts 3 --min_length 150"),
        ("parquet", "--tokenizer T --max_seq_len 16 64"),
        ("mixed", "--tokenizer T --concat_tokens 64"),
        ("mixed", "--splits train train_small val"),
    ],
)
def test_a_refusal_gives_the_size_that_the_shards_then_have(set_free, monkeypatch, tokenizer_dir, capsys, kind, flags):
    monkeypatch.setattr("bert_recipes.readers.inputs._CHARACTERS_READ", 300_000)
    monkeypatch.setattr(estimate, "_CHARACTERS_CONVERTED", 100_000)
    flags = [tokenizer_dir if flag == "T" else flag for flag in flags.split()]
    write_input(kind)
    set_free(50_000)
    error = refusal(capsys, convert, "in", "out", *flags)
    assert "out has 50.0 kB free" in error
    assert not tree("out")
    convert("in", "out", *flags, "--skip_disk_check")
    assert needed(error) == pytest.approx(shard_bytes("out"), rel=0.15)


def test_a_rerun_needs_room_only_for_what_is_left_and_a_refusal_keeps_the_rest(set_free, monkeypatch, capsys):
    shrink(monkeypatch.setattr)
    write_lines(Path("in/a.txt"), DOCUMENTS[:300])
    flags = ["--splits", "train"]
    with damaged_on_the_way(write_lines(Path("in/b.txt"), DOCUMENTS[300:330])):
        refusal(capsys, convert, "in", "out", *flags)
    staged = shard_bytes("out/.incomplete/train")
    set_free(1000)
    assert needed(refusal(capsys, convert, "in", "out", *flags)) < staged / 3
    assert shard_bytes("out/.incomplete/train") == staged
    set_free(staged // 3)
    convert("in", "out", *flags)
    assert stored("out/train", "text") == DOCUMENTS[:330]


def test_a_store_needs_room_for_one_segment(set_free, bucket, monkeypatch, capsys):
    monkeypatch.setattr("bert_recipes.corpus.segments.CHARACTERS_PER_SEGMENT", 50_000)
    write_lines(Path("in.txt"), DOCUMENTS[:1000])
    arguments = ["convert", "--dataset", "in.txt", "--out_root", f"s3://{bucket.name}/corpus"]
    set_free(10_000)
    error = refusal(capsys, command, *arguments)
    assert "TMPDIR" in error
    assert needed(error) == pytest.approx(55_000, rel=0.1)


def test_adding_a_length_is_estimated_too(set_free, tokenizer_dir, capsys):
    convert(write_lines(Path("in.txt"), DOCUMENTS[:500]), "out", "--tokenizer", tokenizer_dir, "--max_seq_len", 64)
    before = shard_bytes("out")
    set_free(1000)
    error = refusal(capsys, command, "convert", "--out_root", "out", "--add_length", 16)
    command("convert", "--out_root", "out", "--add_length", 16, "--skip_disk_check")
    assert needed(error) == pytest.approx(shard_bytes("out") - before, rel=0.1)


def test_a_trial_with_no_validation_split_stops_when_train_small_is_full(set_free, monkeypatch, capsys):
    monkeypatch.setitem(SMALL_SPLITS, "train_small", ("train", 50))
    write_lines(Path("in/a.txt"), DOCUMENTS)
    Path("in/never-read.txt").write_bytes(b"\xff")
    set_free(20_000)
    manifest = convert("in", "out", "--splits", "train_small", "val", "--val_fraction", 0.1)
    held_out = stored("out/val", "text")
    assert sorted(stored("out/train_small", "text") + held_out) == sorted(DOCUMENTS[: 50 + len(held_out)])
    assert manifest["splits"]["train_small"]["documents"] == 50
    assert f"val holds the {len(held_out)} documents" in capsys.readouterr().err
