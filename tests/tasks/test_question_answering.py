import json
import shutil
import unicodedata
from pathlib import Path

import pyarrow
import pytest
import torch
from helpers import NO_DROPOUT, SMALL_ENCODER, command, finetune, metrics, predictions, refusal, results, train
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tasks.cases import questions, write_rows
from torchmetrics.functional.text import squad
from transformers import BertConfig, BertForTokenClassification, ModernBertConfig, ModernBertForQuestionAnswering

from bert_recipes.encoders.loading import restore
from bert_recipes.inference.task_settings import AnswerSettings
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.tasks.question_answering.data import QUESTIONS, questions_of
from bert_recipes.tasks.question_answering.metrics import squad_scores
from bert_recipes.tasks.question_answering.windows import Windowing
from bert_recipes.tokenization.files import save_tokenizer
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.train import Folding, train_tokenizer

RUN = "runs/question-answering"
FILES = ["train_file=train.jsonl", "eval_file=dev.jsonl"]


def answer(source, *overrides):
    finetune(source, *FILES, *overrides, recipe="question-answering")


def by_torchmetrics(answers, rows):
    predicted = [{"prediction_text": text, "id": str(number)} for number, text in enumerate(answers)]
    right = [{"answers": {"text": texts or [""]}, "id": str(number)} for number, texts in enumerate(rows)]
    return {name: float(value) for name, value in squad(predicted, right).items()}


phrases = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "sat.", "İz", "京", "-", "an'"]), max_size=4).map(
    " ".join
)


@given(phrases, st.lists(phrases, max_size=3))
def test_the_scores_are_those_of_torchmetrics(predicted, answers):
    expected = by_torchmetrics([predicted], [answers])
    assert squad_scores(predicted, answers) == pytest.approx((expected["exact_match"] / 100, expected["f1"] / 100))


def test_it_learns_across_windows_and_when_not_to_answer(data, capsys):
    train(*data, *SMALL_ENCODER, "max_duration=2ba", "probes=null", recipe="encoder-tiny")
    write_rows("train.jsonl", questions(60))
    rows = questions(30, seed=1, longest=60)
    rows[1]["answers"]["text"] = ["w1"]  # The model's `w1 w2` then has an F1 of two thirds.
    write_rows("dev.jsonl", rows)
    answer("runs/test", "max_seq_len=32", "max_duration=50ba", "eval_interval=0ba")
    found = predictions(capsys, RUN, "--file", "dev.jsonl")
    assert [own["answer"] for own in found] == ["w1 w2" if row["answers"]["text"] else "" for row in rows]
    assert [own["start"] for own in found] == [sum(row["answers"]["answer_start"]) for row in rows]
    expected = by_torchmetrics([own["answer"] for own in found], [row["answers"]["text"] for row in rows])
    assert {name: results(RUN)[name] for name in expected} == pytest.approx(expected)
    assert (results(RUN)["best_metric"], results(RUN)["collapsed"]) == ("answer_f1", False)
    assert results(RUN)["answer_f1"] == pytest.approx(100 * (19 + 2 / 3) / 20)
    command("export", RUN, "model", "--onnx")
    assert predictions(capsys, "model", "w5 w6", "--context", "w10  w1 w2")[0]["start"] == 5


def test_never_answering_scores_0_and_counts_as_collapsed(trained):
    write_rows("train.jsonl", [row for row in questions(48, longest=5) if not row["answers"]["text"]])
    write_rows("dev.jsonl", questions(9, seed=1, longest=5))
    answer(trained / "pretrained", "max_duration=6ba", "eval_interval=0ba")
    found = results(RUN)
    assert (found["f1"], found["answer_f1"], found["collapsed"]) == (pytest.approx(100 / 3), 0, True)
    assert "finds no answer" in found["warnings"][0]


@pytest.mark.parametrize("kind", ["mosaic_bert", "hf_bert"])
def test_the_loss_is_that_of_the_models_own_head(data, kind):
    train(*data, f"model.name={kind}", "max_duration=1ba", "probes=null")
    rows = questions(4, longest=5)
    for name in ("train.jsonl", "dev.jsonl"):
        write_rows(name, rows)
    answer("runs/test", "max_duration=1ba", *NO_DROPOUT)  # The first step has a rate of 0.
    trained, losses = restore(RUN), []
    for row in rows:
        inputs = trained.tokenizer.pretrained(row["question"], row["context"], return_tensors="pt")
        start = sum(inputs.char_to_token(offset, sequence_index=1) for offset in row["answers"]["answer_start"])
        positions = {"start_positions": torch.tensor([start]), "end_positions": torch.tensor([start and start + 1])}
        losses.append(trained.model(**inputs, **positions).loss.item())
    assert metrics(RUN)[0]["loss"] == pytest.approx(sum(losses) / 4, rel=1e-4)


