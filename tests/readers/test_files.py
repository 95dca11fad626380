import bz2
import csv
import gzip
import io
import json
import lzma
import os
from pathlib import Path

import pyarrow
import pytest
from helpers import convert, refusal, stored, write_lines
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from bert_recipes.errors import UserError
from bert_recipes.readers import decoding, plain, records, tables
from bert_recipes.readers.files import read_documents
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.sources import open_source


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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
        ('{"text": 3}', "has int"),
        ('"a"', "not a JSON object"),
        ('[\n{"text": "a"},\n', "line 2, record 2, is not JSON .*copy it again"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3, record 2, is not JSON .Expecting ','"),
    ],
)
def test_bad_json_is_named(data, message):
    with pytest.raises(UserError, match=message):
        read(data, "in.jsonl")


def test_what_pythons_json_writes_reads_from_a_compressed_array(monkeypatch):
    data = gzip.compress(json.dumps([{"text": "a"}, {"score": float("nan"), "text": "cut \ud83d"}]).encode())
    assert read(data, "a.json.gz") == ["a", "cut \ufffd"]
    monkeypatch.setattr(records, "_CHARACTERS_READ_AHEAD", 1)
    monkeypatch.setattr(decoding, "_PIECE", 3)
    assert read(data, "a.json.gz") == ["a", "cut \ufffd"]


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_subnormal=False)
    | st.text(st.characters(exclude_characters="\ufeff")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
)


@given(st.lists(JSON_VALUES, max_size=5), st.sampled_from([None, 2]), st.integers(1, 20))
def test_an_array_reads_as_pythons_json_reads_it_wherever_the_blocks_end(values, indent, block):
    rows = [{"value": value} for value in values]
    Path("a.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHARACTERS_READ_AHEAD", 0)
        patch.setattr(decoding, "_PIECE", block)
        found = [row for _, row in records.json_records(Path("a.json"), ReadOptions(), "text")]
    assert json.dumps(found) == json.dumps(rows)


def test_an_array_is_streamed_up_to_its_first_fault():
    rows = '{"text": "a"},\n' * 20_000
    Path("a.json").write_bytes(f"[\n{rows}{{text}},\n{rows}".encode() + b"\xff")  # The last byte is never reached.
    documents = read_documents(Path("a.json"), ReadOptions())
    assert [next(documents) for _ in range(20_000)] == ["a"] * 20_000
    with pytest.raises(UserError, match="line 20002, record 20001, is not JSON"):
        next(documents)


def test_a_nul_is_refused_since_unmarked_utf_16_would_pass_for_utf_8():
    with pytest.raises(UserError, match="--encoding utf-16-le"):
        read("some text".encode("utf-16-le"))
    assert read("some text".encode("utf-16-le"), encoding="utf-16-le") == ["some text"]
    with pytest.raises(UserError, match=r"line 2, has a NUL character.* remove them"):
        read("a\nb\0")


def test_a_file_that_is_only_named_like_an_archive_is_an_error():
    with pytest.raises(UserError, match=r"a.csv.gz cannot be read: .* take .gz off its name"):
        read("text\na\n", "a.csv.gz")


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
        ("d/train.txt d/devşirme.txt", "d", {"train": 2}),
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


TEXTS = ['blåbær; ışık, "quoted"', '"Opens with a quote', "two\nlines", "tab\there"]


def table(delimiter=",", header=("id", "text"), **options):
    text = io.StringIO()
    rows = [
        [{"id": number, "text": value}[name.strip().lower()] for name in header] for number, value in enumerate(TEXTS)
    ]
    csv.writer(text, delimiter=delimiter, **options).writerows([header, *rows])
    return text.getvalue()


