import gzip
from pathlib import Path

import pytest
from bert_recipes.corpus.files import ReadOptions, read_documents
from bert_recipes.corpus.sources import open_source
from helpers import convert, refusal, stored, write_lines

from bert_recipes.errors import UserError


def read(data, name="in.txt", **options):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_documents(Path(name), ReadOptions(**options)))


@pytest.mark.parametrize(
    ("text", "options", "documents"),
    [
        ("\na\nb\n\n", {}, ["a", "b"]),
        ("a\nb\n\n \nc\n", {}, ["a\nb", "c"]),
        ("a\n" * 300 + "\n" + "a\n" * 300, {}, ["a"] * 600),
        ("a\nb\n\nc\n", {"documents": "line"}, ["a", "b", "c"]),
        ("a\n\nb\n", {"documents": "file"}, ["a\n\nb"]),
        ('<doc id="1">\nT\n\na\n</doc>\n\n<doc id="2">\nb\n</doc>\n', {}, ["T\na", "b"]),
    ],
)
def test_what_a_document_is(text, options, documents):
    assert read(text, **options) == documents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_alike_however_they_were_saved(encoding, newline):
    assert read(f"blåbær{newline}ışık".encode(encoding), "IN.TXT") == ["blåbær", "ışık"]
    lines = f'{{"text": "å"}}{newline}{newline}{{"Text": "b"}}{newline}'
    assert read(gzip.compress(lines.encode(encoding)), "in.jsonl.gz") == ["å", "b"]


def test_a_legacy_encoding_is_named_with_its_line_and_flag():
    with pytest.raises(UserError, match=r"in.txt, line 2, is not utf-8.*--encoding"):
        read("a\nblåbær".encode("cp1252"))
    assert read("blåbær".encode("cp1252"), encoding="cp1252") == ["blåbær"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"text": "a"}\n{"text": ', "line 2, is not JSON"),
        ('{"body": "a"}', "has no 'text', only body.*--text_column"),
        ('{"text": 3}', "holds int"),
        ('"a"', "not a JSON object"),
        ('[\n{"text": "a"}\n]', "starts a JSON array"),
    ],
)
def test_bad_json_is_named(data, message):
    with pytest.raises(UserError, match=message):
        read(data, "in.jsonl")


def test_a_stray_nul_is_text_but_unmarked_utf_16_is_refused():
    assert read("a\0\nb") == ["a\0", "b"]
    with pytest.raises(UserError, match="--encoding utf-16-le"):
        read("some text".encode("utf-16-le"))


def test_a_cut_archive_is_an_error():
    with pytest.raises(UserError, match="cannot be read"):
        read(gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "in.jsonl.gz")


def test_a_folder_is_read_in_order_and_what_is_left_out_is_said(capsys):
    write_lines(Path("in/b/two.jsonl"), ['{"text": "2"}', '{"text": ""}', '{"text": null}'])
    write_lines(Path("in/a.txt"), ["1"])
    write_lines(Path("in/.DS_Store"), ["x"])
    write_lines(Path("in/photo.png"), ["x"])
    convert([Path("in"), Path("in/a.txt")], "in/out", "--splits", "train")
    assert stored("in/out/train", "text") == ["1", "2"]
    output = capsys.readouterr()
    assert "2 empty ones skipped" in output.out
    assert "photo.png" in output.err
    assert "named twice" in output.err


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ("d/train/a.txt d/val/a.txt", "d/train d/val", {"train": 1, "val": 1}),
        ("d/train/a.txt d/dev/a.txt", "d/train/a.txt d/dev/a.txt", {"train": 1, "val": 1}),
        ("train/train.txt train/val.txt train/more.txt", "train", {"train": 2, "val": 1}),
        ("d/train.txt d/test.txt", "d", {"train": 1, "test": 1}),
        ("train/web_dev.txt train/test_tubes.txt", "train", {"train": 2}),
    ],
)
def test_names_that_stand_for_splits(files, given, expected):
    for file in files.split():
        write_lines(Path(file), ["a"])
    splits = open_source(given.split(), None, ReadOptions(), Path("out")).splits
    assert {name: len(inputs) for name, inputs in splits.items()} == expected


def test_an_input_with_no_text_is_an_error(capsys):
    inputs = [write_lines(Path("a.txt"), ["1", "2"]), write_lines(Path("b.txt"), [" "])]
    assert "b.txt holds no text" in refusal(capsys, convert, inputs, "out")
