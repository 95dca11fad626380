from pathlib import Path
from typing import Any

import pytest
from helpers import write_lines

from bert_recipes.config.load import load_recipe, to_yaml
from bert_recipes.config.validation import parse
from bert_recipes.errors import UserError

NAMES = ["2024_01", "007", "010", "08", "1:30", "0x1f", "+5", "1_000", "7"]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_looks_like_a_number_stays_as_typed(name):
    recipe = load_recipe("mosaic-bert-small", [f"data_local={name}", f"run_name={name}"])
    assert (recipe.data_local, recipe.run_name) == (name, name)
    write_lines(Path("own.yaml"), ["extends: mosaic-bert-small", f"run_name: {name}"])
    assert load_recipe("own.yaml").run_name == name
    assert load_recipe("classification", ["load_path=x", "train_file=a", f"labels=[{name},b]"]).labels == [name, "b"]


def test_numbers_are_decimal():
    lines = ["extends: mosaic-bert-small", "seed: 010", "global_train_batch_size: 0100", "max_seq_len: 1_024"]
    recipe = load_recipe(str(write_lines(Path("own.yaml"), lines)))
    assert (recipe.seed, recipe.global_train_batch_size, recipe.max_seq_len) == (10, 100, 1024)
    with pytest.raises(UserError, match="seed is '1:30', but must be a whole number"):
        load_recipe("mosaic-bert-small", ["seed=1:30"])


def test_an_option_without_a_type_tells_thousands_from_names():
    assert parse(Any, {"steps": ["10_000"], "tag": "2024_01"}) == {"steps": [10000], "tag": "2024_01"}


@pytest.mark.parametrize(
    ("overrides", "decay"),
    [
        (["optimizer.name=lamb", "optimizer.weight_decay=5e-5"], 5e-5),
        (["optimizer.weight_decay=1e-5", "optimizer.name=lamb"], 1e-5),
        (["optimizer.name=lamb"], 0.01),
        (["run_name='1e3'", "data_local=007"], 2e-5),
    ],
)
def test_the_saved_recipe_gives_the_same_run(overrides, decay):
    recipe = load_recipe("mosaic-bert-small", overrides)
    Path("recipe.yaml").write_text(to_yaml(recipe))
    assert recipe.optimizer.weight_decay == decay
    assert load_recipe("recipe.yaml") == recipe


def test_the_originals_classifier_recipe_is_pointed_to_ours():
    lines = ["model: {name: mosaic_bert, num_labels: 2}", "train_loader: {split: train}", "max_duration: 2ba"]
    with pytest.raises(UserError, match="bert-recipes train classification"):
        load_recipe(str(write_lines(Path("old.yaml"), lines)), ["train_file=a.csv"])
