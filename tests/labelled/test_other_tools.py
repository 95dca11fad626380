"""Files as other tools write them are read rightly, or get a question whose advice works."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from labelled_files import read, table, write
from tasks.cases import write_rows

from bert_recipes.errors import UserError
from bert_recipes.labelled.load import read_sheet, read_texts
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.sentences import entities_of
from bert_recipes.readers.options import ReadOptions
from bert_recipes.tasks.question_answering.data import QUESTIONS, questions_of
from bert_recipes.tasks.search.data import PAIRS, Example, check_verdicts, examples_of
from bert_recipes.tasks.summarization import SUMMARIES


def entities(name, *keys):
    (sheet, _), labels = read(name, *keys, recipe="token-classification")
    return [[text[start:end] for start, end in spans] for text, spans in entities_of(sheet, labels)]


def pairs(name, *keys):
    options = LabelledOptions(**dict(key.split("=") for key in keys))
    return examples_of(check_verdicts(read_sheet(options, name, defaults=PAIRS), options))


def followed(reader, name):
    """Returns what each piece of advice in the reader's question gives."""
    with pytest.raises(UserError) as question:
        reader(name)
    return [reader(name, *keys.split()) for keys in re.findall(r"(?:\w+=(?!NAME)[\w-]+ ?)+", str(question.value))]


def offset(text, word, counting):
    before = text[: text.index(word)]
    before = before.replace("\n", "\r\n") if "crlf" in counting else before.replace("\r\n", "\n")
    if counting == "utf-8":
        return len(before.encode())
    return len(before.encode("utf-16-le")) // 2 if "utf-16" in counting else len(before)


COUNTED = pytest.mark.parametrize(
    ("counting", "text"),
    [
        (name, "🎉🎉 Hi\n\nthere, Anna is in Oslo now")
        for name in ("characters", "utf-16", "crlf", "utf-16-crlf", "utf-8")
    ]
    + [("lf", "Hi\r\n\r\nthere, Anna is in Oslo now")],
)


@COUNTED
def test_spans_are_read_however_their_offsets_count(counting, text):
    spans = [[(at := offset(text, word, counting)), at + 4, "NAME"] for word in ("Anna", "Oslo")]
    write_rows("spans.jsonl", [{"text": text, "label": spans}])
    assert entities("spans.jsonl") == [["Anna", "Oslo"]]


@COUNTED
def test_answers_are_read_however_their_offsets_count(counting, text):
    answers = {"text": ["Oslo"], "answer_start": [offset(text, "Oslo", counting)]}
    write_rows("qa.jsonl", [{"question": "Where?", "context": text, "answers": answers}])
    (question,) = questions_of(read_sheet(LabelledOptions(), "qa.jsonl", defaults=QUESTIONS))
    assert question.context[slice(*question.span)] == "Oslo"


def test_offsets_that_fit_in_two_ways_get_a_question():
    write_rows("spans.jsonl", [{"text": "😀.A-B", "label": [[3, 4, "NAME"]]}])
    assert followed(entities, "spans.jsonl") == [[["-"]], [["A"]]]


@pytest.mark.parametrize("through_arrow", [False, True])
def test_answers_as_pandas_writes_them(through_arrow):
    context = "Hours\r\nIt's 'five', or six."
    answers = {"text": ["five", "six"], "answer_start": [13, 23]}
    frame = pd.DataFrame([{"question": "When?", "context": context, "answers": answers}])
    if through_arrow:
        frame.to_parquet("qa.parquet")
        frame = pd.read_parquet("qa.parquet")
    frame.to_csv("qa.csv")
    (question,) = questions_of(read_sheet(LabelledOptions(), "qa.csv", defaults=QUESTIONS))
    assert [question.context[start : start + len(text)] for text, start in question.answers] == ["five", "six"]


