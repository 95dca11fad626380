import pytest
from helpers import command, finetune, locked_only, metrics, predictions, refusal, results, write_csv
from hypothesis import given
from hypothesis import strategies as st
from tasks.cases import summaries, write_rows, writer
from torchmetrics.functional.text.rouge import rouge_score
from transformers import AutoTokenizer, pipeline

from bert_recipes.evaluation.overlap import ROUGE, rouge_scores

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


def test_mistakes_are_named(trained, capsys):
    write_rows("train.jsonl", summaries(4))
    assert "needs an encoder-decoder" in refusal(capsys, summarize, source=trained / "pretrained")
    writer("bart")
    assert "must be below 512" in refusal(capsys, summarize, "task.max_summary_len=600")
    write_csv("rows.csv", [("w1", "w2"), ("w3", "")], header=("body", "gist"))
    assert "text_column=NAME and label_column=NAME" in refusal(capsys, summarize, "train_file=rows.csv")
    named = ["train_file=rows.csv", "eval_file=rows.csv", "text_column=body", "label_column=gist"]
    assert "line 3, has no summary" in refusal(capsys, summarize, *named)
