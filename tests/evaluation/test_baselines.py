"""The baselines of fine-tuning runs and of `evaluate --file`."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import command, finetune, labelled_rows, results, write_csv
from tasks.cases import write_rows

from bert_recipes.evaluation.baselines.features import TfIdf, text_features, word_features
from bert_recipes.evaluation.baselines.labels import fit_linear, majority
from bert_recipes.evaluation.baselines.lexical import BM25, answers_by_overlap, leads, tf_idf_cosines
from bert_recipes.labelled.labels import Labels

HAN = [chr(code) for code in range(0x4E00, 0x4E40)]


def test_classes_in_a_script_without_spaces_also_from_a_sample():
    rng = random.Random(0)
    answers = np.array([number % 10 == 0 for number in range(400)], np.int64)
    rows = [["".join([*rng.choices(HAN, k=4), ("很好", "很差")[own], *rng.choices(HAN, k=4)])] for own in answers]
    labels = Labels("single_label", ["good", "bad"], answers[:300])
    model = fit_linear(rows[:300], labels, most_characters=1500)
    assert model.row_count == 150
    assert model.predict(rows[300:], ["good", "bad"]).tolist() == answers[300:].tolist()
    assert model.predict(rows[300:], ["other", "bad", "good"]).tolist() == (2 - answers[300:]).tolist()
    assert majority(labels, ["bad", "good"], 2).tolist() == [1, 1]


def test_several_labels_and_a_number():
    rng = random.Random(0)
    bags = [rng.sample(["red", "big", "old", "wet", "sad", "new"], 3) for _ in range(120)]
    rows, flags = [[" ".join(bag)] for bag in bags], np.array([["red" in b, "big" in b] for b in bags], np.float32)
    model = fit_linear(rows[:100], Labels("multi_label", ["r", "b"], flags[:100]))
    assert (model.predict(rows[100:], ["r", "b"]) == flags[100:]).all()
    numbers = 1000 + flags @ np.array([[3], [1]], np.float32)
    labels = Labels("regression", ["score"], numbers[:100])
    assert fit_linear(rows[:100], labels).predict(rows[100:], ["score"]) == pytest.approx(numbers[100:], abs=0.7)
    assert majority(labels, ["score"], 1) == pytest.approx(numbers[:100].mean())


def test_pairs_are_judged_by_what_they_share_also_in_new_words():
    rng = random.Random(0)
    texts = [" ".join("".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(3)) for _ in range(101)]
    rows, answers = [[texts[n], texts[n + n % 2]] for n in range(100)], np.arange(100) % 2
    model = fit_linear(rows[:80], Labels("single_label", ["same", "other"], answers[:80]))
    assert model.predict(rows[80:], ["same", "other"]).tolist() == answers[80:].tolist()


def test_new_names_are_tagged_by_their_capitals_and_neighbours():
    rng = random.Random(0)
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    rows, tags = [], []
    for number in range(60):
        one, other = ("".join(rng.choices("abcdefgh", k=5)).title() for _ in range(2))
        rows.append([["ask", one, other, "now"] if number % 2 else ["go", "to", one]])
        tags += [0, 1, 2, 0] if number % 2 else [0, 0, 3]
    model = fit_linear([[[]], *rows[:50]], Labels("tagging", names, np.array(tags[:175]), are_entities=True))
    assert model.predict([*rows[50:], [[]]], names).tolist() == tags[175:]


def test_bm25_is_lucenes():
    scores = BM25(["Cat, cat and dog.", "dog", "我喜欢北京"]).scores(["cat dog", "北京", "?"])
    length = 0.25 + 0.75 * 4 / (8 / 3)
    expected = math.log(1 + 2.5 / 1.5) * 2 / (2 + 1.2 * length) + math.log(1 + 1.5 / 2.5) / (1 + 1.2 * length)
    assert scores[0, 0] == pytest.approx(expected)
    assert (scores > 0).tolist() == [[True, True, False], [False, False, True], [False] * 3]


def test_the_other_baselines_that_match_words():
    same, near, far = tf_idf_cosines(["a cat", "the cats", "dog"], ["A  cat", "a cat", ""])
    assert same == pytest.approx(1)
    assert 1 > near > far
    context = "It rains a lot. The book was written by Anne Marie van Dam. It is long."
    assert "Anne Marie" in answers_by_overlap(["By whom was the book written?", "Why?"], [context, "..."])[0]
    assert leads(["One, two three four.", ""], ["a b", "c d"]) == ["One, two", ""]


def evaluated(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def test_a_run_and_evaluate_give_the_same_baselines(trained, capsys, monkeypatch):
    for name, count, seed in (("train", 40, 0), ("dev", 30, 1), ("test", 31, 2)):
        write_csv(f"{name}.csv", labelled_rows(count, seed))
    keys = ["train_file=train.csv", "eval_file=[dev.csv,test.csv]", "test_file=test.csv", "optimizer.lr=1e-9"]
    finetune(trained / "pretrained", *keys, "max_duration=1ba", "save_folder=run")
    found = results("run")
    assert "The model is worse than a linear model, beyond the noise: macro_f1" in capsys.readouterr().out
    for scores in (found, found["test"]):
        assert scores["baselines"]["linear"]["macro_f1"] == 1
        assert scores["against_baselines"]["linear"]["difference"] == pytest.approx(scores["macro_f1"] - 1)
        assert scores["against_baselines"]["linear"]["verdict"] == "worse"
    assert found["baselines"]["majority"]["accuracy_2"] == found["test"]["baselines"]["majority"]["accuracy"]

    command("export", "run", "export", "--allow_collapsed")
    assert list(evaluated(capsys, "export", "--file", "test.csv")["baselines"]) == ["majority"]
    stated = evaluated(capsys, "export", "--file", "test.csv", "--train_file", "train.csv")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    own = evaluated(capsys, "../run", "--file", "../test.csv")
    assert own["baselines"] == stated["baselines"] == found["test"]["baselines"]
    shutil.copy("../dev.csv", "../train.csv")
    assert "linear" not in evaluated(capsys, "../run", "--file", "../test.csv")["baselines"]


def test_a_tagger_beats_the_commonest_tag(trained, capsys):
    found = results(trained / "tagger")
    assert (found["baselines"]["majority"]["f1"], found["baselines"]["linear"]["f1"]) == (0, 1)
    command("evaluate", trained / "tagger", "--file", trained / "dev.conll")
    assert "The model beats a constant answer, beyond the noise: f1" in capsys.readouterr().out


def test_an_embedding_model_is_shown_beside_bm25(trained):
    write_rows("pairs.jsonl", [{"query": f"w{n}", "positive": f"w{n} w{n + 40}"} for n in range(40)])
    finetune(
        trained / "pretrained", "train_file=pairs.jsonl", "max_duration=1ba", "save_folder=run", recipe="embedding"
    )
    assert results("run")["baselines"] == {"bm25": {"ndcg_at_10": 1, "recall_at_10": 1, "mrr_at_10": 1}}


def test_the_features_of_stored_linear_models_stay_as_they_are():
    """Another value here needs a new version of the linear export's format."""
    text = "Blåbær, 中文 og ÆØÅ 12!"
    of_text, of_words = text_features(TfIdf.of([text, "og så"]), [[text]]), word_features([text.split()])
    assert (int(of_text.columns.sum()), int(of_words.columns.sum())) == (182267520254675, 89812631176122)
    assert of_text.values.sum() == pytest.approx(13.69066)
