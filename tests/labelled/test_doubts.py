"""Labelled files that once gave a wrong result in silence."""

import json
from pathlib import Path

import openpyxl
import pytest
from helpers import write_csv, write_lines
from labelled_files import read, table, write

from bert_recipes.errors import UserError

TAGGING = {"recipe": "token-classification"}


def test_conll_u_with_a_numbered_tag_column():
    rows = ["1 Bruit NOUN", "2-3 du _", "2 de ADP", "3 le DET", "3.1 est AUX", "4 moulin NOUN"]
    lines = ["# sent_id = 0", *("{}\t{}\t_\t{}".format(*row.split()) + "\t_" * 6 for row in rows)]
    sheets, labels = read(write_lines(Path("a.conllu"), lines), "label_column=4", **TAGGING)
    assert sheets[0].rows[0].texts == [["Bruit", "de", "le", "moulin"]]
    assert labels.names == ["ADP", "DET", "NOUN"]


def test_two_columns_of_entities_need_a_choice_and_chunks_do_not():
    write("a.tsv", "1\tDie\tO\tO\n2\tTannbach\tB-ORG\tB-LOC\n3\tWerft\tI-ORG\tO\n")
    with pytest.raises(UserError, match="label_column=3 for B-ORG, I-ORG, O, or label_column=4 for B-LOC, O"):
        read("a.tsv", **TAGGING)
    sheets, labels = read("a.tsv", "label_column=3", **TAGGING)
    assert (sheets[0].rows[0].texts, labels.names) == ([["Die", "Tannbach", "Werft"]], ["O", "B-ORG", "I-ORG"])
    write("b.conll", "Ada NNP B-NP B-PER\nsings VBZ B-VP O\n")
    assert read("b.conll", **TAGGING)[1].names == ["O", "B-PER"]


def test_stray_quote_marks_name_the_recipes_key():
    write("a.csv", 'label,text\n1,fine\n0,"so bad\n1,lovely\n0,dull\n1,of 55"\n0,awful\n')
    with pytest.raises(UserError, match=r"quoted cell \(quotes=csv\), or 4 rows .* \(quotes=text\)"):
        read("a.csv")
    assert len(table("a.csv", "quotes=text")) == 6


def test_a_row_that_looks_like_a_header_is_a_row():
    write("a.conll", "The\tdet\nbig\tadj\nword\tpos\nA\tdet\n\ncat\tnoun\nsat\tverb\n")
    assert [len(row.texts[0]) for row in read("a.conll", **TAGGING)[0][0].rows] == [4, 2]
    rows = [(f"the text {number}", ["price", "quality"][number % 2]) for number in range(30)]
    rows[15] = ("review", "quality")
    assert table(write_csv("a.csv", rows, None)) == rows
    with pytest.raises(UserError, match=r"a header \(header_line=1\), or a row .* \(header_line=0\)"):
        read(write_csv("b.csv", rows[15:], None))
    assert table("b.csv", "header_line=0") == rows[15:]
    assert table("b.csv", "header_line=1") == rows[16:]


@pytest.mark.parametrize(
    "text",
    [
        "yorum,etiket\niyi film,x\nkötü film,z\nyorum,etiket\nfena değil,x\n",  # Two files that were joined.
        "0,1\ngood film,1\nbad film,0\n",  # pandas numbers columns that have no names.
        "Year,2024\nyorum,etiket\niyi film,x\nkötü film,z\n",
        "Reviews of May,\nyorum,etiket\niyi film,x\nkötü film,z\n",
    ],
)
def test_a_header_in_other_words_is_not_learnt_as_a_row(text):
    with pytest.raises(UserError, match="Set text_column=NAME and label_column=NAME"):
        read(write("a.csv", text))


@pytest.mark.parametrize("names", [[], ["text_column=text", "label_column=label"]])
def test_a_header_that_is_stated_to_be_a_row_names_no_columns(names):
    write("a.csv", "text,label,source\na b,1,p\nc d,0,q\n")
    with pytest.raises(UserError, match=r"no header.*text_column=1 label_column=2, or set header_line=N"):
        read("a.csv", "header_line=0", *names)


def test_a_table_without_a_header_may_have_cells_of_several_lines():
    rows = [(f"Text {number}\nhas three\nlines", "xz"[number % 2]) for number in range(6)]
    assert table(write_csv("a.csv", [(number, *row) for number, row in enumerate(rows)], None)) == rows