ROWS = [{"id": 1, "text": text} for text in TEXTS]
FILES = {
    "a.csv": table(),
    "semicolons.CSV": table(";", ("ID", " Text ")).encode("utf-8-sig"),
    "title.csv": "Export of 2024, all texts;;\r\n;;\r\n" + table(";") + ";;\r\n\r\n",
    "title like the column.csv": "Text,\n" + table(),
    "bare title like the column.csv": "Text\n" + table(";"),
    "long number.jsonl": "\n".join(map(json.dumps, ROWS)).replace("1", "1" * 5000, 1),
    "one column.csv": table(header=["text"]),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "excel.tsv": table("\t", ("text", "id")).encode("utf-16"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "texts.json": json.dumps(TEXTS),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined without a line feed.jsonl": "".join("\n".join(map(json.dumps, half)) for half in (ROWS[:2], ROWS[2:])),
    "joined arrays.json": json.dumps(ROWS[:2]) + json.dumps(ROWS[2:]),
    "an array joined to lines.json": "\n".join(map(json.dumps, [ROWS[:2], ROWS[2] | {"item": [{}]}, ROWS[3]])),
    "title above an index column.csv": "Text,\n" + table().replace("id,", ",", 1),
    "long preamble.csv": "# A comment\n" * 25 + table(),
    "block of facts.csv": "Year,2024\nAuthor,Ada\nSource,Shop\nState,final\n\n" + table(),
    "wiki_00": "\n".join(map(json.dumps, ROWS)),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.csv.zst": b"".join(pyarrow.compress(half.encode(), "zstd", True) for half in (table()[:9], table()[9:])),
}


@pytest.mark.parametrize("read_ahead", [0, 1000])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_documents(name, read_ahead, monkeypatch):
    monkeypatch.setattr(records, "_CHARACTERS_READ_AHEAD", read_ahead)
    monkeypatch.setattr(decoding, "_PIECE", 7)
    assert list(filter(None, read(FILES[name], name))) == TEXTS


@pytest.mark.parametrize("header", ["text", "id\ttext"])
def test_bare_quote_marks_in_a_tsv_are_text(header):
    texts = ['"Yes," he said.', '"Unclosed', 'closed"', '"Whole"']
    lines = [header, *(header.replace("text", text) for text in texts)]
    assert read("\n".join(lines), "a.tsv") == texts


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "A title\nid,body\n1,a", "has no 'text', only id, body.*--text_column"),
        ("a.csv", "id,text\n1,a\n2,b, c", "line 3, has 3 cell"),
        ("a.csv", 'id,text\n1,"a\n2,b', "line 2, has a quote mark"),
        ("a.csv", "id,text\n1,a\ntext,id\nb,2", "line 3, is a header with another order"),
        ("a.txt", "привет мир как дела\r\n".encode("utf-16-le") * 9, "--encoding utf-16-le"),
        ("a.csv", "text,text\na,b", "two columns"),
        ("a.csv", "id,text\n1," + "x" * 200, "line 2, starts a record of over 100 "),
        ("a.json", '[{"text": "a"}, {"text": "b"}, {', "record 3, is not JSON"),
        ("a.json", '["a", "b",]', "line 1, record 3, is not JSON"),
        ("a.jsonl", '{"text": "' + "x" * 900, "line 1, starts a record of over 100 "),
        ("a.csv", b"PK\3\4\x14\0\0\0\x08\0\xb7", "spreadsheet"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.txt.zst", pyarrow.compress(bytes(range(32, 127)) * 9, "zstd", True)[:-9], "cannot be read"),
        ("a.txt.xz", lzma.compress(b"a")[:-9], "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, data, message, monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_RECORD", 100)
    monkeypatch.setattr(records, "_CHARACTERS_READ_AHEAD", 0)
    monkeypatch.setattr(decoding, "_PIECE", 30)
    with pytest.raises(UserError, match=message):
        read(data, name)


def test_an_overlong_cell_is_told_from_a_stray_quote_mark(monkeypatch):
    monkeypatch.setattr(tables, "LONGEST_RECORD", 100)
    start = b"id,text\n" + b"1,a short row\n" * 20
    usual_limit = csv.field_size_limit()
    try:
        with pytest.raises(UserError, match="line 22, starts a record of over"):
            read(start + b'2,"' + b"one of many lines\n" * 20, "a.csv")
        with pytest.raises(UserError, match="line 22, has a quote mark that is not closed"):
            read(start + b'2,"open\n', "b.csv")
    finally:
        csv.field_size_limit(usual_limit)


def test_parquet_saved_data_sets_and_patterns():
    import datasets

    Path("p/deep").mkdir(parents=True)
    parquet.write_table(pyarrow.table({"Body": TEXTS}), "p/deep/a.PARQUET")
    saved = datasets.Dataset.from_dict({"body": TEXTS})
    datasets.DatasetDict(train=saved, validation=saved.select([1])).save_to_disk("saved")
    datasets.load_from_disk("saved").map(dict)  # Leaves caches beside the data.
    convert("p/**/*.PARQUET", "one", "--text_column", "body", "--splits", "train")
    convert("saved", "two", "--text_column", "body")
    assert stored("one/train", "text") == stored("two/train", "text") == TEXTS
    assert stored("two/val", "text") == TEXTS[1:2]


def test_wikiextractors_markup_is_no_text():
    article = '<doc id="1">\na<br>b &lt;ref name="x"&gt;<a href="c%20d">c</a></ref> 1 < 2 <T>\n</doc>'
    assert read(article, "wiki_00") == ["a b c 1 < 2 <T>"]
    row = dict.fromkeys(("id", "revid", "url", "title"), "1") | {"text": "<ns>0</ns>AT&amp;T<BR>&lt;b&gt;x__NOTOC__"}
    assert read(json.dumps(row), "a.jsonl") == ["AT&T x"]


@pytest.mark.parametrize("last", ["last\t1\t", "last"])
def test_a_ragged_row_does_not_make_bare_quotes_join_rows(last):
    text = f'text\tlabel\n"Hello, he said\t0\nmiddle\t1\nbye"\t0\n{last}\n'
    assert read(text, "a.tsv") == ['"Hello, he said', "middle", 'bye"', "last"]


def test_a_stated_encoding_is_believed_unless_the_file_has_a_byte_order_mark():
    assert read("谢谢".encode("gbk"), encoding="gbk") == ["谢谢"]  # These bytes are valid UTF-8 too.
    assert read("avstår".encode("utf-8-sig"), encoding="cp1252") == ["avstår"]
    assert read("avstår".encode("utf-32"), encoding="utf-32") == ["avstår"]
    with pytest.raises(UserError, match="--encoding"):
        read("avstår".encode("utf-32"))


@pytest.mark.parametrize("pattern", ["g/*", "g/**"])
def test_a_pattern_takes_the_folders_and_the_files_that_it_matches(pattern):
    for name in ("g/a.txt", "g/b/c.txt"):
        write_lines(Path(name), [name])
    convert(pattern, "out", "--splits", "train")
    assert stored("out/train", "text") == ["g/a.txt", "g/b/c.txt"]


def test_a_pipe_is_refused(capsys):
    os.mkfifo("a.txt")
    assert "Save it as a file" in refusal(capsys, convert, "a.txt", "out")


def test_a_short_file_among_many_is_skipped():
    write_lines(Path("in/a.txt"), ["long enough"])
    write_lines(Path("in/b.txt"), ["no"])
    convert("in", "out", "--splits", "train", "--documents", "file", "--min_length", 5)
    assert stored("out/train", "text") == ["long enough"]


@given(st.text("ab \n", max_size=200), st.sampled_from(["line", "block", "file"]), st.integers(2, 30))
def test_long_texts_are_cut_and_lose_no_character(text, layout, most):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "LONGEST_DOCUMENT", most)
        patch.setattr(decoding, "_PIECE", 5)
        documents = read(text, documents=layout)
    assert all(len(document) <= most for document in documents)
    assert "".join("".join(documents).split()) == "".join(text.split())
    if max(map(len, text.split()), default=0) < most // 2 - 1:
        assert " ".join(documents).split() == text.split()
