import csv
import json
from pathlib import Path

import datasets
import pandas
import pytest
from helpers import ROOT, write_csv, write_lines
from hypothesis import given
from hypothesis import strategies as st
from labelled_files import read, table, write

from bert_recipes.errors import UserError
from bert_recipes.labelled.load import read_texts
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.spans import spans
from bert_recipes.readers import records
from bert_recipes.readers.options import ReadOptions

ROWS = [
    ('a "fine" film, truly', "pos"),
    ('"dull" from the start', "neg"),
    ("çok güzel; evet", "pos"),
    ("no way", "neg"),
]
SHARED = ROOT.parent / "shared/data/labelled"


def bare(rows, header=""):
    return header + "".join("\t".join(row) + "\n" for row in rows)


FORMS = {
    "csv": lambda: write_csv("a.csv", ROWS),
    "semicolons": lambda: write_csv("a.csv", ROWS, (" Sentence", "LABEL "), delimiter=";"),
    "no header": lambda: write_csv("a.csv", ROWS, None),
    "label first": lambda: write_csv("a.csv", [row[::-1] for row in ROWS], None),
    "row numbers": lambda: write_csv("a.csv", [(n, *row) for n, row in enumerate(ROWS)], None),
    "title and gaps": lambda: write_csv(
        "a.csv", [(), ("text", "label", ""), ROWS[0], ("", ""), *ROWS[1:]], ["Reviews"]
    ),
    "quoted tsv": lambda: write_csv("a.tsv", ROWS, delimiter="\t", quoting=csv.QUOTE_MINIMAL),
    "bare tsv": lambda: write("a.tsv", bare(ROWS, "text\tlabel\n")),
    "bare tsv, no header": lambda: write("a.tsv", bare(ROWS)),
    "utf-16": lambda: write("a.txt", bare(ROWS, "text\tlabel\n").replace("\n", "\r\n"), "utf-16"),
    "spaces": lambda: write_csv("a.csv", [(text, f"{label} " if n else label) for n, (text, label) in enumerate(ROWS)]),
    "jsonl": lambda: write_lines(Path("a.jsonl"), [json.dumps({"text": a, "label": b}) for a, b in ROWS]),
    "parquet": lambda: pandas.DataFrame(ROWS, columns=["review", "sentiment"]).to_parquet("a.parquet") or "a.parquet",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form):
    assert table(FORMS[form]()) == ROWS


def test_a_large_json_array_reads_as_a_small_one_does(monkeypatch):
    monkeypatch.setattr(records, "_CHARACTERS_READ_AHEAD", 1)
    monkeypatch.setattr("bert_recipes.readers.decoding._PIECE", 5)
    rows = [{"text": text, "label": label, "note": float("nan")} for text, label in ROWS]
    assert table(write("a.json", json.dumps(rows))) == ROWS


def test_columns_are_set_by_name_or_by_number():
    write_csv("a.csv", [("x y", *row) for row in ROWS], ("kaynak", "yorum", "etiket"))
    with pytest.raises(UserError, match="text_column=NAME and label_column=NAME"):
        read("a.csv")
    assert table("a.csv", "text_column=yorum", "label_column=etiket") == ROWS
    with pytest.raises(UserError, match="no column 'etikett', only 'kaynak'"):
        read("a.csv", "text_column=yorum", "label_column=etikett")
    write_csv("b.csv", [("x y", "z", *row) for row in ROWS], None)
    assert table("b.csv", "text_column=3", "label_column=4") == ROWS


