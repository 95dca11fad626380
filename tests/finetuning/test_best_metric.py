"""Which evaluation is the best by default."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, finetune, labelled_rows, results, tagged_sentences, write_conll, write_csv
from release import record


def test_entities_go_by_their_f1_and_classes_by_macro_f1(trained):
    assert [results(trained / run)["best_metric"] for run in ("tagger", "classifier")] == ["f1", "macro_f1"]


@pytest.mark.parametrize("kind", ["label sets", "word tags"])
def test_so_do_label_sets_and_word_tags_also_after_a_resume(trained, kind):
    if kind == "label sets":
        file = write_csv("a.csv", [(text, str(["any", label])) for text, label in labelled_rows(16)])
    else:
        tagged = [[(word, "NOUN" if tag == "O" else "VERB") for word, tag in row] for row in tagged_sentences(16)]
        file = write_conll("a.conll", tagged)
    run = [trained / "pretrained", f"train_file={file}", f"eval_file={file}", "max_duration=2ba", "save_folder=run"]
    for stop in ("1ba", "null"):
        finetune(*run, f"stop_at={stop}", recipe="classification" if kind == "label sets" else "token-classification")
        assert results("run")["best_metric"] == "macro_f1"


def test_a_stored_run_goes_on_by_accuracy_through_further_resumes():
    shutil.copytree(ROOT / "tests/release/6c9e282/files", Path.cwd(), symlinks=True, dirs_exist_ok=True)
    for epochs in (3, 4):
        record.run("tuned", f"max_duration={epochs}ep")
        assert (results("tuned")["best_metric"], results("tuned")["last"]["step"]) == ("accuracy", 3 * epochs)
