import json
from pathlib import Path

import pytest
from helpers import write_csv, write_lines
from labelled_files import read, table, write

from bert_recipes.errors import UserError

ROWS = [("the lid cracked, sadly", "bad"), ("it boils", "good")]
TAGGING = {"recipe": "token-classification"}


def jsonl(rows):
    return write_lines(Path("a.jsonl"), map(json.dumps, rows))


def task(text, *annotations):
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": result} for result in annotations]}


def choice(label, name="sentiment"):
    return {"type": "choices", "from_name": name, "value": {"choices": [label]}}


CLASSES = {
    "fastText": lambda: write("a.train", "".join(f"__label__{label} {text}\n" for text, label in ROWS)),
    "doccano": lambda: jsonl({"text": text, "label": [label]} for text, label in ROWS),
    "Prodigy": lambda: jsonl(
        {"text": text, "label": label, "answer": answer} for text, label in ROWS for answer in ("reject", "accept")
    ),
    "Prodigy choice": lambda: jsonl({"text": text, "accept": [label], "answer": "accept"} for text, label in ROWS),
    "Label Studio": lambda: write("a.json", json.dumps([task("new"), *(task(a, [choice(b)]) for a, b in ROWS)])),
}


@pytest.mark.parametrize("tool", CLASSES)
def test_classes(tool):
    assert table(CLASSES[tool](), "problem_type=single_label") == ROWS


def test_rows_that_are_left_out_are_counted(capsys):
    read(CLASSES["Prodigy"]())
    read(CLASSES["Label Studio"]())
    said = capsys.readouterr().err
    assert "2 row(s) were not accepted in Prodigy, and are left out. a.jsonl, line 1," in said
    assert "1 row(s) have no finished annotation in Label Studio, and are left out. a.json, record 1," in said


def test_fasttext_with_several_labels():
    _, labels = read(write("a.txt", "__label__a __label__b one\ntwo __label__b\n"))
    assert (labels.problem, labels.targets[:2].tolist()) == ("multi_label", [[1, 1], [0, 1]])


def test_label_studio_asks_where_annotations_differ():
    with pytest.raises(UserError, match="line 1, has annotations that disagree"):
        read(jsonl([task("a", [choice("bad")], [choice("good")])]))
    jsonl(task(text, [choice(label), choice("x", "topic")]) for text, label in ROWS)
    with pytest.raises(UserError, match="Set label_column to sentiment or topic"):
        read("a.jsonl")
    assert table("a.jsonl", "label_column=sentiment") == ROWS


TEXTS = [
    ("😀 Ada Byron's in Oslo.", [(2, 11, "PER"), (17, 21, "LOC")]),
    ("No one", []),
    ("แมวไปภูเก็ต", [(5, 11, "LOC")]),
]


def with_spans(key, span, **others):
    return [{"text": text, key: [span(*own) for own in spans], **others} for text, spans in TEXTS]


def studio_span(start, end, label):
    return {"start": start, "end": end, "labels": [label]}


SPANS = {
    "doccano": lambda: jsonl(with_spans("label", lambda *own: own)),
    "doccano with relations": lambda: jsonl(
        with_spans("entities", lambda a, b, c: {"start_offset": a, "end_offset": b, "label": c})
    ),
    "Prodigy": lambda: jsonl(
        with_spans("spans", lambda a, b, c: {"start": a, "end": b, "label": c}, answer="accept", tokens=[{"id": 0}])
    ),
    "Label Studio": lambda: jsonl(
        task(text, [{"type": "labels", "value": studio_span(*own)} for own in spans]) for text, spans in TEXTS
    ),
    "Label Studio's JSON-MIN": lambda: jsonl(with_spans("label", studio_span)),
    "Label Studio's CSV": lambda: write_csv(
        "a.csv", [(row["text"], json.dumps(row["label"])) for row in with_spans("label", studio_span)]
    ),
}


@pytest.mark.parametrize("tool", SPANS)
def test_character_spans_become_tags(tool):
    sheets, _ = read(SPANS[tool](), **TAGGING)
    assert [(" ".join(row.texts[0]), " ".join(row.labels[0])) for row in sheets[0].rows] == [
        ("😀 Ada Byron 's in Oslo .", "O B-PER I-PER O O B-LOC O"),
        ("No one", "O O"),
        ("แมว ไป ภูเก็ต", "O O B-LOC"),
    ]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 9, "A"], [4, 9, "B"]], "spans that overlap at character 4"),
        ([[4, 10, "A"]], "from 4 to 10, which does not match"),
        ([{"start": 0, "end": 3, "text": "Byron", "labels": ["A"]}], "from 0 to 3, which does not match"),
        ([{"start": 0, "label": "A"}], "without a start, an end and one label"),
    ],
)
def test_a_bad_span_is_named(spans, message):
    with pytest.raises(UserError, match=f"line 1, has .*{message}"):
        read(jsonl([{"text": "Ada Byron", "label": spans}]), **TAGGING)
