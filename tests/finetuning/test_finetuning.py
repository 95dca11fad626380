import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    FAST,
    NO_DROPOUT,
    ROOT,
    assert_same_run,
    command,
    finetune,
    labelled_rows,
    locked_only,
    make_tokenizer,
    metrics,
    moments,
    predictions,
    refusal,
    results,
    state,
    tagged_sentences,
    train,
    write_conll,
    write_csv,
)
from ranks import finish_on_ranks
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from bert_recipes.checkpoints.sources import open_model
from bert_recipes.encoders.loading import restore
from bert_recipes.training.callbacks.results import Results

RUN = Path("runs/classification")


@pytest.fixture
def job(trained):
    return [trained / "pretrained", f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv"]


def test_a_classifier_learns_and_its_results_are_its_best_checkpoints(trained, capsys):
    found = results(trained / "classifier")
    assert (found["accuracy"], found["f1"], found["samples"], found["labels"]) == (1, 1, 21, ["high", "low"])
    logged = metrics(trained / "classifier", "eval_loss")
    best = max(logged, key=lambda line: (line["eval_macro_f1"], -line["eval_loss"]))
    assert open_model(str(trained / "classifier")).step == found["step"] == best["step"]
    guessed = predictions(capsys, trained / "classifier", "--file", trained / "dev.csv", "--batch_size", 4)
    assert [entry["label"] for entry in guessed] == re.findall("high|low", (trained / "dev.csv").read_text())
    assert -sum(torch.tensor([entry["score"] for entry in guessed]).log()) / 21 == pytest.approx(
        found["loss"], abs=1e-5
    )


def test_a_tagger_learns_entities(trained, capsys):
    assert results(trained / "tagger")["f1"] == 1
    (found,) = predictions(capsys, trained / "tagger", "w4 w1  w2 w6 w3 w3 [w5]", "--max_seq_len", 6)
    expected = [("PER", "w1  w2", 3), ("LOC", "w3", 13), ("LOC", "w3", 16)]
    assert [(entity["entity_group"], entity["word"], entity["start"]) for entity in found] == expected


def test_span_f1_counts_whole_entities_and_every_word_of_a_long_sentence(trained):
    sentence = [("w1", "B-PER"), ("w2", "O"), *[("w4", "O")] * 30, ("w3", "B-LOC"), ("w6", "B-LOC")]
    files = [f"train_file={trained}/train.conll", f"eval_file={write_conll('dev.conll', [sentence])}"]
    finetune(trained / "tagger", *files, "max_duration=1ba", "max_seq_len=16", recipe="token-classification")
    found = results("runs/token-classification")  # It finds `w1 w2` and `w3`, of which only `w3` is right.
    assert [found[name] for name in ("precision", "recall", "accuracy")] == pytest.approx([1 / 2, 1 / 3, 32 / 34])


def check_against_transformers(run, rows, kind):
    """With the tokenizer's own segments and padding, the model's own loss is the one in the results."""
    trained = restore(str(run))
    firsts, seconds, labels = map(list, zip(*rows, strict=True))
    targets = labels if kind == "regression" else [[name in label for name in ("first", "second")] for label in labels]
    inputs = trained.tokenizer.pretrained(firsts, seconds, padding=True, return_tensors="pt")
    assert inputs["token_type_ids"].any()
    loss = trained.model(**inputs, labels=torch.tensor(targets).float()).loss
    assert float(loss) == pytest.approx(results(run)["loss"], abs=1e-5)


@pytest.mark.parametrize("kind", ["regression", "multi_label"])
def test_pairs_with_a_number_or_several_labels(trained, capsys, kind):
    def label(first, second):
        flags = [name for name, side in (("first", first), ("second", second)) if side == "high"]
        return len(flags) + 0.5 if kind == "regression" else str(flags)

    firsts, seconds = {"low": "w1 w2", "high": "w11 w12"}, {"low": "w3 w4", "high": "w13 w14"}
    rows = [(firsts[a], seconds[b], label(a, b)) for a in firsts for b in seconds] * 8
    write_csv("a.csv", rows, ("sentence1", "sentence2", "label"))
    finetune(
        trained / "pretrained",
        "train_file=a.csv",
        "eval_file=a.csv",
        "max_duration=40ba",
        "global_train_batch_size=32",
        "eval_interval=0ba",
    )
    assert results()["spearman" if kind == "regression" else "f1"] > 0.9
    (found,) = predictions(capsys, RUN, "w1 w2", "--pair", "w13 w14")
    check_against_transformers(RUN, rows, kind)
    assert found["score"] == pytest.approx(1.5, abs=0.3) if kind == "regression" else found[0]["label"] == "second"
    assert "must be a pair" in refusal(capsys, command, "predict", RUN, "w1")


def test_two_ranks_compute_what_one_does_and_count_each_row_once(job):
    run = [*job[1:], *NO_DROPOUT, "global_train_batch_size=62", "global_eval_batch_size=4", "max_duration=1ep"]
    run += ["optimizer.lr=1e-7", "save_folder=one"]
    finetune(job[0], *run)
    finish_on_ranks(f"load_path={job[0]}", *FAST, *run, "save_folder=two", recipe="classification")
    torch.testing.assert_close(moments("two"), moments("one"), rtol=1e-3, atol=1e-7)
    for name in ("loss", "accuracy", "f1", "samples"):
        assert results("two")[name] == pytest.approx(results("one")[name], rel=1e-5)


def test_a_run_resumes_exactly_and_keeps_its_best(job, monkeypatch):
    shutil.copytree(job[0], "source")
    run = ["source", *job[1:], "eval_interval=3ba", "save_interval=2ba", "max_duration=2ep", "best_metric=loss"]
    finetune(*run, "save_folder=whole")
    assert len({line["tokens"] for line in metrics("whole")[::8]}) == 2  # Each epoch has its own order.
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Results, "eval_end", lambda *_: 1 / 0)
        finetune(*run)
    shutil.rmtree("source")
    finetune(*run)
    assert_same_run(RUN, "whole")
    (RUN / "results.json").unlink()
    finetune(*run)
    assert results() == results("whole")


