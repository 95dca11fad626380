"""The plan: it is frozen, it is made in silence, and its fingerprint follows all that decides a run."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from helpers import train

from bert_recipes.config.load import load_recipe
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe
from bert_recipes.config.settings import HARMLESS, deciding_settings
from bert_recipes.options import all_keys, to_plain
from bert_recipes.training.fingerprint import digest
from bert_recipes.training.resolve import resolve, with_steps
from bert_recipes.training.summary import describe


def plan_of(*overrides):
    return resolve(load_recipe("test/main", overrides))


def test_resolving_prints_and_writes_nothing_and_leaves_the_recipe_as_it_was(data, capsys):
    recipe = load_recipe("encoder-tiny", [*data, "model.name=auto", "max_duration=1h"])
    before = to_plain(recipe)
    capsys.readouterr()
    plan = resolve(recipe)
    assert capsys.readouterr() == ("", "")
    assert (to_plain(recipe), Path("runs").exists()) == (before, False)
    assert (recipe.model.name, plan.recipe.model.name) == ("auto", "mosaic_bert")
    describe(plan)
    assert "train: " in capsys.readouterr().out


def test_neither_a_plan_nor_any_section_of_its_recipe_can_be_changed(data):
    plan = plan_of(*data)
    recipe = plan.recipe
    parts = [(plan, "recipe"), (plan.timeline, "stop_at"), (recipe, "seed"), (recipe.train_loader.dataset, "local")]
    for part, name in parts:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, name, None)


def test_a_time_budget_with_its_steps_is_the_plan_of_those_steps(data):
    run = [*data, "causal_until=0.25dur", "probes.word_order=true"]
    timed = plan_of(*run, "max_duration=1h")
    fitted, counted = with_steps(timed, 40), plan_of(*run, "max_duration=40ba")
    assert (timed.awaits_timing, fitted.awaits_timing, str(fitted.time_budget)) == (True, False, "3600sec")
    assert (digest(fitted), fitted.curriculum) == (digest(counted), counted.curriculum)
    assert fitted.messages == counted.messages != timed.messages
    assert fitted.schedule.learning_rate(30) == counted.schedule.learning_rate(30) > 0


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ("seed=1", True),
        ("optimizer.eps=1e-8", True),
        ("eval_interval=3ba", True),
        ("train_loader.dataset.shuffle=false", True),
        ("model.model_config.layer_norm_eps=1e-3", True),
        ("callbacks.early_stopper.patience=2ba", True),
        ("save_folder=elsewhere", False),
        ("device_train_microbatch_size=1", False),
        ("train_loader.num_workers=1", False),
        ("callbacks.lr_monitor=true", False),
    ],
)
def test_the_fingerprint_follows_every_key_that_is_not_harmless(data, change, counts):
    assert (digest(plan_of(*data, change)) != digest(plan_of(*data))) == counts


def test_the_fingerprint_follows_content_and_outlasts_a_move_and_a_resume(data, corpus):
    shutil.copytree(corpus, "moved")
    fresh = digest(plan_of(*data))
    assert digest(plan_of(*data, "data_local=moved")) == fresh
    train(*data, "stop_at=2ba")
    assert digest(plan_of(*data)) == fresh
    from_weights = [*data, "load_path=runs/test", "load_mode=weights", "save_folder=other"]
    early = digest(plan_of(*from_weights))
    train(*data, "stop_at=3ba")
    assert digest(plan_of(*from_weights)) != early


def test_a_key_that_a_task_adds_counts_and_each_harmless_key_exists():
    keys = dataclasses.make_dataclass("Keys", [("margin", float, 0.5)], bases=(PretrainingRecipe,))
    assert deciding_settings(to_plain(keys(None, 1)))["margin"] == 0.5
    known = {*all_keys(PretrainingRecipe), *all_keys(LabelledRecipe)}
    assert HARMLESS - known == {"callbacks.nan_monitor", "callbacks.system_metrics_monitor"}
