import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    NO_DROPOUT,
    command,
    finetune,
    metrics,
    moments,
    predictions,
    refusal,
    results,
    shell,
    tree,
    write_csv,
    write_lines,
)
from tasks.cases import pairs, write_rows
from transformers import BertConfig, BertModel

import bert_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.tasks.search.data import PAIRS, examples_of
from bert_recipes.tasks.search.ranking import scores_of as ranked_scores
from bert_recipes.training.building import build_objective
from bert_recipes.training.resolve import resolve

RUN = "runs/embedding"
TEXTS = ["w1", "w2 w3 w4 w5 w6 w7 w8", "w30 w61"]


def embed(source, *overrides):
    finetune(source, "train_file=train.jsonl", *overrides, recipe="embedding")


def triplets(count):
    return [{**row, "negative": f"w90 w{number}"} for number, row in enumerate(pairs(count))]


def write_beir():
    """Returns its queries, its documents, and each query's relevant ones."""
    rows = pairs(45, seed=2)
    corpus = {f"d{number}": row["positive"] for number, row in enumerate(rows)}
    queries = {f"q{number}": row["query"] for number, row in enumerate(rows[:30])}
    relevant = {f"q{number}": [f"d{own}" for own in range(number, 45, 30)] for number in range(30)}
    titled = [(name, *text.split(" ", 1)) for name, text in corpus.items()]
    write_rows("beir/corpus.jsonl", [{"_id": name, "title": title, "text": text} for name, title, text in titled])
    write_rows("beir/queries.jsonl", [{"_id": name, "text": text} for name, text in {**queries, "x": "w1"}.items()])
    lines = [f"{query}\t{document}\t1" for query, documents in relevant.items() for document in documents]
    write_lines(Path("beir/qrels/test.tsv"), ["query-id\tcorpus-id\tscore", *lines, "q0\td1\t0"])
    return {"queries": queries, "corpus": corpus, "relevant": relevant}


def scores_of(capsys, model, file):
    capsys.readouterr()
    command("evaluate", model, "--file", file, "--json")
    return json.loads(capsys.readouterr().out)


