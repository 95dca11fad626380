"""What one task checks, all do: unknown tokens, weights that are no numbers, and answers that a model cannot give."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import WORDS, command, finetune, make_tokenizer, refusal, results, write_conll, write_lines
from safetensors.torch import load_file, save_file
from tasks.cases import questions, write_rows, writer

import bert_recipes
from bert_recipes.encoders.loading import restore
from bert_recipes.inference.task_settings import AnswerSettings
from bert_recipes.tasks.classification.metrics import confusion
from bert_recipes.tasks.question_answering.metrics import squad_scores
from bert_recipes.tasks.question_answering.windows import Windowing
from bert_recipes.tokenization.tokenizer import Tokenizer

FOREIGN = "αα ββ w1 γγ"
BOTH = ["train_file=rows.jsonl", "eval_file=rows.jsonl", "baselines=false"]


def answered(context, answer):
    return {
        "question": "w5",
        "context": context,
        "answers": {"text": [answer], "answer_start": [context.index(answer)]},
    }


@pytest.mark.parametrize(
    ("recipe", "row"),
    [
        ("classification", lambda n: {"text": f"{FOREIGN} w{n}", "label": n % 2}),
        ("token-classification", lambda n: {"tokens": [*FOREIGN.split(), f"w{n}"], "tags": [*"OOOOB"]}),
        ("question-answering", lambda n: answered(f"{FOREIGN} w{n}", "w1")),
        ("embedding", lambda n: {"query": f"w{n}", "positive": f"{FOREIGN} w{n}"}),
        ("embedding", lambda n: {"query": "αα", "positive": " ".join(WORDS[n : n + 60])}),
        ("reranking", lambda n: {"query": f"{FOREIGN} w{n}", "positive": f"w{n}", "negative": "w9"}),
        ("summarization", lambda n: {"text": " ".join(WORDS[n:]), "summary": FOREIGN}),
    ],
)
def test_many_unknown_tokens_stop_a_run_and_the_advice_works(trained, recipe, row, capsys):
    write_rows("rows.jsonl", map(row, range(4)))
    source = writer("t5") and "writer" if recipe == "summarization" else trained / "pretrained"
    keys = [*BOTH, "max_duration=1ba", *["task.max_summary_len=5"] * (recipe == "summarization")]
    message = refusal(capsys, finetune, source, *keys, recipe=recipe)
    assert "are unknown" in message
    finetune(source, *keys, message.split()[-1].rstrip("."), recipe=recipe)
    assert "tokens checked are unknown" in capsys.readouterr().err
    assert results(f"runs/{recipe}")["finished"]


@pytest.mark.parametrize("run", ["classifier", "tagger"])
def test_predict_tells_of_unknown_tokens(trained, run, capsys):
    bert_recipes.predict(trained / run, FOREIGN)
    assert "75% of the inputs' tokens are unknown" in capsys.readouterr().err


@pytest.mark.parametrize("run", ["classifier", "tagger", "pretrained"])
@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_outputs_that_are_no_numbers_are_an_error(trained, run, value, capsys):
    command("export", trained / run, "model")
    weights = load_file("model/model.safetensors")
    for name in (name for name in weights if "norm" in name.lower() and name.endswith("weight")):
        weights[name] = weights[name] * value
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    assert "NaN" in refusal(capsys, command, "predict", "model", "w1 [MASK]", "--json")


def test_the_longest_answer_follows_the_training_data(trained, capsys):
    context = " ".join(WORDS[:90])
    write_rows("rows.jsonl", [answered(context, " ".join(WORDS[20:60])), answered(context[3:], " ".join(WORDS[5:85]))])
    keys = ["max_seq_len=64", "task.overlap=4", "max_duration=80ba", "eval_interval=80ba"]
    finetune(trained / "pretrained", *BOTH, *keys, recipe="question-answering")
    assert "The answers of 1 question(s) fit no window" in capsys.readouterr().err
    assert bert_recipes.predict("runs/question-answering", [("w5", context)])[0]["answer"] == " ".join(WORDS[20:60])


def test_a_model_keeps_that_it_may_give_no_answer(trained):
    rows = questions(12, longest=3)
    write_rows("rows.jsonl", rows)
    write_rows("answerable.jsonl", [row for row in rows if row["answers"]["text"]])
    keys = ["max_duration=40ba", "eval_interval=40ba", "save_folder=first"]
    finetune(trained / "pretrained", *BOTH, *keys, recipe="question-answering")
    idle = ["train_file=answerable.jsonl", "max_duration=1ba", "optimizer.lr=1e-9", "save_folder=second"]
    finetune("first", *idle, recipe="question-answering")
    assert bert_recipes.predict("second", [(rows[0]["question"], rows[0]["context"])])[0]["answer"] == ""


@pytest.mark.parametrize(
    ("predicted", "answer", "scores"),
    [
        ("«Paris»", "Paris", (1, 1)),
        ("北京大学。", "北京大学", (1, 1)),
        ("北京", "北京大学", (0, 2 / 3)),
        ("a", "b", (0, 0)),
    ],
)
def test_answers_are_scored_as_in_mlqa(predicted, answer, scores):
    assert squad_scores(predicted, [answer]) == pytest.approx(scores)


def test_an_answer_has_the_marks_that_a_normalizer_strips():
    tokenizer = Tokenizer(str(make_tokenizer("uncased", ["वह", "पण", "ह"])))
    (window,) = Windowing(tokenizer, 32, AnswerSettings()).windows("वह", "वह पुणे")
    assert window.characters(*window.positions((3, 7))) == (3, 7)


def test_an_entity_that_cannot_be_returned_counts_as_missed(trained, capsys):
    rows = [{"text": "w4 w6 w3 w6 w4 w4 w4", "label": [[6, 8, "LOC"]]}, {"text": "w6 w31", "label": [[3, 5, "LOC"]]}]
    (scores,) = bert_recipes.evaluate(trained / "tagger", file=write_rows("rows.jsonl", rows))
    assert scores["recall"] == 0.5
    assert "1 entities of rows.jsonl begin or end inside a word" in capsys.readouterr().err


def test_a_word_in_parts_gets_the_tags_that_it_needs(trained):
    write_conll("rows.conll", [[("w1[w2", "B-PER"), (f"w{n}", "O")] for n in range(3, 9)])
    keys = ["train_file=rows.conll", "eval_file=rows.conll", "max_duration=20ba", "eval_interval=20ba"]
    finetune(trained / "pretrained", *keys, recipe="token-classification")
    assert results("runs/token-classification")["labels"] == ["O", "B-PER", "I-PER"]
    assert [entity["word"] for entity in bert_recipes.predict("runs/token-classification", "w1[w2 w4")] == ["w1[w2"]


def test_numbered_tags_with_stored_names_get_no_notice(trained, capsys):
    import datasets

    tags = datasets.List(datasets.ClassLabel(names=["B-LOC", "O"]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner_tags": tags})
    row = {"tokens": [["w6"] * 9 + ["w3"]], "ner_tags": [[1] * 9 + [0]]}
    datasets.Dataset.from_dict(row, features).to_parquet("rows.parquet")
    assert bert_recipes.evaluate(trained / "tagger", file="rows.parquet")[0]["f1"] == 1
    assert "are numbers" not in capsys.readouterr().err


def test_judged_documents_that_the_corpus_lacks_count_as_missed():
    write_rows("beir/corpus.jsonl", [{"_id": f"d{n}", "text": f"w{n}"} for n in range(3)])
    write_rows("beir/queries.jsonl", [{"_id": f"q{n}", "text": f"w{n}"} for n in range(3)])
    write_lines(Path("beir/qrels/test.tsv"), ["q0\td0\t1", "q1\td1\t1", "q1\tgone\t1", "q2\tlost\t1"])
    (scores,) = bert_recipes.evaluate("bm25", file="beir")
    assert scores["recall_at_10"] == pytest.approx((1 + 0.5 + 0) / 3)
    assert scores["ndcg_at_10"] == pytest.approx((1 + 1 / (1 + 1 / np.log2(3))) / 3)


def test_more_positions_are_the_length_of_an_embedder(trained):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=100, max_position_embeddings=32, **sizes)).save_pretrained("bert")
    restore(str(trained / "pretrained")).tokenizer.pretrained.save_pretrained("bert")
    write_rows("rows.jsonl", [{"query": f"w{n}", "positive": f"w{n + 9}"} for n in range(4)])
    finetune("bert", *BOTH, "max_duration=1ba", "max_seq_len=16", recipe="embedding")
    command("export", "runs/embedding", "short")
    for source in ("short", "runs/embedding"):
        command("adapt", source, "long", "--max_positions", 64, "--overwrite")
        assert json.loads(Path("long/sentence_bert_config.json").read_text())["max_seq_length"] == 64
        assert restore("long").finetuned_length == 64


def test_the_confusion_of_many_classes_lists_only_its_filled_cells():
    assert confusion([*map(str, range(5000))], [7, 4999, 7], [7, 3, 7])["cells"] == [[3, 4999, 1], [7, 7, 2]]
