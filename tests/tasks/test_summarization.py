import json
from pathlib import Path

import pytest
import torch
from helpers import command, finetune, locked_only, metrics, predictions, refusal, results, write_csv
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tasks.cases import summaries, write_rows, writer
from torchmetrics.functional.text.rouge import rouge_score
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig, pipeline

from bert_recipes.tasks.summarization import ROUGE, rouge_scores

RUN = "runs/summarization"


def summarize(*overrides, source="writer"):
    files = ["train_file=train.jsonl", "eval_file=train.jsonl", "task.max_summary_len=6", "eval_interval=0ba"]
    finetune(source, *files, *overrides, recipe="summarization")


phrases = st.lists(st.sampled_from(["The", "the", "cat", "cat's", "sat,", "on", "42", "-"]), max_size=7).map(" ".join)


@given(phrases, phrases)
def test_rouge_is_that_of_torchmetrics_on_english(predicted, reference):
    expected = rouge_score(predicted, reference, rouge_keys=ROUGE)
    assert rouge_scores(predicted, reference) == pytest.approx([float(expected[f"{name}_fmeasure"]) for name in ROUGE])


def test_rouge_counts_every_script():
    assert rouge_scores("Привет, мир", "привет мир") == (1, 1, 1)
    assert rouge_scores("北京大学", "北京") == pytest.approx((2 / 3, 1 / 2, 2 / 3))
    assert rouge_scores("blå", "blø") == (0, 0, 0)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_it_starts_at_the_models_own_loss_and_learns_to_write(kind, capsys):
    model, rows = writer(kind), summaries(8)
    rows[0]["summary"] += " w9"
    write_rows("train.jsonl", rows)
    no_dropout = f"model.model_config.{'dropout_rate' if kind == 't5' else 'dropout'}=0"
    summarize(
        "max_duration=70ba", "optimizer.lr=2e-2", "task.prefix='w9 '", no_dropout, "device_train_microbatch_size=auto"
    )
    tokenizer = AutoTokenizer.from_pretrained("writer")
    inputs = tokenizer([f"w9 {row['text']}" for row in rows], padding=True, return_tensors="pt")
    labels = tokenizer([row["summary"] for row in rows], padding=True, return_tensors="pt").input_ids
    expected = model(inputs.input_ids, inputs.attention_mask, labels=labels.masked_fill(labels == 0, -100)).loss
    assert metrics(RUN)[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert results(RUN)["rougeL"] > 0.9
    command("export", RUN, "model")
    assert predictions(capsys, "model", rows[2]["text"], rows[3]["text"]) == [
        {"summary_text": "w2 w6"},
        {"summary_text": "w3 w7"},
    ]
    assert "Leave out --onnx" in refusal(capsys, command, "export", RUN, "other", "--onnx")


@locked_only
def test_the_pipeline_of_transformers_writes_the_same_from_an_export(capsys):
    writer("t5")
    write_rows("train.jsonl", summaries(8))
    summarize("max_duration=12ba", "optimizer.lr=2e-2", "task.prefix='w9 '", "task.beams=2")
    command("export", RUN, "model")
    (ours,) = predictions(capsys, "model", "w1 w1")
    assert ours["summary_text"]
    assert pipeline("summarization", "model")("w1 w1", max_new_tokens=None) == [ours]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("t5", {"feed_forward_proj": "gated-gelu"}), ("pegasus", {}), ("bart", {})],
)
def test_the_forms_of_published_folders_write_what_transformers_does(kind, changes, capsys):
    """Flan-T5 has its own output layer, Pegasus stores no positions, and BART lacks a row for its mask token."""
    writer(kind, **changes)
    weights, config = load_file("writer/model.safetensors"), json.loads(Path("writer/config.json").read_text())
    weights = {key: value for key, value in weights.items() if kind != "pegasus" or "embed_positions" not in key}
    if kind == "t5":
        weights["lm_head.weight"] = torch.randn(100, 32)
        config.pop("scale_decoder_outputs", None)
        Path("writer/config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    save_file(weights, "writer/model.safetensors", {"format": "pt"})
    tokenizer = AutoTokenizer.from_pretrained("writer")
    if kind == "bart":
        tokenizer.add_special_tokens({"mask_token": "<mask>"})
        tokenizer.save_pretrained("writer")
    ids = {"decoder_start_token_id": 0, "eos_token_id": 3, "pad_token_id": 0, "forced_bos_token_id": 9}
    GenerationConfig(**ids, max_length=7, num_beams=2, no_repeat_ngram_size=1).save_pretrained("writer")
    written = AutoModelForSeq2SeqLM.from_pretrained("writer").generate(torch.tensor([tokenizer("w1 w2 w3").input_ids]))
    expected = tokenizer.decode(written[0], skip_special_tokens=True)
    assert expected.startswith("w4 ")
    command("export", "writer", "model")
    for source in ("writer", "model"):
        assert predictions(capsys, source, "w1 w2 w3") == [{"summary_text": expected}]
    write_rows("train.jsonl", summaries(8))
    summarize("max_duration=1ba")
    command("export", RUN, "tuned")
    assert predictions(capsys, "tuned", "w1") == predictions(capsys, RUN, "w1")
    assert predictions(capsys, "tuned", "w1")[0]["summary_text"].startswith("w4")


def test_mistakes_are_named(trained, capsys):
    write_rows("train.jsonl", summaries(4))
    assert "needs an encoder-decoder" in refusal(capsys, summarize, source=trained / "pretrained")
    writer("bart")
    assert "must be below 512" in refusal(capsys, summarize, "task.max_summary_len=600")
    write_csv("rows.csv", [("w1", "w2"), ("w3", "")], header=("body", "gist"))
    assert "text_column=NAME and label_column=NAME" in refusal(capsys, summarize, "train_file=rows.csv")
    named = ["train_file=rows.csv", "eval_file=rows.csv", "text_column=body", "label_column=gist"]
    assert "line 3, has no summary" in refusal(capsys, summarize, *named)
