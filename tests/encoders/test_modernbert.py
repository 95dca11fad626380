"""One choice of options is ModernBERT: its weights load, give its logits, and are exported as its own class."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import CLS, SEP, SMALL_ENCODER, command, finetune, refusal, train
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    ModernBertConfig,
    ModernBertForMaskedLM,
)

from bert_recipes.encoders.loading import restore
from bert_recipes.model import MosaicBertForMaskedLM

IDS = torch.randint(5, 100, (3, 40), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(40) < torch.tensor([[40], [23], [3]])).long()


def published(tokenizer_dir, **changes):
    """A folder as `transformers` writes it, with windows that are shorter than the inputs."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 48}
    tokens = {"pad_token_id": 0, "cls_token_id": CLS, "bos_token_id": CLS, "sep_token_id": SEP, "eos_token_id": SEP}
    model = ModernBertForMaskedLM(ModernBertConfig(vocab_size=100, local_attention=8, **sizes, **tokens, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    shutil.copytree(tokenizer_dir, "published")
    model.save_pretrained("published")
    return model.eval()


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        actual, expected = (model(input_ids=IDS, attention_mask=MASK).logits[..., :100] for model in (ours, theirs))
    real = MASK.bool() if actual.ndim == 3 else slice(None)
    torch.testing.assert_close(actual[real], expected[real], atol=1e-4, rtol=0)


def test_its_weights_give_its_logits_and_come_back_as_they_were(tokenizer_dir, data):
    theirs = published(tokenizer_dir)
    steps = ["max_duration=1ba", "global_train_batch_size=8"]  # The first step has a rate of 0.
    train(*data, *steps, "load_path=published", "save_folder=run", recipe="modernbert-base-fast")
    ours = restore("run").model
    assert isinstance(ours, MosaicBertForMaskedLM)
    assert_same_logits(ours, theirs)
    command("export", "run", "out")
    assert not list(Path("out").glob("*.py"))
    exported = AutoModelForMaskedLM.from_pretrained("out")
    torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert_same_logits(exported, theirs)


@pytest.mark.parametrize(
    ("recipe", "kind", "auto_class"),
    [
        ("classification", "csv", AutoModelForSequenceClassification),
        ("token-classification", "conll", AutoModelForTokenClassification),
    ],
)
def test_one_from_scratch_is_fine_tuned_and_exported_as_the_stock_class(data, trained, recipe, kind, auto_class):
    train(*data, *SMALL_ENCODER, "model.model_config.layer_windows=[0,4]", recipe="modernbert-base-fast")
    files = [f"train_file={trained}/train.{kind}", f"eval_file={trained}/dev.{kind}"]
    finetune("runs/test", *files, "max_duration=1ep", "save_folder=tuned", recipe=recipe)
    command("export", "tuned", "out")
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "modernbert"
    assert_same_logits(restore("tuned").model, auto_class.from_pretrained("out"))


def test_a_variant_that_ours_lacks_is_refused(tokenizer_dir, data, capsys):
    published(tokenizer_dir, mlp_bias=True)
    assert "mlp_bias=True" in refusal(capsys, train, *data, "load_path=published", recipe="modernbert-base-fast")
