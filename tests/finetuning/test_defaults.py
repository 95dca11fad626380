"""The keys that follow the source and the data."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL_ENCODER, assert_same_run, command, labelled_rows, metrics, train, write_csv, write_lines

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.config.automatic import as_it_began, usual_for
from bert_recipes.config.load import load_recipe, to_yaml
from bert_recipes.options import flatten, to_plain
from bert_recipes.suites.glue import load_glue
from bert_recipes.training import defaults
from bert_recipes.training.resolve import resolve


@pytest.fixture
def keys(trained):
    files = [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv"]
    return [f"load_path={trained}/pretrained", *files, "device=cpu"]


def settings(*overrides, recipe="classification"):
    return flatten(to_plain(resolve(load_recipe(str(recipe), overrides)).recipe))


def chosen(recipe, width, size, steps_an_epoch, *overrides):
    weights = {"bert.encoder.layer.0.dense.weight": torch.full((4, 4), size), "embeddings.weight": torch.ones(9, 4)}
    source = Checkpoint("model", weights, {}, {}, {})
    loaded = load_recipe(recipe, ["train_file=rows.csv", *overrides])
    return defaults.with_defaults_chosen(loaded, source, SimpleNamespace(hidden_size=width), steps_an_epoch)


@pytest.mark.parametrize(
    ("recipe", "rate", "length"),
    [
        ("classification", 3e-5, "3ep"),
        ("token-classification", 5e-5, "3ep"),
        ("question-answering", 3e-5, "2ep"),
        ("embedding", 3e-5, "3ep"),
    ],
)
def test_bert_base_on_much_data_gets_the_published_settings(recipe, rate, length):
    found = chosen(recipe, 768, 0.04, 1000)
    assert (found.optimizer.name, found.optimizer.lr, str(found.max_duration)) == ("decoupled_adamw", rate, length)
    assert (str(found.eval_interval), found.callbacks.others, found.automatic) == ("1ep", {}, frozenset())


@pytest.mark.parametrize(
    ("width", "size", "rates"),
    [(384, 0.045, [1e-4, 2e-4]), (1024, 0.04, [2e-5, 3e-5]), (768, 0.1, [6e-5, 1e-4]), (128, 0.1, [1e-3, 2e-3])],
)
def test_the_rate_follows_the_width_and_the_size_of_the_weights(width, size, rates):
    recipes = ("classification", "token-classification")
    assert [chosen(name, width, size, 1000).optimizer.lr for name in recipes] == rates


@pytest.mark.parametrize(
    ("steps", "length", "stopper"),
    [(32, "4ep", None), (16, "8ep", {"patience": "4ep"}), (2, "20ep", {"patience": "10ep"})],
)
def test_little_data_gets_more_epochs_and_an_early_stop(steps, length, stopper):
    found = chosen("classification", 768, 0.04, steps)
    assert (str(found.max_duration), found.callbacks.others.get("early_stopper")) == (length, stopper)


@pytest.mark.parametrize(
    ("rare", "more", "weights"),
    [
        (20, [], None),
        (10, [], "balanced"),
        (1, [], {"a": 1.0, "b": 10.0}),
        (10, ["best_metric=accuracy"], None),
        (10, ["class_weights=null"], None),
    ],
)
def test_classes_are_weighted_when_they_are_out_of_balance(keys, rare, more, weights):
    write_csv("rows.csv", [(text, "ab"[n < rare]) for n, (text, _) in enumerate(labelled_rows(25 + rare))])
    plan = resolve(load_recipe("classification", [*keys, "train_file=rows.csv", "eval_file=rows.csv", *more]))
    assert plan.recipe.class_weights == weights
    assert (plan.task.class_weights is None) == (weights is None)


def test_our_encoder_gets_muon_also_as_a_stock_export_unless_a_key_says_otherwise(keys, data):
    train(*data, *SMALL_ENCODER, "max_duration=2ba", "probes=null", "causal_until=null", recipe="encoder-tiny")
    command("export", "runs/test", "model")
    assert '"modernbert"' in Path("model/config.json").read_text()
    for source in ("runs/test", "model"):
        found = settings(*keys, f"load_path={source}")
        assert (found["optimizer.name"], found["optimizer.embedding_lr_scale"]) == ("muon", 1)
    stated = {"optimizer.name": "decoupled_adamw", "optimizer.lr": 3e-5, "max_duration": "3ep"}
    write_lines(Path("own.yaml"), ["extends: classification", "optimizer: {name: decoupled_adamw, lr: 3.0e-5}"])
    found = settings(*keys, "load_path=model", "max_duration=3ep", recipe="own.yaml")
    assert {**stated, "optimizer.embedding_lr_scale": None, "eval_interval": "1ep"}.items() <= found.items()


def test_a_run_prints_and_keeps_its_choices_when_the_rules_change(keys, capsys, monkeypatch):
    run = [*keys, "global_train_batch_size=64"]
    train(*run, "save_folder=straight", recipe="classification")
    assert "chosen: max_duration=20ep (an epoch has 1 step(s)" in capsys.readouterr().out
    train(*run, "save_folder=resumed", "stop_at=8ba", recipe="classification")
    monkeypatch.setattr(defaults, "_MOST_EPOCHS", 10)
    monkeypatch.setattr(defaults, "_HIGHEST_RATE", 1e-5)
    train(*run, "save_folder=resumed", recipe="classification")
    assert_same_run("straight", "resumed")
    assert [line["step"] for line in metrics("resumed", "eval_loss")][:4] == [4, 8, 12, 16]


def test_a_length_that_was_stated_for_a_trial_does_not_outlast_it(keys):
    train(*keys, "max_duration=1ba", recipe="classification")
    assert settings(*keys)["max_duration"] == "20ep"


def test_a_stopper_that_was_chosen_goes_with_the_length_that_it_was_chosen_for(keys):
    train(*keys, "stop_at=1ba", recipe="classification")
    assert "callbacks.early_stopper.patience" in settings(*keys)
    assert "callbacks.early_stopper.patience" not in settings(*keys, "max_duration=60ep")


def test_a_blank_stopper_is_on_and_a_subclass_has_the_rules_of_its_base():
    write_lines(Path("own.yaml"), ["extends: classification", "callbacks:", "  early_stopper:"])
    assert load_recipe("own.yaml", ["train_file=rows.csv"]).callbacks.others == {"early_stopper": {}}
    assert usual_for("bert_recipes.tasks.tagging.Tagging") == usual_for("token_classification") != usual_for("other")


@pytest.mark.parametrize(("name", "rate"), [("token-classification", 5e-5), ("classification", 3e-5)])
def test_a_run_of_an_earlier_release_keeps_that_releases_defaults(name, rate):
    recipe = load_recipe(name, ["train_file=rows.conll", "task=token_classification"])
    stored = {"optimizer": {"name": "decoupled_adamw", "lr": rate}, "max_duration": "3ep", "eval_interval": "1ep"}
    resumed = as_it_began(recipe, stored, None)
    assert not resumed.automatic and flatten(stored).items() <= flatten(to_plain(resumed)).items()


def test_a_suites_job_still_has_its_automatic_keys_and_glue_keeps_its_settings():
    recipe = load_recipe("classification", ["train_file=rows.csv", "optimizer.lr=3e-5"])
    Path("job.yaml").write_text(to_yaml(recipe))
    assert load_recipe("job.yaml").automatic == recipe.automatic > {"max_duration"}
    assert "optimizer.lr" not in recipe.automatic
    for job in load_glue("mosaic-bert-base", []).jobs:  # These two change only with a length that is chosen.
        assert job.recipe.automatic == {"eval_interval", "callbacks.early_stopper"}


def test_a_rate_in_a_file_that_is_too_low_for_muons_weights_gets_a_notice(keys, data):
    train(*data, "optimizer.name=muon", "max_duration=1ba")
    write_lines(Path("own.yaml"), ["extends: classification", "optimizer: {name: decoupled_adamw, lr: 3.0e-5}"])
    for recipe in ("own.yaml", "classification"):
        plan = resolve(load_recipe(recipe, [*keys, "load_path=runs/test"]))
        assert ("far too low" in str(plan.messages)) == (recipe == "own.yaml")
