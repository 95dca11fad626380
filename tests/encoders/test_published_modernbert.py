"""The published ModernBERT-base. `make test-published` runs this, which downloads 600 MB."""

from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from helpers import command, convert, metrics, predictions, train, write_lines
from transformers import AutoModelForMaskedLM, AutoTokenizer

from bert_recipes.checkpoints.sources import open_model
from bert_recipes.encoders.loading import build_trained, restore
from bert_recipes.encoders.modernbert import convert_to_ours
from bert_recipes.training.hardware.compiling import compile_and_check

pytestmark = pytest.mark.published

NAME = "answerdotai/ModernBERT-base"
TEXTS = [" ".join(topics[name].split()) for name in sorted(topics)]


def as_ours():
    checkpoint = open_model(NAME)
    convert_to_ours(checkpoint)
    return build_trained(checkpoint, checkpoint.tokenizer())


@torch.no_grad()
def assert_same_logits(ours, theirs):
    """The first text is longer than the windows."""
    texts = [max(TEXTS, key=len), "The capital of France is [MASK]."]
    inputs = AutoTokenizer.from_pretrained(NAME)(
        texts, padding=True, truncation=True, max_length=300, return_tensors="pt"
    )
    actual, expected = (model(**inputs).logits[inputs.attention_mask.bool()] for model in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_our_model_gives_its_logits():
    assert_same_logits(as_ours().model, AutoModelForMaskedLM.from_pretrained(NAME))


def test_its_training_goes_on_here_and_is_exported_as_its_class(capsys):
    write_lines(Path("text/train.txt"), TEXTS[5:])
    write_lines(Path("text/val.txt"), TEXTS[:5])
    convert("text", "corpus", "--tokenizer", NAME, "--max_seq_len", 128)
    run = ["data_local=corpus", "device=cpu", "max_duration=8ba", "global_train_batch_size=8", "probes=null"]
    run += ["eval_interval=0ba", "eval_subset_num_batches=4", "optimizer.lr=1e-4", "save_folder=run"]
    train(*run, f"load_path={NAME}", recipe="modernbert-base-fast")
    before, after = (line["eval_loss"] for line in metrics("run", "eval_loss"))
    assert after < before < 2
    command("export", "run", "out")
    assert not [*Path("out").glob("*.py")]
    assert_same_logits(restore("run").model, AutoModelForMaskedLM.from_pretrained("out"))
    assert predictions(capsys, "out", "The capital of France is [MASK].")[0][0]["token_str"] == "Paris"


def test_its_blocks_pass_the_compile_check_in_bf16():
    assert compile_and_check(as_ours().encoder, torch.bfloat16, [128] * 4) is None