def test_vectors_loss_and_scores_are_those_of_sentence_transformers(trained, tokenizer_dir, capsys):
    beir = write_beir()
    write_rows("train.jsonl", pairs(120))
    keys = ["task.pooling=max", "task.query_prompt=w5: ", "task.document_prompt=w6 ", "allow_unknown=true"]
    embed(trained / "pretrained", "eval_file=beir", "max_duration=15ba", "eval_interval=0ba", *keys)
    keys = ["train_file=train.jsonl", "max_duration=10ba", "max_seq_len=8", "task.margin=null"]
    finetune(trained / "pretrained", *keys, recipe="reranking")
    command("export", "runs/reranking", "reranker")
    command("export", RUN, "tuned")
    shutil.copytree(tokenizer_dir, "bare")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=100, initializer_range=0.3, **sizes)).save_pretrained("bare")
    poolings = {"dense": ["max", "cls"], "others": ["mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]}
    given = {
        "poolings": poolings,
        "texts": TEXTS,
        "triplets": triplets(8),
        "pairs": [["w1 w2", text] for text in TEXTS],
    }
    Path("given.json").write_text(json.dumps(given | beir))
    env = {"PYTHONPATH": f"{sys.prefix}/embeddings", "HF_MODULES_CACHE": "modules", "HF_HUB_OFFLINE": "1"}
    shell(sys.executable, Path(__file__).with_name("use_embeddings.py"), env=env)
    theirs = json.loads(Path("made.json").read_text())

    scores = [result["score"] for result in bert_recipes.predict("runs/reranking", given["pairs"])]
    np.testing.assert_allclose(scores, theirs["reranker"], atol=2e-5)
    assert json.loads(Path("tuned/config_sentence_transformers.json").read_text())["prompts"]["query"] == "w5: "
    command("export", "dense", "dense-again")
    command("export", "others", "others-int8", "--onnx", "--int8")
    for source, name in (
        (RUN, "tuned"),
        ("tuned", "tuned"),
        ("dense", "dense"),
        ("dense-again", "dense"),
        ("others", "others"),
        ("others-int8", "others"),  # It is too narrow for any matrix to be rounded.
    ):
        np.testing.assert_allclose(predictions(capsys, source, *TEXTS), theirs[name], atol=2e-5, err_msg=source)
        for role in ("query", "document"):
            ours = bert_recipes.predict(source, TEXTS, role=role)
            np.testing.assert_allclose(ours, theirs[f"{name} {role}"], atol=2e-5, err_msg=f"{source} {role}")
    for name in ("ndcg", "recall", "mrr"):
        assert results(RUN)[f"{name}_at_10"] == pytest.approx(theirs["scores"][f"cosine_{name}@10"])
    write_rows("train.jsonl", triplets(8))
    embed(
        "tuned",
        "eval_file=beir",
        "max_duration=1ba",
        *NO_DROPOUT,
        "save_folder=again",
        "allow_unknown=true",
        "device_train_microbatch_size=1",
    )
    assert metrics("again")[0]["loss"] == pytest.approx(theirs["loss"], rel=1e-4)

    # A folder's own dense layer is trained on from its weights. The first step has a rate of 0.
    embed("dense", "eval_file=beir", "max_duration=1ba", "max_seq_len=6", "save_folder=with-dense")
    command("export", "with-dense", "dense-tuned")
    assert moments("with-dense")["sentence.layers.0.linear.weight"].any()
    np.testing.assert_allclose(predictions(capsys, "dense-tuned", *TEXTS), theirs["dense"], atol=2e-5)


def test_training_raises_the_score(trained, capsys):
    write_beir()
    write_rows("train.jsonl", pairs(300))
    embed(
        trained / "pretrained", "eval_file=beir", "max_duration=60ba", "eval_interval=0ba", "global_train_batch_size=30"
    )
    assert scores_of(capsys, trained / "pretrained", "beir")["ndcg_at_10"] < 0.3 < 0.8 < results(RUN)["ndcg_at_10"]


def test_with_dropout_the_cached_gradient_is_that_of_one_pass(trained):
    write_rows("train.jsonl", triplets(12))
    run = [f"load_path={trained}/pretrained", "train_file=train.jsonl", "global_train_batch_size=8", "device=cpu"]
    setup = resolve(load_recipe("embedding", [*run, "model.model_config.hidden_dropout_prob=0.3"]))
    objective = build_objective(setup).objective
    batch, parameters = next(iter(setup.train_loader)), [*objective.trained_parameters().values()]
    parts = objective.split(batch, 1)
    torch.manual_seed(0)
    for part in parts:
        (objective(part) * part.target_count / batch.target_count).backward()

    torch.manual_seed(0)
    vectors = []
    for part, seed in zip(parts, torch.randint(2**62, (len(parts),)).tolist(), strict=True):
        torch.manual_seed(seed)
        vectors.append(objective.vectors(part))
    order = np.argsort(batch.targets)
    queries, positives, negatives = torch.cat(vectors)[order].unflatten(0, (8, 3)).unbind(1)
    loss = torch.nn.functional.cross_entropy(20 * queries @ torch.cat([positives, negatives]).T, torch.arange(8))
    assert len(parts) > 2
    torch.testing.assert_close(
        [own.grad for own in parameters], [*torch.autograd.grad(loss, parameters)], atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize(
    "rows",
    [
        [("w1", "w30 w31"), ("w2", "W30  w31")],  # The tokenizer makes one text of these.
        [("w1", "w30"), ("w1", "w31")],
    ],
)
def test_neither_a_copy_nor_another_positive_of_the_query_is_a_negative(trained, rows):
    write_csv("rows.csv", rows, header=("Anchor", "Positive"))
    embed(trained / "pretrained", "train_file=rows.csv", "eval_file=rows.csv", "max_duration=1ba")
    assert metrics(RUN)[0]["loss"] == 0


def test_graded_judgements_count_by_their_gain():
    ndcg = (1 / math.log2(3) + 3 / 2) / (3 + 1 / math.log2(3))
    assert ranked_scores([0, 1, 2], {1: 1, 2: 3}) == pytest.approx((ndcg, 1, 0.5))


def test_scored_pairs_give_spearman_also_without_a_header(trained, capsys):
    write_rows(
        "train.jsonl",
        [{"query": "w1", "pos": ["w30", "w31"], "neg": ["w5", "w6"]}, {"query": "w2", "pos": ["w7"], "neg": []}],
    )
    scored = [(f"w{n} w1", f"w{n * 7 % 11} w2 w3", n * 0.5) for n in range(9)]
    write_csv("scored.csv", scored, header=None)
    embed(trained / "pretrained", "eval_file=scored.csv", "max_duration=1ba")
    first, second = (np.array(predictions(capsys, RUN, *(row[side] for row in scored))) for side in (0, 1))
    expected = np.corrcoef((first * second).sum(1).argsort().argsort(), range(9))[0, 1]
    assert results(RUN)["spearman"] == pytest.approx(expected)
    assert scores_of(capsys, RUN, "scored.csv")["spearman"] == pytest.approx(expected)
    assert "in '3', and training needs" in refusal(capsys, embed, RUN, "train_file=scored.csv", "save_folder=other")


def test_negatives_are_read_in_any_row_and_form_and_a_label_is_none(trained, capsys):
    write_rows("rows.jsonl", [{"query": "a", "pos": "b"}, {"query": "c", "pos": "d", "neg": ["e", "f"]}])
    write_csv("rows.csv", [("a", "b", "[]"), ("c", "d", "['e', 'f']")], header=("query", "pos", "neg"))
    for name in ("rows.jsonl", "rows.csv"):
        assert [own.negatives for own in examples_of(read_sheet(LabelledOptions(), name, defaults=PAIRS))] == [
            [],
            ["e", "f"],
        ]
    write_rows("train.jsonl", [{"sentence1": "w1", "sentence2": f"w{n}", "label": "contradiction"} for n in range(9)])
    assert "has 'contradiction' in 'label'" in refusal(capsys, embed, trained / "pretrained")


def test_a_query_that_is_in_the_corpus_does_not_find_itself(trained, capsys):
    write_rows("beir/corpus.jsonl", [{"_id": "a", "text": "w1 w2"}, {"_id": "b", "text": "w3"}])
    write_rows("beir/queries.jsonl", [{"_id": "a", "text": "w1 w2"}])
    write_lines(Path("beir/qrels/test.tsv"), ["a\tb\t1", "a\tgone\t1"])
    assert scores_of(capsys, trained / "pretrained", "beir")["mrr_at_10"] == 1


def test_mistakes_in_a_beir_folder_and_in_modules_are_named(trained, capsys):
    write_beir()
    write_rows("train.jsonl", pairs(9))
    embed(trained / "pretrained", "eval_file=beir", "max_duration=1ba")
    command("export", RUN, "model")
    command("export", trained / "pretrained", "plain")
    shutil.copytree("model", "replaced")
    command("export", trained / "pretrained", "replaced", "--overwrite")
    assert tree("replaced") == tree("plain")
    write_lines(Path("beir/qrels/dev.tsv"), ["q1\tnone\t1"])
    assert "Name one: beir/qrels/dev.tsv or" in refusal(capsys, command, "evaluate", "model", "--file", "beir")
    assert "dev.tsv, line 1," in refusal(capsys, command, "evaluate", "model", "--file", "beir/qrels/dev.tsv")
    modules = Path("model/modules.json")
    modules.write_text(modules.read_text().replace("sentence_transformers.models.Normalize", "evil.Normalize"))
    assert "evil.Normalize" in refusal(capsys, command, "predict", "model", "w1")
