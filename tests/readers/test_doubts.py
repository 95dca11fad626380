"""Files that can be read in two ways get a question, and each answer gives its reading."""

import json
from pathlib import Path

import openpyxl
import pytest
from helpers import convert, refusal, stored, write_lines

from bert_recipes.errors import UserError
from bert_recipes.readers.files import read_documents
from bert_recipes.readers.options import ReadOptions


def read(data, name="in.txt", **options):
    Path(name).write_text(data)
    return list(read_documents(Path(name), ReadOptions(**options)))


def test_a_stray_blank_line_does_not_make_two_documents():
    lines = [f"document {number}" for number in range(300)]
    text = "\n".join([*lines[:150], "", *lines[150:]])
    with pytest.raises(UserError, match=r"300 documents and a stray.*--documents line.*--documents block"):
        read(text)
    assert read(text, documents="line") == lines
    assert len(read(text, documents="block")) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", 'text\nfine\n"so bad\nlovely\ndull\nof 55"\nawful\n'),
        ("a.csv", 'text\nfine\n"so bad\nlovely\ndull\nof 55"\nawful\n'),
        ("a.csv", 'id,text\n1,fine\n0,"so bad\n1,lovely\n0,dull\n1,of 55"\n0,awful\n'),
        ("a.csv", 'id, text\n1, fine\n0, "so bad\n1, lovely\n0, dull\n1, of 55"\n0, awful\n'),
        ("a.csv", 'text;id\nfine;1\n"so bad;0\nlovely;1\ndull;0\nof 55";1\nawful;0\n'),
    ],
)
def test_stray_quote_marks_do_not_swallow_rows(name, text):
    with pytest.raises(UserError, match=r"lines 3 to 6, are one row.*--quotes csv.*--quotes text"):
        read(text, name)
    assert read(text, name, quotes="text") == ["fine", '"so bad', "lovely", "dull", 'of 55"', "awful"]
    assert len(read(text, name, quotes="csv")) == 3


@pytest.mark.parametrize(
    "texts", [["Hello\nthanks, bye"], ["It costs\n1,000 or so", "Dear all,\n\nno."], ["Sum\n1,5", 'a ""b""']]
)
def test_line_breaks_in_quoted_cells_need_no_question(texts):
    text = "id,text\n" + "".join(f'1,"{own}"\n' for own in texts)
    assert read(text, "a.csv") == [own.replace('""', '"') for own in texts]


def test_a_doubled_quote_mark_in_a_cell_of_several_lines_shows_that_it_is_one_cell():
    assert read('text\n"One\nsaid ""no"""\n"Two\nlines"\n', "a.csv") == ['One\nsaid "no"', "Two\nlines"]
    assert read('text,id\n"""Yes,"" she said\n""No,"" he said\nThe end",1\n', "b.csv") == [
        '"Yes," she said\n"No," he said\nThe end'
    ]


def test_one_cell_that_could_be_two_rows_does_not_unquote_a_whole_tsv_file():
    assert read('id\ttext\n1\t"a ""b"""\n2\t"Sum\n1\t5"\n', "a.tsv") == ['a "b"', "Sum\n1\t5"]


def test_a_title_that_is_the_columns_name_is_no_header_above_cells_of_several_lines():
    assert read('Text;\ntext;id\n"a\nb\nc\nd";1\n"e\nf\ng\nh";2\n', "a.csv") == ["a\nb\nc\nd", "e\nf\ng\nh"]


def test_stray_quote_marks_are_asked_about_beside_cells_that_are_quoted():
    text = '"id","text"\n0,"so bad\n1,""\n1,of 55"\n'
    with pytest.raises(UserError, match="lines 2 to 4, are one row"):
        read(text, "a.csv")
    assert read(text, "a.csv", quotes="text") == ['"so bad', '""', 'of 55"']


def test_a_title_that_opens_a_quote_does_not_hide_the_header():
    assert read('"Reviews of May\nid,text\n1,"a, b"\n', "a.csv") == ["a, b"]


def test_a_stated_header_may_stand_far_down():
    assert read("A note\n" * 300 + "id,text\n1,first\n", "a.csv", header_line=301) == ["first"]
    with pytest.raises(UserError, match="has no header on line 2"):
        read("id,text\n\n1,first\n", "a.csv", header_line=2)


