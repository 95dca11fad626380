import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, command, predictions, refusal, write_lines


def test_a_hub_id_embeds(capsys):
    texts = ["A dog runs.", "A puppy is running.", "Interest rates fell."]
    vectors = torch.tensor(predictions(capsys, "sentence-transformers/all-MiniLM-L6-v2", *texts))
    near, far = torch.cosine_similarity(vectors[:1], vectors[1:])
    assert near > 0.6 > 0.2 > far


def test_batching_changes_no_result(trained, capsys, monkeypatch):
    texts = ["w1 [MASK]", "w1 w2 w3 w4 w5 [MASK] w7", "[MASK] w9 w9"]
    alone = [predictions(capsys, trained / "pretrained", text, "--task", "embed")[0] for text in texts]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(texts)))
    for file in (write_lines(Path("a.txt"), texts), "-"):
        together = predictions(capsys, trained / "pretrained", "--file", file, "--task", "embed")
        assert [pytest.approx(vector, abs=1e-5) for vector in alone] == together


def test_each_mask_gets_its_candidates_in_a_table(trained, capsys):
    (masks,) = predictions(capsys, trained / "pretrained", "[MASK] w2 [MASK]", "--top_k", 2)
    assert masks[1][0]["sequence"] == f"[MASK] w2 {masks[1][0]['token_str']}"
    command("predict", trained / "pretrained", "--top_k", 2, "[MASK] w2 [MASK]")
    rows = [line.split()[-3:] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [[str(n), entry["token_str"], f"{entry['score']:.4f}"] for n in (1, 2) for entry in masks[n - 1]]


def test_a_later_phase_is_not_passed_over_in_silence(trained, capsys):
    for folder in ("run", "run/phase2-512"):
        shutil.copytree(trained / "pretrained", folder)
    command("predict", "run", "[MASK]")
    assert "For a later one, name run/phase2-512." in capsys.readouterr().err
    command("predict", "run/phase2-512", "[MASK]")
    assert capsys.readouterr().err == ""


def test_a_cut_input_is_told_of(trained, capsys):
    command("predict", trained / "classifier", "w1 " * 9000)
    assert "1 input(s) were cut to 8,192 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        ("pretrained", ["[MASK]", "w1"], "Input 2 has no [MASK]"),
        ("pretrained", ["w1 " * 9 + "[MASK]", "--max_seq_len", 8], "beyond 8 tokens"),
        ("pretrained", ["w1", "--task", "classify"], "It can fill-mask or embed"),
        ("classifier", ["w1", "--pair", "w2"], "one text, not a pair, since the model was trained"),
        ("classifier", [], "either texts"),
        ("classifier", ["--file", "none.csv"], "none.csv is no file"),
        ("tagger", ["w1", "--top_k", 2], "no effect"),
        (ROOT / "tests/model/reference", ["w1"], "has no tokenizer"),
    ],
)
def test_a_mistake_is_named(trained, capsys, run, arguments, message):
    assert message in refusal(capsys, command, "predict", trained / run, *arguments)


def test_predicting_and_serving_import_nothing_that_only_training_needs(trained):
    code = (
        "import sys, bert_recipes, bert_recipes.inference.serving.server; bert_recipes.predict(sys.argv[1], ['w1']); "
        "print('found:', *{'composer', 'streaming', 'torchmetrics'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", code, trained / "classifier"], text=True)
    assert output.splitlines()[-1] == "found:"
