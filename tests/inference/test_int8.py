"""`export --onnx --int8`, and running its graph without torch."""

import json
import re
import shutil
import sys
from pathlib import Path

import httpx
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from helpers import WORDS, command, make_documents, predictions, refusal, results, shell, started, write_lines
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import load_file, save_file

import bert_recipes
from bert_recipes.encoders.sentence import SentenceHead, Settings
from bert_recipes.inference.quantization import in_int8

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
TEXTS = ["w1 w2", " ".join(WORDS[:40]), "w3 [MASK] w5 w6 w7"]
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None); from bert_recipes.cli.main import main; main()"
)


def published(tokenizer_dir, head, **settings):
    """Writes a model that is wide enough to be quantized."""
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=100, initializer_range=0.08, **SIZES, **settings)
    shutil.copytree(tokenizer_dir, "source")
    getattr(transformers, f"Bert{head}")(config).save_pretrained("source")


def product_graph(kind, weight, **attributes):
    """Returns a graph of one product, whose weight comes by way of an `Identity`, as the exporter's equal ones do."""
    bias = ["bias"] * (kind == "Gemm")
    nodes = [
        helper.make_node("Identity", ["w"], ["same"]),
        helper.make_node(kind, ["x", "same", *bias], ["y"], **attributes),
    ]
    constants = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(np.ones(96, np.float32), "bias")]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", None])] for name in "xy")
    graph = helper.make_graph(nodes, "product", *ends, constants[: 1 + len(bias)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.mark.parametrize("kind", ["MatMul", "Gemm"])
def test_a_product_is_close_for_each_row_whatever_the_others_hold(kind):
    generator = np.random.default_rng(0)
    weight = generator.normal(size=(128, 96)).astype(np.float32)
    weight[:, 0] = 1  # With equal inputs, this column has the largest sums, which 16 bits would not hold.
    x = generator.normal(size=(4, 128)).astype(np.float32) * np.array([[1e-3], [1], [1e3], [0]], np.float32)
    x = np.concatenate([x, np.ones((1, 128), np.float32)])
    model = in_int8(product_graph(kind, weight.T.copy(), transB=1) if kind == "Gemm" else product_graph(kind, weight))
    onnx.checker.check_model(model)
    assert model.ByteSize() < 0.3 * weight.nbytes
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found, wanted = session.run(None, {"x": x})[0] - (kind == "Gemm"), x @ weight
    assert (np.linalg.norm(found - wanted, axis=1) <= 0.02 * np.linalg.norm(wanted, axis=1)).all()
    assert found[4, 0] == pytest.approx(128)
    np.testing.assert_array_equal(session.run(None, {"x": x[1:2]})[0] - (kind == "Gemm"), found[1:2])


def numbers_in(result):
    return [float(number) for number in re.findall(r"-?\d+\.\d+(?:e-?\d+)?", json.dumps(result))]


@pytest.mark.parametrize(
    ("head", "settings", "inputs", "last_output"),
    [
        ("ForSequenceClassification", {"id2label": {0: "a", 1: "b", 2: "c"}}, [*TEXTS, ("w1", "w2")], "probabilities"),
        ("ForSequenceClassification", {"problem_type": "multi_label_classification"}, TEXTS, "probabilities"),
        ("ForSequenceClassification", {"num_labels": 1}, TEXTS, "logits"),
        ("ForTokenClassification", {"id2label": {0: "NOUN", 1: "VERB"}}, TEXTS, "probabilities"),
        ("ForQuestionAnswering", {}, [("w1", "w3 w4"), ("w2", "w9")], "end_logits"),
        ("ForMaskedLM", {}, TEXTS[2:], "logits"),
        ("Model", {}, TEXTS, "sentence_embedding"),
    ],
)
def test_the_graph_alone_predicts_as_the_weights_do(tokenizer_dir, head, settings, inputs, last_output):
    published(tokenizer_dir, head, **settings)
    options = {"top_k": 1} if head in ("ForSequenceClassification", "ForMaskedLM") else {}
    bert_recipes.export("source", "out", onnx=True, int8=True)
    graph = onnx.load("out/model.onnx").graph
    assert graph.output[-1].name == last_output
    floats = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT]
    assert max(np.prod(tensor.dims) for tensor in floats) < 64 * 64
    Path("out/model.safetensors").unlink()
    found, wanted = (bert_recipes.predict(model, inputs, **options) for model in ("out", "source"))
    assert numbers_in(found) == pytest.approx(numbers_in(wanted), abs=0.08 if head == "Model" else 0.02)
    assert numbers_in(found) != pytest.approx(numbers_in(wanted), abs=1e-6)
    assert re.findall(r'"\w+":', json.dumps(found)) == re.findall(r'"\w+":', json.dumps(wanted))
    alone = [bert_recipes.predict("out", [text], **options)[0] for text in inputs]
    assert numbers_in(alone) == pytest.approx(numbers_in(found), abs=1e-2 if head == "Model" else 2e-3)


def test_an_embedder_keeps_its_prompt_pooling_and_dense_layer_and_is_told_its_cosine(tokenizer_dir, capsys):
    published(tokenizer_dir, "Model")
    prompts = {"prompts": {"query": "W7 "}, "default_prompt_name": "query"}
    layers = [{"in_features": 128, "out_features": 8}, {}]
    SentenceHead(Settings(["cls", "max"], layers, True, prompts)).save(Path("source"), 64, 16)
    command("export", "source", "out", "--onnx", "--int8", "--file", write_lines(Path("texts.txt"), TEXTS))
    found, wanted = (np.array(bert_recipes.predict(model, TEXTS)) for model in ("out", "source"))
    cosines = (found * wanted).sum(1)
    assert cosines.min() > 0.999
    told = re.search(r"on 3 texts, the cosine to fp32 is (\S+),", capsys.readouterr().out)
    assert float(told[1]) == pytest.approx(cosines.mean(), abs=3e-4)


def test_a_masked_lm_is_told_how_many_answers_change(tokenizer_dir, capsys):
    published(tokenizer_dir, "ForMaskedLM")
    texts = write_lines(Path("texts.txt"), [" ".join(WORDS[start : start + 15]) for start in range(20)])
    command("export", "source", "out", "--onnx", "--int8", "--file", texts)
    assert int(re.search(r"changes at (\d+) of 60 masks", capsys.readouterr().out)[1]) < 15


@pytest.mark.parametrize(("run", "kind", "metric"), [("classifier", "csv", "macro_f1"), ("tagger", "conll", "f1")])
def test_the_cost_is_told_on_the_runs_validation_rows_and_evaluate_scores_the_graph(trained, run, kind, metric, capsys):
    command("export", trained / run, "out", "--onnx", "--int8")
    told = re.search(rf"on 21 rows, {metric} is (\S+), against (\S+) in fp32", capsys.readouterr().out)
    assert float(told[2]) == pytest.approx(results(trained / run)[metric], abs=1e-4)
    (scores,) = bert_recipes.evaluate("out", file=trained / f"dev.{kind}")
    assert "by its int8 graph" in capsys.readouterr().err
    assert scores[metric] == pytest.approx(float(told[1]), abs=1e-4)


@pytest.mark.parametrize(("run", "told"), [("classifier", "on 21 rows, macro_f1 is"), ("pretrained", "changes at")])
def test_the_readers_advice_on_the_file_works_as_it_is_written(trained, run, told, capsys):
    rows = (trained / "dev.csv").read_text().replace("text,label", "\xe9nonc\xe9,avis")
    Path("rows.csv").write_text(rows, "cp1252")
    words = ["export", trained / run, "out", "--onnx", "--int8", "--file", "rows.csv"]
    words.append(re.search(r"encoding=cp1252", refusal(capsys, command, *words))[0])
    assert "text_column" in refusal(capsys, command, *words)
    words.append("text_column=\xe9nonc\xe9")
    if run == "classifier":
        words.append("label_column=avis")
    else:
        assert "label_column has no effect on plain texts" in refusal(capsys, command, *words, "label_column=avis")
    command(*words)
    assert told in capsys.readouterr().out


def test_rows_that_a_run_held_out_itself_are_found_again(trained, capsys):
    keys = {"train_file": trained / "train.csv", "max_duration": "1ba", "device": "cpu", "eval_fraction": 0.25}
    run = bert_recipes.train("classification", load_path=trained / "pretrained", **keys)
    command("export", run.folder, "out", "--onnx", "--int8")
    assert f"on {run.metrics['samples']} rows, macro_f1 is" in capsys.readouterr().out


def test_predict_and_serve_need_neither_torch_nor_transformers(trained, capsys):
    command("export", trained / "tagger", "out", "--onnx", "--int8")
    texts = write_lines(Path("texts.txt"), ["w4 w1 w2 w3", *make_documents(2)])
    wanted = predictions(capsys, "out", "--file", texts)
    assert [entity["word"] for entity in wanted[0]] == ["w1 w2", "w3"]
    printed = shell(sys.executable, "-c", WITHOUT_TORCH, "predict", "out", "--file", texts, "--json").stdout
    assert [json.loads(line)["prediction"] for line in printed.splitlines()] == wanted
    with started(sys.executable, "-c", WITHOUT_TORCH, "serve", "out", "--port", 0) as server:
        address = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
        body = {"inputs": texts.read_text().splitlines()}
        assert httpx.post(f"{address}/invocations", json=body, trust_env=False, timeout=60).json() == wanted


def test_onnx_runtime_is_told_to_report_nothing_before_it_is_imported():
    code = "import os, sys; del os.environ['ORT_DISABLE_TELEMETRY']; import bert_recipes.inference.onnx_runtime; "
    code += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert shell(sys.executable, "-c", code).stdout.split() == ["1", "False"]


def test_the_weights_run_where_the_graph_cannot_or_no_longer_stands_for_them(tokenizer_dir, capsys):
    published(tokenizer_dir, "ForSequenceClassification")
    command("export", "source", "out", "--onnx", "--int8")
    assert "Name some with --file" in capsys.readouterr().err
    assert bert_recipes.predict("out", "w1", task="embed") == bert_recipes.predict("source", "w1", task="embed")
    command("export", "out", "again", "--onnx")
    assert bert_recipes.predict("again", "w1") == bert_recipes.predict("source", "w1")

    weights = load_file("out/model.safetensors")
    save_file({**weights, "classifier.bias": torch.tensor([0.0, 50])}, "out/model.safetensors")
    assert bert_recipes.predict("out", "w1") == {"label": "LABEL_1", "score": 1}
    assert "has changed since the export, so model.onnx is not used" in capsys.readouterr().err


def test_mistakes_are_refused_before_anything_is_written(trained, capsys):
    def message(*flags):
        return refusal(capsys, command, "export", trained / "classifier", "out", *flags)

    assert "Add --onnx" in message("--int8")
    assert "without --int8" in message("--onnx", "--file", trained / "dev.csv")
    assert "--encoding has no effect without --file" in message("--onnx", "--int8", "--encoding", "cp1252")
    assert "no encoding" in message("--onnx", "--int8", "--file", trained / "dev.csv", "--encoding", "nordic")
    assert "sheet=a has no effect" in message("--onnx", "--int8", "--file", trained / "dev.csv", "--sheet", "a")
    assert "has a tag for each word" in message("--onnx", "--int8", "--file", trained / "dev.conll")
    assert not Path("out").exists()
    command("export", trained / "classifier", "out", "--onnx", "--int8")
    Path("out/model.onnx").write_bytes(b"cut short")
    assert "Copy it again" in refusal(capsys, command, "predict", "out", "w1")
