"""Whole runs, through the command's own entry point."""

import math
from pathlib import Path

import pytest
import torch
import yaml
from composer.optim import scheduler as composer_schedules
from helpers import (
    NO_DROPOUT,
    ROOT,
    assert_same_weights,
    convert,
    locked_only,
    make_documents,
    make_tokenizer,
    metrics,
    moments,
    refusal,
    state,
    stored,
    train,
    write_lines,
)
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.training import trainer
from bert_recipes.training.composer_model import ObjectiveModel

BOTH_MODELS = pytest.mark.parametrize("model", ["model.name=mosaic_bert", "model.name=hf_bert"])


def test_a_run_learns_and_leaves_its_record(data, corpus, capsys):
    train(*data, "max_duration=20ep", "global_train_batch_size=10", "optimizer.lr=1e-2", "eval_interval=0.5dur")
    steps, evaluations = metrics("runs/test"), metrics("runs/test", "eval_loss")
    assert [line["step"] for line in steps] == list(range(1, 101))
    assert sum(line["tokens"] for line in steps[:5]) == sum(map(len, stored(corpus / "train/128", "input_ids")))
    assert all(line["seconds"] > 0 for line in steps)
    assert steps[0]["loss"] == pytest.approx(math.log(100), abs=0.1)
    assert [(line["step"], line["eval_samples"]) for line in evaluations] == [(50, 13), (100, 13)]
    assert evaluations[-1]["eval_loss"] < math.log(92) - 0.1  # The words are equally frequent.
    files = {"ep18-ba95-rank0.pt", "ep19-ba100-rank0.pt", "latest-rank0.pt", "metrics.jsonl", "recipe.yaml"}
    assert {path.name for path in Path("runs/test").glob("[!.]*")} == files
    output = capsys.readouterr().out
    for line in ("(this CPU has ", "microbatch: 10 of", "100 steps will follow"):
        assert line in output


def test_the_saved_recipe_repeats_the_run(data):
    train(*data, "seed=5")
    train("save_folder=again", recipe="runs/test/recipe.yaml")
    assert_same_weights("runs/test", "again")


@BOTH_MODELS
def test_the_gradient_and_the_evaluation_do_not_depend_on_the_microbatch(data, model):
    for size in (8, 3, 1):  # At 10% masking, some short rows have no masked token.
        sizes = [f"device_train_microbatch_size={size}", f"device_eval_batch_size={size}", f"save_folder=m{size}"]
        train(*data, model, *NO_DROPOUT, *sizes, "precision=fp32", "max_duration=1ba", "mlm_probability=0.1")
    for other in ("m3", "m1"):
        torch.testing.assert_close(moments(other), moments("m8"), rtol=1e-4, atol=1e-8)
        for key in ("loss", "eval_loss"):
            assert metrics(other, key)[0][key] == pytest.approx(metrics("m8", key)[0][key], rel=1e-5)


def test_evaluation_is_microbatched(data, monkeypatch):
    rows, forward = [], ObjectiveModel.eval_forward
    monkeypatch.setattr(ObjectiveModel, "eval_forward", lambda m, b: rows.append(len(b.lengths)) or forward(m, b))
    train(*data, "max_duration=1ba", "device_eval_batch_size=3")
    assert rows == [3, 3, 2, 3, 2]


@BOTH_MODELS
def test_a_step_with_no_masked_token_has_zero_loss(data, model):
    train(*data, model, "mlm_probability=1e-9", "max_duration=2ba")
    assert [line["loss"] for line in metrics("runs/test")] == [0, 0]
    assert all(tensor.isfinite().all() for tensor in state("runs/test")["model"].values())


@BOTH_MODELS
def test_gradient_checkpointing_changes_nothing(data, model):
    train(*data, model, "max_duration=3ba")
    train(*data, model, "max_duration=3ba", "model.gradient_checkpointing=true", "save_folder=checkpointed")
    assert_same_weights("runs/test", "checkpointed")


@pytest.mark.parametrize(
    ("name", "composers"),
    [
        ("linear_decay_with_warmup", composer_schedules.LinearWithWarmupScheduler("4ba", alpha_f=0.02)),
        ("cosine_with_warmup", composer_schedules.CosineAnnealingWithWarmupScheduler("4ba", alpha_f=0.02)),
        ("constant_with_warmup", composer_schedules.ConstantWithWarmupScheduler("4ba")),
    ],
)
def test_schedules_are_composers(data, name, composers):
    from composer import State, Timestamp
    from composer.devices import DeviceCPU

    train(*data, f"scheduler.name={name}", "scheduler.t_warmup=32sp", "optimizer.lr=0.01", "eval_loader=null")
    clock = State(torch.nn.Linear(1, 1), 0, "name", DeviceCPU(), max_duration="10ba")
    for line in metrics("runs/test"):
        clock.timestamp = Timestamp(batch=line["step"] - 1)
        assert line["lr"] == pytest.approx(0.01 * composers(clock))


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("max_duration=20sp", 3),
        ("max_duration=2ep", 12),
        ("max_duration=2ep train_loader.drop_last=false", 14),
        ("max_duration=2ep train_subset_num_batches=2", 4),
        ("max_duration=2048tok", 2),
    ],
)
def test_durations_in_each_unit(data, overrides, steps):
    train(*data, "eval_loader=null", *overrides.split())
    assert len(metrics("runs/test")) == steps