def test_a_tagger_gets_a_new_head_and_a_modernbert_that_answers_keeps_its_own(tokenizer_dir, capsys):
    write_rows("train.jsonl", questions(4, longest=5))
    write_rows("dev.jsonl", questions(4, longest=5))
    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    for folder, model, new in (
        ("tagger", BertForTokenClassification(BertConfig(**sizes, num_labels=5)), "qa_outputs.weight"),
        ("answerer", ModernBertForQuestionAnswering(ModernBertConfig(**sizes)), "none"),
    ):
        shutil.copytree(tokenizer_dir, folder)
        model.save_pretrained(folder)
        answer(folder, "max_duration=1ba", f"save_folder=runs/{folder}")
        assert f"new weights: {new}" in capsys.readouterr().out


TEXTS = {
    "北京是中国的首都，有两千万人口。上海在东部。": "两千万",
    "İSTANBUL ve İzmir 😀 büyük şehirlerdir. Işık İzmir Körfezi boyunca parlar.": "İzmir Körfezi",
    "Die  Straße führt über die\nBrücke nach Köln und Düsseldorf.": "Köln",
    unicodedata.normalize("NFD", "Über das Café Löwe geht es zum Musée am Fluß."): unicodedata.normalize("NFD", "Café"),
}


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
@pytest.mark.parametrize("folding", [Folding(), Folding("turkish", strip_accents=True)])
def test_offsets_are_right_in_any_script(kind, folding):
    letters = [" ".join(text) for text in TEXTS]  # The tokens are then letters, and each answer is whole tokens.
    save_tokenizer(train_tokenizer(kind, letters, 500, folding), Path("tokenizer"))
    tokenizer = Tokenizer("tokenizer")
    for context, text in TEXTS.items():
        span = (context.index(text), context.index(text) + len(text))
        windows = Windowing(tokenizer, 48, AnswerSettings(20)).windows("ve", context)
        assert all(len(window.sequence.ids) <= 48 for window in windows)
        found = [window.characters(*window.positions(span)) for window in windows if window.positions(span) != (0, 0)]
        assert {*found} == {span}
    (whole,) = Windowing(tokenizer, 512, AnswerSettings(20)).windows("ve", context)
    pair = tokenizer.pretrained("ve", context)
    assert whole.sequence.ids.tolist() == pair.input_ids
    assert whole.sequence.segments.tolist() == pair.get("token_type_ids", [0] * len(pair.input_ids))


def test_every_form_reads_as_the_same_questions():
    rows = questions(3)
    entries = [
        {
            "id": row["id"],
            "question": row["question"],
            "is_impossible": not row["answers"]["text"],
            "answers": [
                {"text": text, "answer_start": start} for text, start in zip(*row["answers"].values(), strict=True)
            ],
        }
        for row in rows
    ]
    paragraphs = [{"context": row["context"], "qas": [entry]} for row, entry in zip(rows, entries, strict=True)]
    Path("squad.json").write_text(json.dumps({"version": "v2.0", "data": [{"paragraphs": paragraphs}]}, indent=1))
    Path("wrapped.json").write_text(json.dumps({"data": rows}))
    write_rows("flat.jsonl", rows)
    parquet.write_table(pyarrow.Table.from_pylist(rows), "flat.parquet")
    names = ("squad.json", "wrapped.json", "flat.jsonl", "flat.parquet")
    first, *others = (questions_of(read_sheet(LabelledOptions(), name, defaults=QUESTIONS)) for name in names)
    assert [(own.name, own.span is None) for own in first] == [("id q0", True), ("id q1", False), ("id q2", False)]
    assert others == [first] * 3


def test_an_answer_that_is_not_at_its_offset_is_reported_with_its_id(trained, capsys):
    rows = questions(9, longest=5)
    write_rows("dev.jsonl", rows)
    rows[4]["answers"]["answer_start"][0] += 1
    write_rows("train.jsonl", rows)
    answer(trained / "pretrained", "max_duration=1ba")
    output = capsys.readouterr()
    assert "1 question(s) are not at their answer_start: id q4." in output.err
    assert "questions: 8 in 8 windows; 3 are unanswerable" in output.out
    write_rows("train.jsonl", [rows[4]])
    assert "id q4" in refusal(capsys, answer, trained / "pretrained", "save_folder=other")
    write_rows("train.jsonl", [{**rows[1], "answers": "w1 w2"}])
    assert "line 1, has answers in an unknown form" in refusal(
        capsys, answer, trained / "pretrained", "save_folder=other"
    )
    assert "question and context" in refusal(capsys, command, "predict", RUN, "w5")
    assert "no effect on question_answering" in refusal(capsys, answer, RUN, "class_weights=balanced")