def test_a_number_alone_does_not_make_the_header_a_document():
    with pytest.raises(UserError, match="has no '2', only id, text"):
        read("id,text\n7,first\n", "a.csv", text_column="2")


def test_a_table_without_a_header_is_read_by_number():
    with pytest.raises(UserError, match="give the column's number"):
        read("1,first\n2,second\n", "a.csv")
    assert read("1,first\n2,second\n", "a.csv", text_column="2", header_line=0) == ["first", "second"]
    with pytest.raises(UserError, match=r"line 1, is a header \(--header_line 1\), or a row"):
        read("1,first\n3,second\n", "a.csv", text_column="1")
    assert read(",0\n0,first\n", "a.csv", text_column="0") == ["first"]
    with pytest.raises(UserError, match="--delimiter semicolon or --delimiter comma"):
        read("a,b;c\nd,e;f\n", "a.csv", text_column="2", header_line=0)
    assert read("a,b;c\nd,e;f\n", "a.csv", text_column="2", header_line=0, delimiter="comma") == ["b;c", "e;f"]


def test_a_text_that_is_the_columns_name_does_not_drop_the_rows_above():
    with pytest.raises(UserError, match=r"a header \(--header_line 4\), or a row like the others \(--header_line 0\)"):
        read("one\ntwo\nthree\ntext\nfive\n", "a.csv")


def test_a_spreadsheet(capsys):
    book = openpyxl.Workbook()
    for row in (["An export"], [], ["id", "Text"], [1, "=not a formula"], [2, "two_x000D_\nlines"], [], [3, 42]):
        book.active.append(row)
    book.active["B4"].data_type = "s"
    book.create_sheet("Empty")
    book.save("a.xlsx")
    convert("a.xlsx", "one", "--splits", "train")
    assert stored("one/train", "text") == ["=not a formula", "two\r\nlines", "42"]
    book["Empty"].append(["text"])
    book["Empty"].append(["other"])
    book.save("b.xlsx")
    assert "has the sheets Sheet, Empty. Name one with --sheet NAME" in refusal(capsys, convert, "b.xlsx", "two")
    convert("b.xlsx", "three", "--splits", "train", "--sheet", "Empty")
    assert stored("three/train", "text") == ["other"]
    assert "--quotes text has no effect" in refusal(capsys, convert, "a.xlsx", "four", "--quotes", "text")


WIKI = dict.fromkeys(("id", "revid", "url", "title"), "1")
SQUAD = {"data": [{"title": "T", "paragraphs": [{"context": text, "qas": []} for text in ("One.", "Two.")]}]}


@pytest.mark.parametrize(
    ("name", "lines", "documents"),
    [
        ("proteins.fasta", [">one", "MKTA", "VVSE", "", ">two", "MGGH"], ["MKTAVVSE", "MGGH"]),
        ("notes.train.raw", ["A kettle hums.", "A tram is late."], ["A kettle hums.", "A tram is late."]),
        ("rows.data", ['{"text": "One."}'], ["One."]),
        ("squad.json", [json.dumps(SQUAD, indent=1)], ["One.", "Two."]),
        ("wiki_00", [json.dumps(WIKI | {"text": "a &amp;lt; b &amp;amp; c"})], ["a &lt; b &amp; c"]),
        ("nan.json", [json.dumps([{"text": "One.", "score": float("nan")}], indent=1)], ["One."]),
    ],
)
def test_the_formats_of_corpora(name, lines, documents):
    convert(write_lines(Path(name), lines), "out", "--splits", "train")
    assert stored("out/train", "text") == documents


def test_the_converter_counts_lines_beside_documents(capsys):
    convert(write_lines(Path("a.csv"), ["id,text", '1,"a', 'b"', "2,c"]), "out", "--splits", "train")
    assert "(4 lines, a table with commas and its header on line 1): 2 documents read" in capsys.readouterr().out


def test_conversions_of_earlier_releases_still_know_their_inputs():
    assert str(ReadOptions()) == "ReadOptions(documents='auto', text_column='text', encoding='utf-8')"
    assert str(ReadOptions(header_line=0)) != str(ReadOptions())
