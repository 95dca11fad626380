"""One choice of options is ModernBERT: its weights load, give its logits, and are exported as its own class."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import CLS, SEP, SMALL_ENCODER, command, finetune, refusal, results, train
from tasks.cases import pairs, questions, write_rows
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    ModernBertConfig,
    ModernBertForMaskedLM,
)

from bert_recipes.encoders.loading import restore
from bert_recipes.encoders.versions import IS_VERSION_5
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


def test_our_export_is_fine_tuned_as_our_model_again_and_another_as_its_own_class(data, trained, tokenizer_dir, capsys):
    train(*data, *SMALL_ENCODER, "max_duration=2ba", recipe="encoder-tiny")
    command("export", "runs/test", "ours")
    published(tokenizer_dir)
    files = [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv", "max_duration=2ba"]
    for source in ("runs/test", "ours", "published"):
        finetune(source, *files, f"save_folder=from-{Path(source).name}")
    assert [restore(f"from-{name}").encoder.kind for name in ("ours", "published")] == ["mosaic_bert", "hf_bert"]
    assert results("from-ours")["loss"] == pytest.approx(results("from-test")["loss"], abs=1e-5)
    command("export", "from-ours", "classifier")
    capsys.readouterr()
    finetune("classifier", *files, "save_folder=again")
    assert "new weights: none" in capsys.readouterr().out


@pytest.mark.parametrize(("recipe", "rows"), [("question-answering", questions), ("embedding", pairs)])
def test_the_other_tasks_export_as_the_stock_class_and_go_on_from_there(data, recipe, rows):
    train(*data, *SMALL_ENCODER, "max_duration=2ba", recipe="encoder-tiny")
    files = [f"{key}_file={write_rows('rows.jsonl', rows(12))}" for key in ("train", "eval")]
    finetune("runs/test", *files, "max_duration=2ba", "save_folder=tuned", recipe=recipe)
    command("export", "tuned", "out")
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "modernbert"
    finetune("out", *files, "max_duration=1ba", "optimizer.lr=1e-12", "save_folder=again", recipe=recipe)
    assert results("again")["loss"] == pytest.approx(results("tuned")["loss"], abs=1e-4)


POSITIONS = {"global_rope_theta": 500.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
AS_VERSION_5_WRITES = {
    "transformers_version": "5.0.0",
    "layer_types": ["full_attention", "sliding_attention"] * 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}


def respell(positions):
    path = Path("published/config.json")
    others = json.loads(path.read_text()).items()
    kept = {key: value for key, value in others if key not in (*POSITIONS, *AS_VERSION_5_WRITES)}
    path.write_text(json.dumps(kept | positions))


@pytest.mark.parametrize("spelling", [POSITIONS, AS_VERSION_5_WRITES], ids=["4", "5"])
@pytest.mark.parametrize("kind", ["mosaic_bert", "hf_bert"])
def test_a_config_of_either_release_is_read_rightly_and_exported_for_both(tokenizer_dir, data, spelling, kind):
    """`make test-installs` loads such exports under both releases."""
    theirs = published(tokenizer_dir, **POSITIONS)
    respell(spelling)
    assert_same_logits(restore("published").model, theirs)
    steps = ["max_duration=1ba", "global_train_batch_size=8", "load_path=published", "save_folder=run"]
    train(*data, *steps, recipe="modernbert-base-fast" if kind == "mosaic_bert" else "modernbert-base")
    command("export", "run", "out")
    config = json.loads(Path("out/config.json").read_text())
    assert config.items() >= {**POSITIONS, "layer_norm_eps": 1e-5}.items()
    assert not {"rope_parameters", "layer_types"} & config.keys()
    assert_same_logits(AutoModelForMaskedLM.from_pretrained("out"), theirs)


def test_a_later_phase_changes_a_base_by_its_published_name(tokenizer_dir, data):
    published(tokenizer_dir, **POSITIONS)
    steps = ["max_duration=1ba", "global_train_batch_size=8", "load_path=published", "save_folder=run"]
    train(*data, *steps, "model.model_config.global_rope_theta=900", recipe="modernbert-base")
    command("export", "run", "out")
    assert json.loads(Path("out/config.json").read_text()).items() >= (POSITIONS | {"global_rope_theta": 900}).items()


def test_layers_that_only_transformers_5_can_describe_are_kept_there_and_refused_by_4(tokenizer_dir, capsys):
    published(tokenizer_dir)
    kinds = ["full_attention"] * 2 + ["sliding_attention"] * 2
    respell(AS_VERSION_5_WRITES | {"layer_types": kinds})
    if not IS_VERSION_5:
        assert "STACK=latest" in refusal(capsys, command, "export", "published", "out")
        return
    command("export", "published", "out")
    assert "Load this export with transformers 5" in capsys.readouterr().err
    assert json.loads(Path("out/config.json").read_text())["layer_types"] == kinds


def test_keys_that_transformers_4_only_carried_along_do_not_count(tokenizer_dir):
    theirs = published(tokenizer_dir)
    followed = {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0, "global_attn_every_n_layers": 3}
    respell(AS_VERSION_5_WRITES | followed | {"transformers_version": "4.53.3"})
    assert_same_logits(restore("published").model, theirs)
