"""Pairs from documents, mined negatives, Matryoshka's loss, the reranker, and BM25 beside them."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    NO_DROPOUT,
    WORDS,
    assert_same_run,
    command,
    finetune,
    metrics,
    refusal,
    results,
    write_csv,
    write_lines,
)
from tasks.cases import pairs, write_rows
from tasks.test_embedding import write_beir
from torch.nn import functional as F

import bert_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.tasks.search.data import Example, as_retrieval
from bert_recipes.tasks.search.documents import holds_documents, inverse_cloze, made_pairs, read_passages, word_run
from bert_recipes.tasks.search.mining import mine
from bert_recipes.training.resolve import resolve

ONE_STEP = ["max_duration=1ba", *NO_DROPOUT]


def documents(count):
    rng = random.Random(0)
    return [" ".join(rng.sample(WORDS[:90], 9)) for _ in range(count)]


@pytest.fixture
def published(tokenizer_dir):
    """A reranker with one output, as the hub has them."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=100, initializer_range=0.3, num_labels=1, **sizes)
    shutil.copytree(tokenizer_dir, "published")
    transformers.BertForSequenceClassification(config).save_pretrained("published")
    return "published"


def test_documents_are_told_from_pairs():
    write_lines(Path("folder/a.txt"), ["one text", "another"])
    write_lines(Path("pairs.txt"), ["a query\tits passage", "another\tand its own"])
    rows = {"ids": {"id": 1}, "titled": {"title": "b"}, "unusual": {"reply": "b"}}
    for name, more in rows.items():
        write_rows(f"{name}.jsonl", [{"text": "a", **more}])
    names = ["folder", "folder/a.txt", "ids.jsonl", "titled.jsonl", "unusual.jsonl", "pairs.txt"]
    assert [holds_documents(LabelledOptions(train_file=name)) for name in names] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "sentence", ["The ferry number {} leaves the harbour\nat noon today. ", "第{}号渡船今天中午离开港口前往对岸。"]
)
def test_passages_are_whole_sentences_and_each_query_is_a_part_of_its_own(sentence):
    write_rows("in.jsonl", [{"text": "".join(map(sentence.format, range(40)))}])
    passages = read_passages(LabelledOptions(train_file="in.jsonl"), 64, Path("runs"))
    assert sum(passage.count(sentence[:1]) for passage in passages) == 40
    assert all(passage.endswith(sentence.strip()[-1]) and len(passage.encode()) <= 192 for passage in passages)
    for pair in made_pairs(passages, 3, word_run):
        letters = iter(pair.positive)
        assert pair.query and all(letter in letters for letter in pair.query)
    clozes = made_pairs(passages, 3, inverse_cloze)
    assert all(pair.query.startswith(sentence[:1]) and pair.query.endswith(sentence.strip()[-1]) for pair in clozes[:9])
    assert 0 < sum(pair.query in pair.positive for pair in clozes) < len(clozes) / 3


def test_documents_alone_teach_a_model_to_find_them(trained):
    texts = documents(200)
    write_lines(Path("documents/a.txt"), texts)
    write_rows("dev.jsonl", [{"query": " ".join(text.split()[1::3]), "positive": text} for text in texts[:60]])
    _, before = bert_recipes.evaluate(["bm25", trained / "pretrained"], file="dev.jsonl")
    keys = ["train_file=documents", "eval_file=dev.jsonl", "max_duration=40ba", "global_train_batch_size=32"]
    finetune(trained / "pretrained", *keys, "eval_interval=0ba", recipe="embedding")
    after = results("runs/embedding")
    assert before["ndcg_at_10"] + 0.05 < after["ndcg_at_10"]
    assert after["baselines"]["bm25"]["ndcg_at_10"] > 0.9


def test_the_margin_keeps_likely_answers_and_copies_out_of_the_negatives():
    texts = ["red fox den", "RED fox  den", "red fox hole", "red bird nest", "blue whale pod"]
    data = as_retrieval("", [Example("red fox", texts[0], [])], texts)
    assert mine(data, "bm25", 9, 0.05, "cpu") == [[3, 4]]
    assert mine(data, "bm25", 2, None, "cpu") == [[2, 3]]


