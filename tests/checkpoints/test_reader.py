import datetime
from pathlib import Path

import pytest
import torch
import torchmetrics
from composer import Trainer
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from composer.optim import DecoupledAdamW
from helpers import ROOT, command, finetune, make_tokenizer, metrics, predictions, refusal, state, train
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, BertConfig

from bert_recipes.encoders.loading import restore
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture
def stock(tokenizer_dir):
    """Three steps of 8 x 128 tokens by stock Composer, with an unpadded vocabulary."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir)
    model = HuggingFaceModel(MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=100, **sizes)), tokenizer)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(5, 100, (40, 128))]
    trainer = Trainer(
        model=model,
        train_dataloader=DataLoader(rows, batch_size=8),
        optimizers=DecoupledAdamW(model.parameters()),
        max_duration="3ba",
        save_folder="stock",
        progress_bar=False,
        device="cpu",
    )
    trainer.fit()
    trainer.close()
    return "stock/latest-rank0.pt"


@pytest.mark.parametrize(("duration", "steps"), [("5ba", [4, 5]), ("24sp", [1, 2, 3])])
def test_a_stock_composer_checkpoint_resumes_or_starts_a_phase(data, stock, duration, steps):
    train(*data, f"load_path={stock}", f"max_duration={duration}")
    assert [line["step"] for line in metrics("runs/test")] == steps
    (optimizer,) = state("runs/test")["optimizers"].values()
    table = optimizer["state"]["model.bert.embeddings.word_embeddings.weight"]
    assert (int(table["step"]), table["exp_avg"].shape) == (3 + len(steps), (128, 16))


def test_stock_composer_reads_our_checkpoint(data):
    train(*data)
    config = MosaicBertConfig(
        **torch.load("runs/test/latest-rank0.pt", weights_only=False)["bert_recipes"]["model_config"]
    )
    model = HuggingFaceModel(MosaicBertForMaskedLM(config))
    Trainer(model=model, load_path="runs/test/latest-rank0.pt", load_weights_only=True, device="cpu").close()
    torch.testing.assert_close(dict(model.state_dict()), state("runs/test")["model"])


def test_a_published_folder_gives_weights_and_architecture(data):
    reference = ROOT / "tests/model/reference"
    train(*data, f"load_path={reference}", "max_duration=1ba")
    key = "bert.encoder.layer.1.mlp.wo.weight"
    assert torch.equal(state("runs/test")["model"][f"model.{key}"], load_file(reference / "model.safetensors")[key])


def test_no_code_runs_from_a_checkpoint(data, capsys):
    torch.save({"state": {"model": {}, "when": datetime.timedelta(1), "extra": RunsCode()}}, "bad.pt")
    for key in ("load_path", "model.pretrained_checkpoint"):
        assert "could run code" in refusal(capsys, train, *data, f"{key}=bad.pt")
    for copy in (Path("runs/test/ep0-ba1-rank0.pt"), Path("hub/pytorch_model.bin")):
        copy.parent.mkdir(parents=True)
        copy.write_bytes(Path("bad.pt").read_bytes())
    assert "could run code" in refusal(capsys, train, *data)
    BertConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    ).save_pretrained("hub")
    make_tokenizer("hub")
    baseline = [*data, "model.name=hf_bert", "save_folder=other"]
    assert "could run code" in refusal(capsys, train, *baseline, "load_path=hub")
    pretrained = ["model.use_pretrained=true", "model.pretrained_model_name=hub"]
    assert "cannot be loaded" in refusal(capsys, train, *baseline, *pretrained)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content["bert_recipes"].update(format_version=99), "format_version 99"),
        (lambda content: content["state"]["model"].pop("model.bert.encoder.layer.0.mlp.wo.bias"), "lacks 1 of"),
        (lambda content: content["state"].pop("optimizers"), "has only weights"),
        (lambda content: content["state"].pop("model"), "no model weights"),
    ],
)
def test_a_checkpoint_that_cannot_serve_is_named(data, capsys, damage, message):
    train(*data, "max_duration=1ba", "save_folder=first")
    content = torch.load("first/latest-rank0.pt", weights_only=False)
    damage(content)
    torch.save(content, "damaged.pt")
    assert message in refusal(capsys, train, *data, "load_path=damaged.pt", "load_mode=new_phase")


@pytest.mark.parametrize("size", [0, 5, 9000])
def test_a_cut_checkpoint_is_named(data, capsys, size):
    train(*data, "max_duration=1ba", "save_folder=first")
    Path("cut.pt").write_bytes(Path("first/latest-rank0.pt").read_bytes()[:size])
    assert "cut.pt" in refusal(capsys, train, *data, "load_path=cut.pt")


def test_a_checkpoint_of_format_1_resumes_and_predicts(data, capsys):
    old = Path(__file__).with_name("v1") / "ep0-ba2-rank0.pt"
    train(*data, f"load_path={old}")
    assert "data position\n  reset: nothing" in capsys.readouterr().out
    assert [line["step"] for line in metrics("runs/test")] == list(range(3, 11))
    assert len(predictions(capsys, old, "w1 [MASK]")[0]) == 5


def test_a_checkpoint_of_the_original_recipe_is_exported_and_tuned(stock, trained):
    """Its Composer pickled metrics, and its config is a BERT's from before the table was padded."""
    content = torch.load(stock, weights_only=False)
    content["state"]["train_metrics"] = {"accuracy": torchmetrics.Accuracy("binary"), "loss": LanguageCrossEntropy()}
    content["state"]["integrations"]["huggingface"]["model"]["config"]["content"].update(
        model_type="bert", vocab_size=98
    )
    torch.save(content, "original.pt")
    command("export", "original.pt", "out")
    key = "bert.embeddings.word_embeddings.weight"
    table = content["state"]["model"][f"model.{key}"]
    assert torch.equal(load_file("out/model.safetensors")[key], table)
    finetune("original.pt", f"train_file={trained}/train.csv", "max_duration=1ba")  # The rate is 0.
    padded = state("runs/classification")["model"][f"model.{key}"]
    assert len(padded) == 128
    assert torch.equal(padded[:100], table)


def test_bare_weights_tell_their_own_sizes(tokenizer_dir, capsys):
    model = MosaicBertForMaskedLM(MosaicBertConfig(100, None, 128, 2, 2, 24)).eval()
    torch.save(model.state_dict(), "bare.pt")
    ids = torch.tensor([[2, 9, 4, 3]])
    assert torch.equal(restore("bare.pt", str(tokenizer_dir)).model(ids).logits, model(ids).logits)
    assert "has no config" in capsys.readouterr().err