def test_a_single_class_is_warned_of_and_new_weights_are_listed(job, capsys):
    write_csv("same.csv", [("w1", "low"), ("w1", "high")])
    finetune(*job, "eval_file=same.csv", "max_duration=1ba")
    output = capsys.readouterr()
    assert "predicts a single class" in output.err
    assert "single class" in results()["warnings"][0]
    assert (
        "new weights: bert.pooler.dense.weight, bert.pooler.dense.bias, classifier.weight, classifier.bias"
        in output.out
    )


def test_a_published_folder_is_tuned_from_its_own_weights(job, tokenizer_dir):
    published, key = ROOT / "tests/model/reference", "bert.encoder.layer.1.mlp.wo.weight"
    finetune(published, *job[1:], f"tokenizer_name={tokenizer_dir}", "max_duration=1ba")  # The rate is 0.
    assert torch.equal(state(RUN)["model"][f"model.{key}"], load_file(published / "model.safetensors")[key])


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "distilbert"])
def test_a_bare_encoder_of_transformers_is_tuned_exported_and_used(job, kind, capsys):
    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **sizes, **{"hidden_dim" if kind == "distilbert" else "intermediate_size": 16})
    config.type_vocab_size = 1
    AutoModel.from_config(config).save_pretrained("encoder")
    make_tokenizer("encoder")
    rows = [
        (text, " ".join([text] * (number % 9 + 1)), label) for number, (text, label) in enumerate(labelled_rows(16))
    ]
    write_csv("a.csv", rows, ("text", "text_pair", "label"))
    finetune("encoder", "train_file=a.csv", "eval_file=a.csv", "max_duration=2ba")
    command("export", RUN, "out")
    assert "auto_map" not in Path("out/config.json").read_text()
    guessed = predictions(capsys, "out", "--file", "a.csv", "--top_k", 2, "--batch_size", 1)
    chances = [
        entry["score"] for row, both in zip(rows, guessed, strict=True) for entry in both if entry["label"] == row[2]
    ]
    assert -torch.tensor(chances).log().mean() == pytest.approx(results()["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights, key: weights.pop(key), "lacks 1 of this model's weights"),
        (lambda weights, key: weights.update({key: weights[key][:3]}), "has shape"),
    ],
)
def test_a_missing_or_misshapen_encoder_weight_is_fatal(job, capsys, damage, message):
    command("export", job[0], "model")
    damage(weights := load_file("model/model.safetensors"), "bert.encoder.layer.1.mlp.wo.weight")
    save_file(weights, "model/model.safetensors")
    assert message in refusal(capsys, finetune, "model", *job[1:])
    assert message in refusal(capsys, command, "export", "model", "out")
    assert message in refusal(capsys, command, "predict", "model", "[MASK]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("load_path=null", "no model to fine-tune"),
        ("load_path=./nowhere", "does not exist"),
        ("train_file=null", "Name the labelled data"),
        ("eval_file=dev.csv", "dev.csv is no file"),
        ("data_subset=sst2", "no effect on files"),
        ("best_metric=acuracy", "Did you mean 'accuracy'"),
        ("mlm_probability=0.1", "Unknown key"),
        ("model.model_config.hidden_size=64", "has 32"),
        ("save_folder=PRETRAINED", "holds a pre-training run"),
        ("save_folder=CLASSIFIER load_path=TAGGER", "not from this load_path"),
        ("save_folder=CLASSIFIER eval_file=TRAIN.CSV", "other data"),
        ("save_folder=CLASSIFIER max_duration=4ep optimizer.lr=1e-4", "would have no effect"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(trained, job, capsys, override, message):
    for name in ("pretrained", "classifier", "tagger", "train.csv"):
        override = override.replace(name.upper(), str(trained / name))
    assert message in refusal(capsys, finetune, *job, *override.split())
    assert not Path("runs").exists()


def test_pretraining_refuses_a_finetuned_model(trained, data, capsys):
    assert "is from fine-tuning" in refusal(capsys, train, *data, f"load_path={trained}/classifier")


@locked_only
def test_a_bert_with_composers_surgery_is_tuned_but_not_exported(data, job, capsys):
    surgery = ["algorithms.alibi.max_sequence_length=256", "algorithms.gated_linear_units=true"]
    train(*data, "model.name=hf_bert", *surgery, "max_duration=1ba")
    write_conll("a.conll", tagged_sentences(9))
    finetune("runs/test", "train_file=a.conll", "eval_file=a.conll", "max_duration=1ba", "task=token_classification")
    assert len(predictions(capsys, RUN, "w1 w2")) == 1
    assert "cannot be exported" in refusal(capsys, command, "export", RUN, "out")


def test_a_run_in_a_store_keeps_its_best_and_its_results_there(job, bucket, capsys):
    location = f"s3://{bucket.name}/run"
    finetune(*job, "max_duration=2ba", f"save_folder={location}")
    assert {"run/best-rank0.pt", "run/results.json"} <= {entry.key for entry in bucket.objects.all()}
    assert predictions(capsys, location, "w1")[0]["label"] in ("low", "high")