def test_a_models_negatives_are_its_nearest_and_a_resume_does_not_mine_again(trained, monkeypatch):
    rows = pairs(24)
    write_rows("train.jsonl", rows)
    write_beir()
    source = trained / "pretrained"
    keys = ["train_file=train.jsonl", "eval_file=beir", f"task.negatives_from={source}", "task.margin=null"]
    keys += ["max_duration=2ba", "eval_interval=0ba"]
    finetune(source, *keys, "save_folder=whole", recipe="embedding")
    finetune(source, *keys, "save_folder=run", "stop_at=1ba", recipe="embedding")
    monkeypatch.setattr("bert_recipes.tasks.search.task.mine", None)
    finetune(source, *keys, "save_folder=run", recipe="embedding")
    assert_same_run("whole", "run", slice(-1, None))
    queries, positives = (
        F.normalize(torch.tensor(bert_recipes.predict(source, [row[key] for row in rows], task="embed")))
        for key in ("query", "positive")
    )
    nearest = (queries @ positives.T).fill_diagonal_(-1).argmax(1, keepdim=True).tolist()
    assert [*json.loads(Path("run/rankings.json").read_text())["rankings"].values()] == [nearest]


def test_matryoshkas_loss_is_the_mean_over_the_vectors_starts(trained, capsys):
    rows = pairs(8)
    write_rows("train.jsonl", rows)
    write_beir()
    keys = ["train_file=train.jsonl", "eval_file=beir", *ONE_STEP]
    finetune(trained / "pretrained", *keys, "task.matryoshka_dims=[4]", recipe="embedding")
    sides = [
        torch.tensor(bert_recipes.predict(trained / "pretrained", [row[key] for row in rows], task="embed"))
        for key in ("query", "positive")
    ]
    cosines = (F.normalize(sides[0][:, :width]) @ F.normalize(sides[1][:, :width]).T for width in (4, None))
    wanted = np.mean([F.cross_entropy(20 * own, torch.arange(8)) for own in cosines])
    assert metrics("runs/embedding")[0]["loss"] == pytest.approx(wanted, rel=1e-4)
    for key, message in (("matryoshka_dims=[9999]", "goes beyond"), ("margin=0.2", "no negatives are mined")):
        assert message in refusal(
            capsys, finetune, "runs/embedding", *keys, f"task.{key}", "save_folder=b", recipe="embedding"
        )


def test_a_passage_prompt_serves_documents_and_the_export_says_so(trained, capsys):
    write_rows("train.jsonl", pairs(12))
    finetune(trained / "pretrained", "train_file=train.jsonl", *ONE_STEP, recipe="embedding")
    command("export", "runs/embedding", "plain")
    shutil.copytree("plain", "prompted")
    Path("prompted/config_sentence_transformers.json").write_text('{"prompts": {"query": "w5 ", "passage": "w6 "}}')
    assert bert_recipes.predict("prompted", "w1", role="document") == bert_recipes.predict("plain", "w6 w1")
    capsys.readouterr()
    assert bert_recipes.predict("prompted", "w1") == bert_recipes.predict("plain", "w1")
    assert "Pass --role query" in capsys.readouterr().err
    command("export", "prompted", "again")
    assert json.loads(Path("again/config_sentence_transformers.json").read_text())["prompts"]["document"] == "w6 "
    assert "--role has no effect" in refusal(capsys, command, "predict", trained / "tagger", "w1", "--role", "query")


def scores_by(model, query, texts):
    return torch.tensor([result["score"] for result in bert_recipes.predict(model, [(query, text) for text in texts])])


def test_a_published_rerankers_head_is_kept_and_graded_rows_are_ranked_within_their_query(published):
    rows = [("w1", "w30", 2), ("w1", "w31 w4", 1), ("w1", "w32", 0), ("w2", "w33", 1), ("w2", "w30", 0)]
    write_csv("train.csv", rows, ("query", "passage", "label"))
    write_beir()
    finetune(published, "train_file=train.csv", "eval_file=beir", *ONE_STEP, recipe="reranking")
    lists = [("w1", ["w30", "w31 w4", "w32"]), ("w1", ["w31 w4", "w32"]), ("w2", ["w33", "w30"])]
    wanted = np.mean([-scores_by(published, query, texts).log_softmax(0)[0] for query, texts in lists])
    assert metrics("runs/reranking")[0]["loss"] == pytest.approx(wanted, rel=1e-4)
    plan = resolve(
        load_recipe("reranking", [f"load_path={published}", "train_file=train.csv", "eval_file=beir", "run_name=b"])
    )
    assert plan.recipe.optimizer.lr == 5e-4