SPACY = ["Anna left Oslo.", {"entities": [[0, 4, "PER"], [10, 14, "LOC"]]}]
ENTS = [{"start": 0, "end": 4, "label": "PER"}, {"start": 10, "end": 14, "label": "LOC"}]
WORDS = "1\tAnna\tPROPN\tB-PER\t_\n2\tleft\tVERB\t{}\t_\n3\tOslo\tPROPN\tB-LOC\tSpaceAfter=No\n4\ts\tX\t{}\t_\n\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "## s-1\tAnna left Oslo\nAnna\tB-PER\nleft\tO\nOslo\tB-LOC\n\n"),
        ("a.conll", "#s-1\tAnna left Oslo\nAnna\tB-PER\n#left\tO\nOslo\tB-LOC\n\n"),
        ("a.tsv", "## s-1\tx\n" + "".join(map("{}\t{}\n".format, "Anna Oslo", [*"BIIIOBIII"]))),
        ("a.conllup", "# global.columns = ID FORM UPOS NER MISC\n" + WORDS.format("O", "O")),
        ("a.conllup", "# global.columns = ID FORM UPOS NE MISC\n" + WORDS.format("_", "_")),
        ("a.tsv", '"## s-1"\t"Anna left Oslo"\n"Anna"\t"B-PER"\n"left"\t"O"\n"Oslo"\t"B-LOC"\n'),
        ("a.conll", "#doc\tnews-001\nAnna\tB-PER\nleft\tO\nOslo\tB-LOC\n"),
        ("a.jsonl", json.dumps({"text": SPACY[0], "spans": ENTS, "tokens": [{"text": "Anna"}]})),
        ("a.jsonl", json.dumps({"text": SPACY[0], "entities": pd.DataFrame(ENTS).to_dict("list")})),
        ("a.csv", pd.DataFrame([SPACY], columns=["text", "label"]).to_csv()),
        ("a.json", json.dumps([SPACY])),
        ("a.json", json.dumps({"classes": ["PER", "LOC"], "annotations": [SPACY, None]})),
        ("a.jsonl", json.dumps({"text": SPACY[0], "ents": ENTS, "tokens": [{"id": 0, "start": 0, "end": 4}]})),
        ("a.csv", "text,entities\nAnna left Oslo.,\"[(0, 4, 'PER'), (10, 14, 'LOC')]\"\n"),
    ],
)
def test_entities(name, content):
    assert entities(write(name, content)) == [["Anna", "Oslo"]]


def test_one_span_in_han_does_not_change_how_offsets_count():
    write_rows("spans.jsonl", [{"text": "标题\n中美关系很好。", "label": [[4, 5, "NAME"]]}])
    assert sorted(followed(entities, "spans.jsonl")) == [[["中"]], [["美"]]]


def test_spans_that_lack_their_last_letter_get_a_question():
    write_rows("spans.jsonl", [{"text": SPACY[0], "label": [[0, 3, "PER"], [10, 13, "LOC"]]}])
    assert followed(entities, "spans.jsonl") == [[["Ann", "Osl"]]]


def test_a_token_of_white_space_parts_its_neighbours():
    row = {"tokens": ["Anna", "\n\n", "Left"], "trailing_whitespace": [False] * 3, "labels": ["B-PER", "O", "O"]}
    (sheet, _), labels = read(write_rows("a.jsonl", [row]), recipe="token-classification")
    assert [*entities_of(sheet, labels)] == [("Anna Left", [(0, 4)])]


def test_one_category_is_two_classes():
    write_rows("a.jsonl", [{"text": "a", "cats": {"SPAM": 1.0}}, {"text": "b", "cats": {"SPAM": 0.0}}])
    assert table("a.jsonl") == [("a", "SPAM"), ("b", "not SPAM")]


def test_ms_marco_in_parquet():
    pd.DataFrame([{"query": QUERY, "passages": PASSAGES}]).to_parquet("a.parquet")
    assert pairs("a.parquet") == [Example(QUERY, RIGHT, [WRONG])]


def test_tags_before_their_words_get_a_question():
    assert followed(entities, write("a.bio", "B-PER\tAnna\nO\tleft\nB-LOC\tOslo\n")) == [[["Anna", "Oslo"]]]


def test_conll_u_tells_where_no_space_is():
    parts = "1-2\tבעיר\t_\t_\t_\n1\tב\tADP\tO\t_\n2\tעיר\tX\tB-LOC\t_\n3\tאחת\tX\tO\t_\n"
    write("a.conllup", "# global.columns = ID FORM UPOS NER MISC\n" + WORDS.format("O", "O") + parts)
    (sheet, _), labels = read("a.conllup", recipe="token-classification")
    assert [text.strip() for text, _ in entities_of(sheet, labels)] == ["Anna left Oslos", "בעיר אחת"]


