"""Training, scoring, prediction, the server, the graph and the card's code all read a text in the same way."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import command, finetune, predictions, results
from hypothesis import assume, given
from hypothesis import strategies as st
from inference.test_serve import serving
from tasks.cases import summaries, write_rows, writer
from tasks.scripts_and_tokenizers import KINDS, SCRIPTS, make_model, sample, written
from torch.utils._pytree import tree_flatten

import bert_recipes
from bert_recipes.encoders.loading import restore
from bert_recipes.inference.batching import padded_arrays
from bert_recipes.inference.runtime import Description, Runtime
from bert_recipes.inference.task_settings import AnswerSettings
from bert_recipes.inference.torch_runtime import TorchRuntime
from bert_recipes.labelled.character_spans import spans_to_tags
from bert_recipes.labelled.columns import Columns
from bert_recipes.labelled.labels import number_labels
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.tasks.catalog import predictor_for
from bert_recipes.tasks.question_answering.data import Question
from bert_recipes.tasks.question_answering.metrics import squad_scores
from bert_recipes.tasks.question_answering.predictor import Answerer
from bert_recipes.tasks.question_answering.windows import Windowing, tokens_to_split
from bert_recipes.tasks.tagger import Tagger
from bert_recipes.tasks.tagging import Tagging, word_metadata
from bert_recipes.tokenization.tokenizer import Tokenizer

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: make_model(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}


@pytest.fixture(scope="module")
def tokenizers(models):
    return {kind: Tokenizer(str(folder)) for kind, folder in models.items()}


class Perfect(Runtime):
    """Has learnt its training sequences by heart, and fails on any other."""

    device, prompting = "cpu", None

    def __init__(self, tokenizer, metadata, names, length, learnt):
        self.tokenizer, self.description = tokenizer, Description("", metadata, names, None, length, None, False)
        self._logits = {}
        for sequence, logits in learnt:
            assume(np.array_equal(self._logits.setdefault(sequence.ids.tobytes(), logits), logits))

    def outputs(self, rows, kind):
        return [self._logits[row.ids.tobytes()] for row in rows]


@st.composite
def texts(draw):
    names, others = SCRIPTS[draw(st.sampled_from([*SCRIPTS]))]
    return written(draw(st.lists(st.tuples(st.sampled_from(others), st.sampled_from(names)), min_size=1, max_size=12)))


def in_scheme(tags, scheme):
    """Takes IOB2."""
    if scheme == "IOB2":
        return tags
    roles = dict(zip(["BO", "BI", "IO", "II"], scheme, strict=True))
    ends = ("I" if after[0] == "I" else "O" for after in [*tags[1:], "O"])
    return [tag if tag == "O" else roles[tag[0] + end] + tag[1:] for tag, end in zip(tags, ends, strict=True)]


@every_kind
@given(case=texts(), length=st.integers(6, 40), scheme=st.sampled_from(["IOB2", "SBEI", "UBLI", "SBEM"]))
def test_a_perfect_tagger_returns_every_entity_and_scores_1(tokenizers, kind, case, length, scheme):
    (text, spans), task, tokenizer = case, Tagging(), tokenizers[kind]
    sheet = Sheet("file", "", Columns(("text",), ("label",)), [Row("", [text], [spans]), Row("", ["in"], [[]])])
    spans_to_tags(sheet, "characters")
    sheet.rows[0].labels = [in_scheme(sheet.rows[0].labels[0], scheme)]
    labels = number_labels(LabelledOptions(), [sheet], tagging=True)
    metadata = word_metadata(sheet, labels)
    sheet, labels = task.as_read(sheet, labels, metadata)
    sequences, targets, learnt = task.encode(sheet, tokenizer, length, metadata), iter(labels.targets), []
    for sequence in sequences:
        assert len(sequence.ids) <= length
        learnt.append((sequence, np.zeros((len(sequence.ids), len(labels.names)))))
        learnt[-1][1][sequence.places, [next(targets) for _ in sequence.places]] = 9
    (found,) = Tagger(Perfect(tokenizer, metadata, labels.names, length, learnt))([(text,)])
    assert [[entity["start"], entity["end"], entity["entity_group"]] for entity in found] == spans
    scores = task.scorer(sheet, sequences, labels).compare(labels.targets, np.ones(len(labels.targets), bool)).scores()
    assert scores == dict.fromkeys(scores, 1)


@every_kind
@given(case=texts(), length=st.integers(40, 60), overlap=st.integers(0, 20), which=st.integers(0, 11))
def test_a_perfect_model_returns_every_answer(tokenizers, kind, case, length, overlap, which):
    (context, spans), tokenizer = case, tokenizers[kind]
    start, end, _ = spans[which % len(spans)]
    question = Question("", "where?", context, [(context[start:end], start)])
    settings = AnswerSettings(overlap, split_tokens=tokens_to_split(tokenizer, [question]))
    settings = settings._replace(whole_answer=Windowing(tokenizer, length, settings).answer_length(question))
    learnt = []
    for window in Windowing(tokenizer, length, settings).windows(question.text, context):
        learnt.append((window.sequence, np.zeros((len(window.sequence.ids), 2))))
        learnt[-1][1][window.positions(question.span), [0, 1]] = 9
    (found,) = Answerer(Perfect(tokenizer, settings._asdict(), [], length, learnt))([(question.text, context)])
    assert (found["start"], found["end"]) == (start, end)


def assert_alike(actual, expected):
    (ours, our_layout), (theirs, their_layout) = tree_flatten(actual), tree_flatten(expected)
    assert our_layout == their_layout
    assert ours == [pytest.approx(leaf, abs=1e-4) if type(leaf) is float else leaf for leaf in theirs]


def card_code(folder):
    code = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text("utf-8"), re.DOTALL)[1]
    exec(code.replace("PATH_TO_THIS_FOLDER", str(folder)), names := {})
    return names["predict"]


class Graph(TorchRuntime):
    def outputs(self, rows, kind):
        session, arrays = onnxruntime.InferenceSession("model/model.onnx"), padded_arrays(rows, 0)
        names, found = [own.name for own in session.get_outputs()], {own.name for own in session.get_inputs()}
        outputs = session.run(None, {name: arrays[name] for name in found if name in arrays})
        if kind == "vectors":
            return outputs[names.index("sentence_embedding")]
        return np.stack(outputs[:2], 2) if kind == "spans" else outputs[0]

    def array(self, output):
        return output


def agreed_predictions(source, recipe, rows, requests, capsys, *keys):
    """Trains a few steps, and returns what `predict`, the server and the graph all give."""
    write_rows("rows.jsonl", rows)
    files = ["train_file=rows.jsonl", "eval_file=rows.jsonl", "save_folder=run", "baselines=false"]
    finetune(source, *files, "max_duration=6ba", "eval_interval=6ba", *keys, recipe=recipe)
    has_graph = recipe != "summarization"
    command("export", "run", "model", "--allow_collapsed", *["--onnx"] * has_graph)
    write_rows("inputs.jsonl", [request if isinstance(request, dict) else {"text": request} for request in requests])
    expected, trained = predictions(capsys, "run", "--file", "inputs.jsonl"), restore("model")
    predictor = predictor_for(trained)
    with serving(predictor(trained)) as client:
        assert_alike([client.post("/invocations", json={"inputs": [own]}).json()[0] for own in requests], expected)
    if has_graph:
        inputs = [(*request.values(),) if isinstance(request, dict) else (request,) for request in requests]
        assert_alike(predictor(Graph(trained))(inputs), expected)
    return expected


def evaluated(capsys):
    capsys.readouterr()
    command("evaluate", "model", "--file", "rows.jsonl", "--json")
    return json.loads(capsys.readouterr().out)


def mixed(count=4):
    stripped = ((text, spans, len(text) - len(text.lstrip())) for own in SCRIPTS for text, spans in sample(own, count))
    return [(text.strip(), [[a - cut, b - cut, kind] for a, b, kind in spans]) for text, spans, cut in stripped]


@every_kind
def test_taggers_agree(models, kind, capsys):
    cases = mixed()
    rows, inputs = [{"text": text, "label": spans} for text, spans in cases], [text for text, _ in cases]
    keys = ["max_seq_len=20", "span_offsets=characters", "optimizer.lr=2e-2", "max_duration=18ba"]
    found = agreed_predictions(models[kind], "token-classification", rows, inputs, capsys, *keys)
    assert_alike([*map(card_code("model"), inputs)], found)
    ours = {(n, own["start"], own["end"], own["entity_group"]) for n, row in enumerate(found) for own in row}
    wanted = {(n, *span) for n, (_, spans) in enumerate(cases) for span in spans}
    f1 = 2 * len(ours & wanted) / (len(ours) + len(wanted))
    assert 0 < f1 < 1
    assert [results("run")["f1"], evaluated(capsys)["f1"]] == pytest.approx([f1, f1])


def test_taggers_of_words_agree(models, capsys):
    inputs = [text for text, _ in mixed()]
    rows = [{"tokens": text.split(), "tags": [("NOUN", "VERB")[len(w) % 2] for w in text.split()]} for text in inputs]
    found = agreed_predictions(models["unigram"], "token-classification", rows, inputs, capsys, "max_seq_len=20")
    assert_alike([*map(card_code("model"), inputs)], found)
    tags = [{own["start"]: own["entity_group"] for own in row} for row in found]
    is_right = [
        own[word.start()] == tag
        for text, own, row in zip(inputs, tags, rows, strict=True)
        for word, tag in zip(re.finditer(r"\S+", text), row["tags"], strict=True)
    ]
    assert evaluated(capsys)["accuracy"] == pytest.approx(np.mean(is_right))


@every_kind
def test_answers_agree(models, kind, capsys):
    cases = [(text, spans[len(spans) // 2][:2] if n % 5 else None) for n, (text, spans) in enumerate(mixed())]
    answers = [[{"text": text[slice(*span)], "answer_start": span[0]}] if span else [] for text, span in cases]
    inputs = [{"question": "where?", "context": text} for text, _ in cases]
    rows = [{**request, "answers": own} for request, own in zip(inputs, answers, strict=True)]
    found = agreed_predictions(models[kind], "question-answering", rows, inputs, capsys, "max_seq_len=32")
    predict = card_code("model")
    assert [predict(**request) for request in inputs] == [
        {k: v for k, v in own.items() if k != "score"} for own in found
    ]
    pairs = zip(found, answers, strict=True)
    f1 = 100 * np.mean([squad_scores(own["answer"], [a["text"] for a in right])[1] for own, right in pairs])
    assert len({own["answer"] for own in found}) > 3
    assert [results("run")["f1"], evaluated(capsys)["f1"]] == pytest.approx([f1, f1])


@every_kind
def test_classes_agree(models, kind, capsys):
    inputs = [text for text, _ in mixed()]
    rows = [{"text": text, "label": "ab"[len(text) % 2]} for text in inputs]
    keys = ["max_seq_len=16", "task.max_document_len=0"]
    found = agreed_predictions(models[kind], "classification", rows, inputs, capsys, *keys)
    assert_alike(card_code("model")(inputs), found)
    accuracy = np.mean([own["label"] == row["label"] for own, row in zip(found, rows, strict=True)])
    assert [results("run")["accuracy"], evaluated(capsys)["accuracy"]] == pytest.approx([accuracy, accuracy])


@every_kind
def test_vectors_agree(models, kind, capsys):
    inputs = [*dict.fromkeys(text for text, _ in mixed())][:18]
    rows = [{"query": query, "positive": positive} for query, positive in zip(inputs[:9], inputs[9:], strict=True)]
    vectors = np.array(agreed_predictions(models[kind], "embedding", rows, inputs, capsys, "max_seq_len=32"))
    cosines = vectors[:9] @ vectors[9:].T
    mrr = np.mean(1 / (cosines >= cosines.diagonal()[:, None]).sum(1))
    scores = evaluated(capsys)
    assert [results("run")["mrr_at_10"], scores["mrr_at_10"]] == pytest.approx([mrr, mrr])
    command("predict", "model", "--file", "inputs.jsonl", "--json")
    marks = [json.loads(line).get("truncated", False) for line in capsys.readouterr().out.splitlines()]
    tokenizer = Tokenizer(str(models[kind]))
    assert marks == [len(ids) > 30 for ids in tokenizer.encode(inputs)]
    assert 0 < sum(marks) == scores["texts_cut"]


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_summaries_agree(kind, capsys):
    writer(kind)
    rows, keys = summaries(8), ["task.max_summary_len=27", "task.prefix='w9 '", "optimizer.lr=1e-9"]
    inputs = [row["text"] for row in rows[:3]]
    found = agreed_predictions("writer", "summarization", rows, inputs, capsys, *keys)
    assert [*map(card_code("model"), inputs)] == found
    assert json.loads(Path("model/generation_config.json").read_text())["max_new_tokens"] == 27
    finetune("model", "train_file=rows.jsonl", "max_duration=1ba", "task.max_summary_len=4", recipe="summarization")
    assert len(bert_recipes.predict("runs/summarization", inputs[0])["summary_text"].split()) <= 4