def test_a_reranker_is_scored_on_the_first_stages_results_beside_bm25(published, trained, capsys):
    texts = ["w1 w2 w3", "w1 w2 w9 w9", "w1 w8 w8 w8", "w50", "w51"]
    write_rows("beir/corpus.jsonl", [{"_id": str(number), "text": text} for number, text in enumerate(texts)])
    write_rows("beir/queries.jsonl", [{"_id": "q", "text": "w1 w2 w3"}])
    write_lines(Path("beir/qrels/test.tsv"), ["q\t2\t1"])
    rank = int((scores_by(published, "w1 w2 w3", texts[:3]) >= scores_by(published, "w1 w2 w3", texts[:3])[2]).sum())
    bm25, reranked = bert_recipes.evaluate(["bm25", published], file="beir", depth=3)
    assert (bm25["mrr_at_10"], reranked["mrr_at_10"]) == pytest.approx((1 / 3, 1 / rank))
    assert reranked["baselines"]["bm25"]["mrr_at_10"] == pytest.approx(1 / 3)
    assert reranked["differences"]["mrr_at_10"]["difference"] == pytest.approx(1 / rank - 1 / 3)
    assert bert_recipes.evaluate(published, file="beir", depth=2)[0]["mrr_at_10"] == 0
    embedder, reranked = bert_recipes.evaluate(
        [trained / "pretrained", published], file="beir", first_stage=trained / "pretrained"
    )
    assert reranked["baselines"]["first_stage"]["mrr_at_10"] == pytest.approx(embedder["mrr_at_10"])
    for arguments, message in (
        (["bm25", "--file", "beir", "--depth", 3], "--depth is for rerankers"),
        ([published, "--file", "beir", "--first_stage", published], "is no embedder"),
        (["bm25", "--text", "beir"], "only ranks documents"),
    ):
        assert message in refusal(capsys, command, "evaluate", *arguments)


def test_a_reranker_learns_what_bm25_cannot_see(trained):
    """A page with `w31` repeats the query, and is never the answer."""
    rows = [{"query": word, "positive": f"{word} w30", "neg": f"{word} {word} w31"} for word in WORDS[40:80]]
    write_rows("train.jsonl", rows[:39])
    write_rows("dev.jsonl", rows[39:])
    keys = ["train_file=train.jsonl", "eval_file=dev.jsonl", "max_duration=20ba", "eval_interval=0ba"]
    finetune(trained / "pretrained", *keys, recipe="reranking")
    found = results("runs/reranking")
    assert found["baselines"]["bm25"]["ndcg_at_10"] < 0.7 < 0.9 < found["ndcg_at_10"]


def test_a_beir_split_gives_its_pairs_and_its_corpus_gives_negatives(trained, capsys):
    write_beir()
    lines = Path("beir/qrels/test.tsv").read_text().splitlines()
    write_lines(Path("beir/qrels/train.tsv"), lines[:21])
    write_lines(Path("beir/qrels/test.tsv"), lines[21:-1])
    keys = ["train_file=beir/qrels/train.tsv", "eval_file=beir", "task.negatives=2", "task.margin=null", *ONE_STEP]
    finetune(trained / "pretrained", *keys, recipe="embedding")
    assert "negatives: 20 from bm25, for 10 queries and among 45 documents" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.txt", "Anna lives in Oslo now, and works at the harbour there every day."),
        ("a.txt", "\tAnna lives in Oslo."),
        ("corpus.jsonl", '{"_id": "1", "title": "", "text": "Anna lives in Oslo."}'),
    ],
)
def test_commas_indents_and_empty_titles_make_no_pairs(name, line):
    assert holds_documents(LabelledOptions(train_file=str(write_lines(Path(name), [line] * 3))))


def test_judged_pairs_are_ranked_beside_bm25(published, trained):
    write_csv("rows.csv", [("w1", "w1 w2", 0), ("w1", "w3", 1)], ("query", "passage", "label"))
    found = bert_recipes.evaluate(["bm25", published, trained / "pretrained"], file="rows.csv")
    assert [own["recall_at_10"] for own in found] == [1, 1, 1]
    assert found[0]["mrr_at_10"] == 0.5