CATS = [{"text": "a b", "cats": {"X": 1.0, "Y": 0.0}}, {"text": "c d", "cats": {"X": False, "Y": True}}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, CATS))),
        ("a.json", json.dumps([[row["text"], {"cats": row["cats"]}] for row in CATS])),
        ("a.csv", pd.DataFrame(CATS).to_csv()),
        ("a.csv", "text,label\na b,__label__X\nc d,__label__Y\n"),
        ("a.jsonl", '{"text": ["a", "b"], "label": "X"}\n{"text": ["c", "d"], "label": "Y"}'),
    ],
)
def test_classes(name, content):
    assert table(write(name, content)) == [("a b", "X"), ("c d", "Y")]


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_fasttext_with_tabs(name):
    _, labels = read(write(name, "__label__0.9\tA fine day\n__label__0.1\tLate again\n__label__0.8\tWe won\n"))
    assert (labels.problem, labels.names) == ("regression", ["score"])
    assert labels.targets[:3, 0].tolist() == pytest.approx([0.9, 0.1, 0.8])


def test_text_b_is_the_second_text():
    assert table(write("a.tsv", "text\ttext_b\tlabel\na\tb\tX\nc\td\tY\n")) == [("a", "b", "X"), ("c", "d", "Y")]


def test_lists_of_sentences_are_joined():
    rows = [{"source": ["It closed.", "It's shut."], "target": ["Closed."]}]
    pd.DataFrame(rows).to_csv("a.csv")
    for name in ("a.csv", str(write_rows("a.jsonl", rows))):
        (row,) = read_sheet(LabelledOptions(), name, defaults=SUMMARIES).rows
        assert (row.texts, row.labels) == (["It closed. It's shut."], ["Closed."])


QUERY, RIGHT, WRONG = "when does the shop open", "It opens at eight every weekday.", "Parking is free on Sundays."
PASSAGES = {"is_selected": [0, 1], "passage_text": [WRONG, RIGHT]}
CONTEXTS = {"positive_ctxs": [{"title": "It", "text": RIGHT[3:]}], "hard_negative_ctxs": [{"text": WRONG}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", f"{QUERY}\t{RIGHT}\t{WRONG}\n"),
        ("a.json", json.dumps([{"question": QUERY, **CONTEXTS}, {"question": "x", "positive_ctxs": []}])),
        ("a.csv", pd.DataFrame([{"question": QUERY, **CONTEXTS}]).to_csv()),
        ("a.jsonl", json.dumps({"query": QUERY, "positive": RIGHT, "negative": WRONG, "label": 1})),
        ("a.jsonl", json.dumps({"query": QUERY, "passages": PASSAGES})),
        ("a.csv", f"sentence1,sentence2,is_duplicate\n{QUERY},{RIGHT},1\n{QUERY},{WRONG},0\n"),
        ("a.csv", f"query,passage,relevant\n{QUERY},{RIGHT},yes\n{QUERY},{WRONG},no\n"),
    ],
)
def test_pairs(name, content):
    assert pairs(write(name, content)) == [Example(QUERY, RIGHT, [WRONG])]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_column_of_yes_and_no_gets_a_question(name):
    frame = pd.DataFrame({"query": [QUERY] * 2, "passage": [RIGHT, WRONG], "passt": [True, False]})
    writers = {"csv": frame.to_csv, "parquet": frame.to_parquet}
    writers.get(name[2:], lambda path, index: frame.to_json(path, orient="records", lines=True))(name, index=False)
    assert followed(pairs, name) == [
        [Example(QUERY, RIGHT, [WRONG])],
        [Example(QUERY, RIGHT, []), Example(QUERY, WRONG, [])],
    ]


@pytest.mark.parametrize("negatives", [[], ["dog"]])
def test_the_advice_for_pairs_without_a_header_works(negatives):
    write("a.tsv", "\t".join(["cat", "feline", *negatives]) + "\n")
    assert followed(pairs, "a.tsv") == [[Example("cat", "feline", negatives)]]


def test_a_row_that_equals_the_header_is_predicted_on():
    Path("one.csv").write_text("text\nfirst\ntext\nlast\n")
    assert read_texts("one.csv", ReadOptions(), None, None) == [("first",), ("text",), ("last",)]
