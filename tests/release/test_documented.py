"""The flags, recipe keys, JSON keys and Python names that a release's manual showed are still there.

documented.json lists them. Add to it what a new release's manual shows. All other names may change.
"""

import argparse
import contextlib
import importlib
import inspect
import json
from operator import attrgetter
from pathlib import Path
from unittest import mock

import helpers
import pytest
from release.record import RUNS, TEXTS, make_files, predictions, printed, run
from starlette.testclient import TestClient

from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.encoders.loading import restore
from bert_recipes.errors import UserError
from bert_recipes.inference.serving.requests import Limits
from bert_recipes.inference.serving.server import build_app
from bert_recipes.tasks.catalog import predictor_for

DOCUMENTED = json.loads(Path(__file__).with_name("documented.json").read_text())


def flags_of(*command):
    """Each flag of a command, with the values that it is limited to."""
    found = {}

    def note_flags(parser, file=None):
        for action in parser._actions:
            for name in action.option_strings:
                found[name] = [*(action.choices or [])]

    with mock.patch.object(argparse.ArgumentParser, "print_help", note_flags), contextlib.suppress(SystemExit):
        helpers.command(*command, "--help")
    return found


def key_paths(value, prefix=""):
    """The dotted name of each key in a JSON value. The items of a list share their names."""
    if isinstance(value, list):
        return sorted({path for item in value for path in key_paths(item, prefix)})
    if not isinstance(value, dict):
        return []
    return sorted(path for key in value for path in (prefix + key, *key_paths(value[key], f"{prefix}{key}.")))


def json_keys():
    """The keys of each kind of JSON that the commands write. All of it is made afresh, in the current folder."""
    make_files()
    run("tuned")
    for split in ("train", "dev"):
        Path("glue/SST-2").mkdir(parents=True, exist_ok=True)
        helpers.write_csv(f"glue/SST-2/{split}.tsv", helpers.labelled_rows(8), ("sentence", "label"), delimiter="\t")
    suite = ["load_path=export", "data_local=glue", "device=cpu", "max_duration=1ba", "tasks.sst2.seeds=[19]"]
    suite += ["save_finetune_checkpoint_folder=suite", "parallel=false", "device_train_microbatch_size=8"]
    helpers.command("glue", "mosaic-bert-base", *suite, "--tasks", "sst2")
    model = restore("export")
    client = TestClient(build_app(predictor_for(model)(model, "cpu", 8), Limits(2000, 3, 8)))
    steps = [
        helpers.untimed(line) | {key: 0 for key in line if "late_" not in key} for line in helpers.metrics("stopped")
    ]
    documents = {
        "manifest.json": json.loads(Path("corpus/manifest.json").read_text()),
        "metrics.jsonl": [*steps, *helpers.metrics("stopped", "eval_loss")],
        "results.json": helpers.results("tuned"),
        "glue": helpers.results("suite"),
        "predict": predictions(),
        "plan": json.loads(printed("plan", *RUNS["stopped"], "device=gpu", "--gpu", "h100", "--price", 2, "--json")),
        "benchmark": json.loads(
            printed("benchmark", "--cases", "1x64,8,2", "--rounds", 1, "--device", "cpu", "--json")
        ),
        "/ping": client.get("/ping").json(),
        "/invocations": client.post("/invocations", json={"inputs": TEXTS}).json(),
    }
    return {name: key_paths(document) for name, document in documents.items()}


def lost(then, now):
    return [(group, name) for group, names in then.items() for name in names if name not in now[group]]


@pytest.mark.parametrize("command", DOCUMENTED["flags"])
def test_no_flag_or_choice_is_lost(command):
    then, now = DOCUMENTED["flags"][command], flags_of(*command.split())
    assert [flag for flag in then if flag not in now] == []
    # A flag that lists no choices today passes any value on.
    assert lost({flag: choices for flag, choices in then.items() if now[flag]}, now) == []


def test_no_shipped_recipe_is_lost():
    assert [name for name in DOCUMENTED["recipes"] if name not in shipped_recipes()] == []


def is_unknown(recipe, key):
    try:
        load_recipe(recipe, [f"{key}=null"])
    except UserError as error:
        return f"Unknown key '{key}'" in str(error)
    return False


@pytest.mark.parametrize("recipe", DOCUMENTED["recipe_keys"])
def test_no_recipe_key_is_lost(recipe):
    keys = [*DOCUMENTED["recipe_keys"][recipe], "optimizer.no_such_key"]
    assert [key for key in keys if is_unknown(recipe, key)] == ["optimizer.no_such_key"]


def test_no_json_key_is_lost():
    assert lost(DOCUMENTED["json_keys"], json_keys()) == []


@pytest.mark.parametrize("module", DOCUMENTED["python"])
def test_no_python_name_or_argument_is_lost(module):
    for name, arguments in DOCUMENTED["python"][module].items():
        found = attrgetter(name)(importlib.import_module(module))
        assert [argument for argument in arguments if argument not in inspect.signature(found).parameters] == [], name