@pytest.mark.parametrize(
    ("cells", "overrides", "problem", "names", "targets"),
    [
        (["10", "2.0", " 2", "-2"], [], "single_label", ["-2", "2", "10"], [2, 1, 1, 0]),
        (["TRUE", "false"], [], "single_label", ["false", "true"], [1, 0]),
        (["1", "0"], ["labels=[no way,sure]"], "single_label", ["no way", "sure"], [1, 0]),
        (["a", "A"], ["labels=[a,A]"], "single_label", ["a", "A"], [0, 1]),
        (["None", "NA"], [], "single_label", ["NA", "None"], [1, 0]),
        (["1.0", "2.0", "3"], ["labels=[3,2,1]"], "single_label", ["3", "2", "1"], [2, 1, 0]),
        (["TRUE", "0"], ["labels=['False','True']"], "single_label", ["False", "True"], [1, 0]),
        (["[a, b]", "[b]"], [], "multi_label", ["a", "b"], [[1, 1], [0, 1]]),
        (["('a', 'b')", "('b',)"], [], "multi_label", ["a", "b"], [[1, 1], [0, 1]]),
        (["[1. 0.]", "[true, true]"], [], "multi_label", ["0", "1"], [[1, 0], [1, 1]]),
        (["1,0", "1,1"], ["problem_type=multi_label"], "multi_label", ["0", "1"], [[1, 0], [1, 1]]),
        (["0.5", "2"], [], "regression", ["label"], [[0.5], [2]]),
        (["0,5", "2,25"], [], "regression", ["label"], [[0.5], [2.25]]),
        (["1", "3"], ["problem_type=regression"], "regression", ["label"], [[1], [3]]),
        (["['a', 'b']", "[]", "['b' 'c']"], [], "multi_label", [*"abc"], [[1, 1, 0], [0, 0, 0], [0, 1, 1]]),
        (["[1, 0]", "[0, 1]"], ["labels=[x,z]"], "multi_label", ["x", "z"], [[1, 0], [0, 1]]),
        (["a|b", "", "b"], ["problem_type=multi_label"], "multi_label", ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
    ],
)
def test_labels_as_words_or_numbers(cells, overrides, problem, names, targets):
    _, labels = read(write_csv("a.csv", [("a b", cell) for cell in cells], delimiter=";"), *overrides)
    assert (labels.problem, labels.names, labels.targets[: len(cells)].tolist()) == (problem, names, targets)


def test_a_column_for_each_label():
    write_csv("a.csv", [("a", 1, 0), ("b", 1, 1)], ("text", "rude", "spam"))
    _, labels = read("a.csv", "label_column=[rude,spam]")
    assert (labels.names, labels.targets[:2].tolist()) == (["rude", "spam"], [[1, 0], [1, 1]])


@pytest.mark.parametrize(
    ("train", "evaluation", "message"),
    [
        (["a", " ", "b"], ["a"], "train.csv, line 3, has no label"),
        (["a", "b"], ["a", "NaN"], "dev.csv, line 3, has no label"),
        (["a", "b"], ["b", "c"], "dev.csv, line 3, has the label 'c', which no training row has"),
        (["pos", "neg", "Pos"], ["pos"], "train.csv, line 4, has the label 'Pos', and train.csv, line 2, has 'pos'"),
        (["so so", "b"], ["so  so"], "dev.csv, line 2, has the label 'so  so', and train.csv, line 2,"),
        (["a", "b", "#VALUE!"], ["a"], "line 4, has no label"),
        (["pos", "neg", "pos."], ["pos"], "line 4, has the label 'pos.', and"),
        (["[0.2, 0.8]", "[1, 0]"], ["[1, 0]"], "line 2, has the fraction 0.2"),
        (["a", "a"], ["a"], "only the label 'a'"),
        (["a", "b", "a,b"], ["a"], "line 4, has the label 'a,b', which may be several"),
        (["1.5"] * 20 + ["two"], ["1"], "line 22, has the label 'two', where the others are numbers"),
        (["1.5", "2.5", "about 2"], ["1"], "line 4, has the label 'about 2', where the others are numbers"),
        (["1.5", "2"], ["high"], "dev.csv, line 2, has the label 'high', which is no number"),
        (["0", "1"] * 6 + ["6"], ["1"], "train.csv, line 14, has the sum of the labels"),
        (["0.5", "2"], ["0.5", "2"] * 6 + ["15"], "dev.csv, line 14, has the sum of the labels"),
        ([*map(str, range(30))], ["1"], "30 different labels in 30 rows"),
    ],
)
def test_a_doubtful_label_is_named_with_its_row(train, evaluation, message):
    for name, cells in (("train.csv", train), ("dev.csv", evaluation)):
        write_csv(name, [("a b", cell) for cell in cells])
    with pytest.raises(UserError, match=message):
        read("train.csv", evaluation="dev.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("text,label\n", "has no rows"),
        ("text,label\none, two,a\n", "line 2, has 3 cell"),
        ("text,grade\none,a\ntwo,a\n", "Set label_column=NAME"),
        ("text,label,label\none,a,b\n", "two columns named 'label'"),
        ("text,label\ncaf\xe9,a\n", "line 2, is not utf-8 text. .* encoding=cp1252"),
    ],
)
def test_a_broken_file_is_named(text, message):
    with pytest.raises(UserError, match=message):
        read(write("a.csv", text, "latin-1"))