@pytest.mark.parametrize(("mark", "overrides"), [(" ", []), ("\t", ["text_column=1", "label_column=2"])])
def test_the_header_of_a_conll_file_is_not_learnt_as_a_word(mark, overrides):
    write("a.conll", "word tag\nAda NOUN\nsings VERB\n".replace(" ", mark))
    with pytest.raises(UserError, match=r"line 1, looks like a header.*header_line=0"):
        read("a.conll", *overrides, **TAGGING)
    assert read("a.conll", *overrides, "header_line=0", **TAGGING)[1].names == ["NOUN", "VERB", "tag"]


def test_a_line_of_facts_above_the_header_is_told_of(capsys):
    write("a.csv", "Exported,2024-01-01\ntext,label\na b,x\nc d,z\n")
    assert table("a.csv") == [("a b", "x"), ("c d", "z")]
    assert "If that is no header, set header_line=0" in capsys.readouterr().err


def test_a_spreadsheet_gives_the_rows_of_a_csv_file():
    book = openpyxl.Workbook()
    for row in (["Reviews"], ["Text", "Label"], ["a b", 1], [], ["c d", 2.0]):
        book.active.append(row)
    book.save("a.xlsx")
    assert table("a.xlsx") == [("a b", "1"), ("c d", "2")]
    with pytest.raises(UserError, match="sheet=Sheet has no effect"):
        read(write_csv("a.csv", [("a", 1), ("b", 2)]), "sheet=Sheet")


@pytest.mark.parametrize("labels", [["250.0", "250.00"], ["250", "250.0"], ["250.1", "250.10"]])
def test_codes_that_are_one_number_are_not_merged(labels):
    write_lines(Path("a.jsonl"), [json.dumps({"text": "a", "label": label}) for label in labels])
    with pytest.raises(UserError, match="the same number spelt otherwise"):
        read("a.jsonl")
    assert table("a.jsonl", f"labels={labels}") == [("a", label) for label in labels]


def test_minus_one_is_asked_about_unless_it_is_part_of_a_scale(capsys):
    write_csv("a.csv", [("a b", label) for label in [0, 1, 2] * 5 + [-1]])
    with pytest.raises(UserError, match=r"line 17, has the label -1.*labels=\[0,1,2\].*labels=\[-1,0,1,2\]"):
        read("a.csv")
    assert len(table("a.csv", "labels=[0,1,2]")) == 15
    assert "1 row(s) of a.csv have the label -1, and are left out" in capsys.readouterr().err
    assert table("a.csv", "labels=[-1,0,1,2]")[-1] == ("a b", "-1")
    assert read(write_csv("b.csv", [("a b", label) for label in [-1, 0, 1]]))[1].names == ["-1", "0", "1"]


def test_an_empty_label_is_not_the_class_nan():
    assert table(write_csv("a.csv", [("a", "eng"), ("b", "nan")]), 'labels=[eng,"nan"]')[1] == ("b", "nan")
    with pytest.raises(UserError, match="line 3, has no label"):
        read(write_csv("b.csv", [("a", "eng"), ("b", "")]), 'labels=[eng,"nan"]')


@pytest.mark.parametrize(
    ("tags", "overrides", "are_entities"),
    [
        ("DT NN , VB .", [], False),
        ("N V O N D", [], False),
        ("NOUN VERB O O O", [], False),
        ("is ad O is", [], False),
        ("O O O PER LOC", [], True),
        ("B-PER I-PER O", [], True),
        ("O O is ad", ["tag_kind=words"], False),
        ("O O STREET CITY", ["tag_kind=entities"], True),
    ],
)
def test_tags_are_scored_as_entities_or_by_word(tags, overrides, are_entities):
    write_lines(Path("a.conll"), [f"a\t{tag}" for tag in tags.split()])
    _, labels = read("a.conll", *overrides, **TAGGING)
    assert ({*labels.names}, labels.are_entities) == ({*tags.split()}, are_entities)


def test_tags_that_may_be_either_are_asked_about():
    with pytest.raises(UserError, match="set tag_kind=entities, and for the second tag_kind=words"):
        read(write("a.conll", "a O\nb O\nc is\nd ad\n"), **TAGGING)
