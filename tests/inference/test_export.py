import ast
import json
import os
import re
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from helpers import ROOT, command, finetune, metrics, predictions, refusal, results, shell, tree, write_csv
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM, BertConfig, BertForMaskedLM
from transformers.dynamic_module_utils import get_imports

from bert_recipes.encoders import mosaic
from bert_recipes.encoders.loading import restore

REFERENCE = ROOT / "tests/model/reference"


def test_exports_work_without_this_package(trained, capsys):
    texts, expected = {"pretrained": "w1 [MASK] w3", "classifier": "w1 w2", "tagger": "w4 w1 w2 w6 w3"}, {}
    for run, text in texts.items():
        command("export", trained / run, run)
        expected[run] = {"text": text, "prediction": predictions(capsys, trained / run, text)[0]}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertForMaskedLM(BertConfig(vocab_size=100, **sizes)).save_pretrained("bert")
    command("export", "bert", "stock")
    expected["embed"] = {
        "text": "w7 w8",
        "prediction": predictions(capsys, "pretrained", "w7 w8", "--task", "embed")[0],
    }
    Path("expected.json").write_text(json.dumps(expected))
    python, script = os.environ.get("OTHER_PYTHON", sys.executable), Path(__file__).with_name("use_export.py")
    env = {"HF_MODULES_CACHE": str(Path("modules").absolute()), "HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = f"{sys.prefix}/embeddings" if python == sys.executable else ""
    done = shell(python, script, ".", env=env)
    assert "takes the exports" in done.stdout


def test_a_published_folder_exports_with_the_originals_logits(capsys):
    command("export", REFERENCE, "out")
    assert "has no tokenizer" in capsys.readouterr().err
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "mosaic_bert"
    expected = load_file(REFERENCE / "expected.safetensors")
    inputs = {name: expected[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    logits = AutoModelForMaskedLM.from_pretrained("out", trust_remote_code=True)(**inputs).logits
    torch.testing.assert_close(logits * inputs["attention_mask"][..., None], expected["logits"], atol=1e-5, rtol=1e-4)


def test_the_joined_code_needs_only_torch_and_defines_each_name_once():
    for name, text in mosaic.model_code().items():
        Path(name).write_text(text)
        assert {*get_imports(name)} - sys.stdlib_module_names <= {"torch", "transformers"}
        nodes = [node.targets[0] if isinstance(node, ast.Assign) else node for node in ast.parse(text).body]
        names = [found for node in nodes if (found := getattr(node, "name", getattr(node, "id", None)))]
        assert len(names) == len({*names})


@pytest.mark.parametrize("run", ["pretrained", "classifier", "tagger"])
def test_the_onnx_graph_takes_any_batch_length_and_padding(trained, run):
    command("export", trained / run, "out", "--onnx")
    ids = torch.randint(5, 100, (5, 131))
    mask = torch.stack([torch.arange(131) >= start for start in (0, 1, 50, 129, 7)]).long()  # Padded on the left.
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    torch.testing.assert_close(torch.tensor(logits), restore("out").model(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_the_card_has_the_runs_recipe_and_metrics(trained):
    for run, loss in (
        ("pretrained", metrics(trained / "pretrained", "eval_loss")[-1]["eval_loss"]),
        ("classifier", results(trained / "classifier")["loss"]),
    ):
        command("export", trained / run, run)
        card = Path(run, "README.md").read_text()
        assert f"{loss:.4f}" in card
        assert "global_train_batch_size: 8" in card
    command("export", "classifier", "again")
    assert all(tree("again")[name] == tree("classifier")[name] for name in ("README.md", "model.safetensors"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("F.gelu(gate)", "F.relu(gate)", "outputs differ"), ("self.layernorm", "self.norm", "missing keys")],
)
def test_an_export_that_fails_its_check_leaves_nothing(trained, capsys, monkeypatch, old, new, message):
    broken = {name: text.replace(old, new) for name, text in mosaic.model_code().items()}
    monkeypatch.setattr(mosaic, "model_code", lambda: broken)
    monkeypatch.setattr(AutoModelForMaskedLM._model_mapping, "_extra_content", {})  # Version 5 reuses earlier code.
    assert message in refusal(capsys, command, "export", trained / "pretrained", "out")
    assert not Path("out").exists()


def test_only_an_earlier_export_is_replaced_and_only_when_asked(trained, capsys):
    assert "no earlier export" in refusal(capsys, command, "export", REFERENCE, trained / "tagger", "--overwrite")
    command("export", trained / "tagger", "out")
    assert "--overwrite" in refusal(capsys, command, "export", REFERENCE, "out")
    command("export", REFERENCE, "out", "--overwrite")
    assert restore("out").tokenizer is None
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "Upgrade" in refusal(capsys, command, "predict", "out", "w1")


def test_overwriting_removes_only_what_the_earlier_export_wrote(trained, capsys):
    command("export", trained / "tagger", "out", "--onnx")
    theirs = dict.fromkeys(["model_v1_backup.safetensors", "tokenizer_notes.json", "extras.safetensors"], b"mine")
    for name, content in theirs.items():
        Path("out", name).write_bytes(content)
    command("export", trained / "classifier", "out", "--overwrite")
    command("export", trained / "classifier", "fresh")
    assert tree("out") == tree("fresh") | theirs
    Path("out/model.onnx").write_text("mine")
    before = tree("out")
    assert "model.onnx is no file of the earlier export" in refusal(
        capsys, command, "export", trained / "tagger", "out", "--overwrite", "--onnx"
    )
    assert tree("out") == before


def test_an_export_without_a_list_of_files_is_replaced_by_their_usual_names():
    shutil.copytree(ROOT / "tests/release/ab7c6ac/files/export", "out")
    Path("out/model_v1_backup.safetensors").write_text("mine")
    command("export", REFERENCE, "out", "--overwrite")
    command("export", REFERENCE, "fresh")
    assert tree("out") == tree("fresh") | {"model_v1_backup.safetensors": b"mine"}


def test_labels_stay_text_in_the_card(trained):
    labels = ["<img src=x onerror=alert(1)>", "[a](http://example.invalid)", "__label__pos__"]
    write_csv("a.csv", [("w1 w2", label) for label in labels] * 3)
    finetune(trained / "pretrained", "train_file=a.csv", "eval_file=a.csv", "max_duration=1ba")
    command("export", "runs/classification", "out")
    prose = re.sub(r"```.*?```|`[^`]*`", "", Path("out/README.md").read_text(), flags=re.DOTALL)
    assert all(f"`{label}`" in Path("out/README.md").read_text() and label not in prose for label in labels)


def test_sharded_weights_with_googles_names_export_as_a_stock_class(tokenizer_dir):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertForMaskedLM(BertConfig(vocab_size=100, **sizes)).eval()
    weights = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in model.state_dict().items()}
    model.save_pretrained("old", state_dict=weights, max_shard_size=9000, safe_serialization=False)
    command("export", "old", "out", "--tokenizer", tokenizer_dir, "--onnx")
    ids = torch.tensor([[2, 9, 4, 3]])
    assert torch.equal(AutoModelForMaskedLM.from_pretrained("out")(ids).logits, model(ids).logits)