SENTENCES = [(["#", '"', "Ada"], ["O", "O", "B-PER"]), (["in", "Oslo"], ["O", "B-LOC"])]
TAGGED = {
    "a.conll": '#\tO\n"\tO\nAda\tB-PER\n\t\nin\tO\nOslo\tB-LOC',
    "a.txt": '-DOCSTART- -X- O\n\n# id = 1\n# X O\n" X O\nAda N B-PER\n\n\nin P O\nOslo N B-LOC\n',
    "a.tsv": 'token\ttag\r\n#\tO\r\n""""\tO\r\nAda\tB-PER\r\n\t\r\nin\tO\r\nOslo\tB-LOC\r\n',
    "a.csv": 'Sentence #,Word,Tag\nS 1,#,O\n,"""",O\n,Ada,B-PER\nS 2,in,O\n,Oslo,B-LOC\n',
    "b.csv": "tokens,ner_tags\n\"# \"\" Ada\",O O B-PER\n\"['in', 'Oslo']\",\"['O', 'B-LOC']\"\n",
    "c.csv": 'sentence,word,tag\n1,#,O\n1,"""",O\n1,Ada,B-PER\n2,in,O\n2,Oslo,B-LOC\n',
    "b.conll": '# id\t1\n#\tO\n"\tO\nAda\tB-PER\n\n# id\t2\nin\tO\nOslo\tB-LOC',
    "title.txt": 'Tagged in May\n\nword\ttag\n#\tO\n"\tO\nAda\tB-PER\n\nin\tO\nOslo\tB-LOC',
    "a.jsonl": "\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in SENTENCES),
    "a.conllu": "\n".join(
        "# text = x\n1-2"
        + "\t_" * 9
        + "\n"
        + "".join(f"1\t{w}\t_\t{t}" + "\t_" * 6 + "\n" for w, t in zip(*s, strict=True))
        for s in SENTENCES
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_form_gives_the_same_sentences(name):
    sheets, labels = read(write(name, TAGGED[name]), recipe="token-classification")
    assert [items_of(row.texts[0]) for row in sheets[0].rows] == [words for words, _ in SENTENCES]
    assert (labels.names, labels.targets[:5].tolist()) == (["O", "B-LOC", "B-PER"], [0, 0, 2, 0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tO\nb\nc\tO\nd\tB-X\n", "line 2, must have a word and its tag"),
        ("a\tB-X\nb\tO\nc\to\n", "line 3, has the label 'o'"),
    ],
)
def test_a_doubtful_tag_is_named_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        read(write("a.conll", text), recipe="token-classification")


def test_a_data_set_gives_its_class_names_and_its_validation_splits():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    for split, numbers in (("train", [0, 1]), ("validation", [1]), ("test", [-1])):
        rows = {"text": ["a"] * len(numbers), "label": numbers}
        datasets.Dataset.from_dict(rows, features).to_parquet(f"set/{split}.parquet")
    _, labels = read(None, "dataset=set")
    assert (labels.names, labels.targets.tolist()) == (["yes", "no"], [0, 1, 1])
    assert read("set/train.parquet")[1].names == ["yes", "no"]
    with pytest.raises(UserError, match=r"\(test\) has no labels"):
        read(None, "dataset=set", "eval_split=test")


def test_class_names_that_are_digits_are_not_taken_for_indices():
    stars = datasets.Dataset.from_dict({"text": [*"abc"], "label": [1, 2, 3]}).class_encode_column("label")
    stars.to_parquet("a.parquet")
    assert table("a.parquet") == [("a", "1"), ("b", "2"), ("c", "3")]


def test_label_ids_in_a_tsv_are_not_taken_for_decimals():
    with pytest.raises(UserError, match="'8,20', which may be several"):
        read(write("a.tsv", "text\tlabels\na\t27\nb\t8,20\nc\t1,4\n"))


def test_a_column_that_could_have_been_meant_is_told_of(capsys):
    read(write_csv("a.csv", [(*row, 1) for row in ROWS], ("text", "intent", "score")))
    assert "without its column 'score'" in capsys.readouterr().err


def test_held_out_rows_share_no_text_with_training():
    write_csv("a.csv", [(f"text {number % 30}", "ab"[number % 2]) for number in range(90)])
    train, held = (sheet.rows for sheet in read(None, "train_file=a.csv")[0])
    assert (len(train), len(held)) == (81, 9)
    assert not {row.texts[0] for row in train} & {row.texts[0] for row in held}


@given(
    st.lists(st.tuples(st.sampled_from([None, "A", "B"]), st.integers(1, 3)), max_size=8),
    st.sampled_from(["BIIB", "BIES", "BILU", "bmes"]),
)
def test_spans_come_back_from_their_tags(parts, scheme):
    tags, expected = [], []
    for kind, length in parts:
        expected += [(kind, len(tags), len(tags) + length)] if kind else []
        roles = scheme[3] if length == 1 else scheme[0] + scheme[1] * (length - 2) + scheme[2]
        tags += [f"{role}-{kind}" if kind else "O" for role in roles]
    assert list(spans(tags)) == expected


def test_a_span_ends_with_its_sentence():
    assert list(spans(["I-A", "I-A", "I-A", "I-B"], {2})) == [("A", 0, 2), ("A", 2, 3), ("B", 3, 4)]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the labelled data beside the clone")
@pytest.mark.parametrize(
    ("train", "rows", "texts", "problem", "classes"),
    [
        ("sst2/train.tsv", [6735, 872], 1, "single_label", 2),
        ("rte/train.tsv", [2490, 277], 2, "single_label", 2),
        ("stsb/train.csv", [5749, 1500], 2, "regression", 1),
        ("wnut17/train.conll", [3394, 1009], 1, "tagging", 13),
    ],
)
def test_public_files_read_as_they_are(train, rows, texts, problem, classes):
    recipe = "token-classification" if problem == "tagging" else "classification"
    sheets, labels = read(SHARED / train, evaluation=SHARED / train.replace("train", "dev"), recipe=recipe)
    assert [len(sheet.rows) for sheet in sheets] == rows
    assert (len(sheets[0].columns.texts), labels.problem, len(labels.names)) == (texts, problem, classes)


def test_advice_for_a_file_to_predict_on_names_flags_and_not_recipe_keys():
    with pytest.raises(UserError, match=r"Set --text_column NAME\. If it has no header.* --text_column 1\.$"):
        read_texts(write("a.csv", "yorum,not\niyi,1\n"), ReadOptions(), None, None)
    with pytest.raises(UserError, match=r"not the usual ones\. Set --text_column NAME"):
        read_texts(write("a.jsonl", '{"yorum": "iyi"}'), ReadOptions(), None, None)
    with pytest.raises(UserError, match="as in --encoding cp1252"):
        read_texts(write("b.csv", "text\ncaf\xe9\n", "cp1252"), ReadOptions(), None, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.fasta", ">one\nMK\nTA\n>two\nGG\n"), ("a.txt", "__label__x MKTA\n__label__y GG\n"), ("a.raw", "MKTA\n\nGG")],
)
def test_names_and_labels_are_no_part_of_a_text_to_predict_on(name, text):
    assert read_texts(write(name, text), ReadOptions(), None, None) == [("MKTA",), ("GG",)]