def test_use_pretrained_starts_from_that_model_and_its_tokenizer(data, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    pretrained = BertForMaskedLM(BertConfig(vocab_size=100, **sizes))
    pretrained.save_pretrained("hub")
    make_tokenizer("hub")
    start = [*data, "model.name=hf_bert", "model.use_pretrained=true", "model.pretrained_model_name=hub"]
    train(*start, "max_duration=1ba")  # The first step's learning rate is 0.
    trained = {key.removeprefix("model."): value for key, value in state("runs/test")["model"].items()}
    torch.testing.assert_close(trained, dict(pretrained.state_dict()), rtol=0, atol=0)
    assert "hub has 32" in refusal(capsys, train, *start, "save_folder=b", "model.model_config.hidden_size=64")


@pytest.mark.parametrize("model", ["mosaic_bert", "hf_bert"])
def test_a_recipe_of_the_original_runs_unchanged(model, capsys):
    convert(write_lines(Path("a.txt"), make_documents(30)), "my-copy-c4", "--splits", "train_small", "val")
    Path("my-copy-c4/manifest.json").unlink()
    arguments, recipe = [f"model.name={model}", "device=cpu"], ROOT / "tests/config/original.yaml"
    train(*arguments, recipe=recipe)
    assert "precision: amp_bf16 (as asked)" in capsys.readouterr().out
    steps = metrics("original/ckpt")
    assert len(steps) == 12
    assert {"throughput/tokens_per_sec", "l2_norm/grad/global", "time/remaining_estimate"} <= steps[9].keys()


@locked_only
def test_composers_surgery_on_the_baseline_trains_and_resumes(data):
    surgery = ["model.name=hf_bert", "algorithms.alibi.max_sequence_length=600", "algorithms.gated_linear_units={}"]
    train(*data, *surgery, "save_folder=whole")
    train(*data, *surgery, "stop_at=4ba")
    train(*data, *surgery)
    assert_same_weights("whole", "runs/test")
    weights = state("whole")["model"]
    assert any("gated_layer" in key for key in weights)
    assert weights["model.bert.embeddings.position_embeddings.weight"].abs().max() == 0


def test_gradient_clipping_takes_effect(data):
    train(*data, "max_duration=1ba", "algorithms.gradient_clipping.clipping_threshold=0.001")
    norm = torch.cat([moment.flatten() for moment in moments("runs/test").values()]).norm()
    assert norm == pytest.approx(0.1 * 0.001, rel=1e-3)


@pytest.mark.parametrize("name", ["mosaic-bert-base", "mosaic-bert-large", "mosaic-bert-small", "hf-bert-base"])
def test_shipped_recipes_train_when_shrunk(data, name):
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 16}
    shrunk = [f"model.model_config.{key}={value}" for key, value in sizes.items()]
    train(*data, *shrunk, "global_train_batch_size=4", "max_duration=8sp", recipe=name)
    assert len(metrics(f"runs/{name}")) == 2
    assert yaml.safe_load(Path(f"runs/{name}/recipe.yaml").read_text())["max_duration"] == "8sp"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train_loader.dataset.split=train_small", "has no split 'train_small'"),
        ("eval_loader.dataset.split=vall", "Did you mean 'val'"),
        ("data_local=nowhere", "nowhere does not exist"),
        ("load_path=nothing.pt", "nothing.pt does not exist"),
        ("global_train_batch_size=64", "too few for one batch"),
        ("precision=amp_fp16", "needs a GPU"),
        ("model.attention_backend=flash", "'flash' is unavailable"),
        ("model.model_config.num_attention_heads=5", "does not divide"),
        ("model.model_config.vocab_size=50", "has 100 tokens"),
        ("model.pretrained_model_name=./nowhere", "gives no config"),
        ("model.name=hf_bert model.model_config.max_position_embeddings=64", "position table ends at 64"),
        ("stop_at=11ba", "past max_duration"),
        ("tokenizer_name=other", "does not match"),
        ("save_folder=other/tokenizer.json/run", "cannot be written"),
    ],
)
def test_a_mistake_stops_the_run_before_a_model_is_built(data, capsys, monkeypatch, overrides, message):
    make_tokenizer("other", ["a", "b"])
    monkeypatch.setattr(trainer, "build_objective", lambda *_: pytest.fail("a model was built"))
    assert message in refusal(capsys, train, *data, *overrides.split())
    assert not Path("runs").exists()
