"""What is made to be passed around has no path, no value from the environment and no option of a user's class.

Each of those has `canary` in it, or is a number with 31415 in it. Every byte of the outputs is searched.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, command, finetune, make_documents, train, tree, write_lines

from bert_recipes.config.load import load_recipe, to_yaml
from bert_recipes.config.public import HIDDEN, is_public_warning, public_cause, public_recipe
from bert_recipes.options import flatten, to_plain
from bert_recipes.suites.results import write_results
from bert_recipes.suites.suite import load_suite
from bert_recipes.suites.sweep import load_sweep

RELEASE = ROOT / "tests/release/6c9e282/files"
COMPONENTS = """
import torch
from composer import Algorithm, Callback
from composer.loggers import LoggerDestination
from bert_recipes.tasks.mlm import MaskedLM

class Task(MaskedLM):
    def __init__(self, key: str, pin: int): ...

class Optimizer(torch.optim.SGD):
    def __init__(self, params, lr, eps, key):
        super().__init__(params, lr)

class Watcher(Callback):
    def __init__(self, key): ...

class Logger(LoggerDestination):
    def __init__(self, key): ...

class Idle(Algorithm):
    def __init__(self, run_name): ...
    def match(self, event, state): return False
    def apply(self, event, state, logger): ...
"""
RECIPE = """
extends: test/main
mine: ${oc.env:NAME}
run_name: run-${mine}
seed: ${oc.env:NUMBER}
task: {_target_: keyed.Task, key: canary-task, pin: 3141501}
optimizer: {_target_: keyed.Optimizer, eps: 3141502, key: canary-optimizer}
callbacks: {watcher: {_target_: keyed.Watcher, key: [{deep: canary-callback}]}}
loggers: {logger: {_target_: keyed.Logger, key: canary-logger}}
algorithms: {idle: {_target_: keyed.Idle, run_name: canary-algorithm}}
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("NAME", "canary-name")
    monkeypatch.setenv("NUMBER", "3141503")


def leaks(files):
    found = re.compile(rb".{0,30}(canary|(?<![\d.])31415\d\d\b|" + re.escape(bytes(Path.cwd().parent)) + rb").{0,30}")
    return {name: match[0] for name, content in files.items() if (match := found.search(content))}


def test_nothing_private_is_in_a_report_an_export_or_an_upload(data, trained, hub):
    Path("keyed.py").write_text(COMPONENTS)
    Path("canary.yaml").write_text(RECIPE)
    text = write_lines(Path.cwd() / "canary-texts/news.txt", make_documents(5))
    train(*data, "max_duration=1ba", f"probes.text=[{text},{text.parent}]", recipe="canary.yaml")
    (run,) = Path("runs").iterdir()
    assert "/canary-texts" in (run / "metrics.jsonl").read_text()
    command("export", run, "out/pretrained", "--onnx", "--push_to_hub", "us/model")
    assert "_target_: keyed.Task" in Path("out/pretrained/README.md").read_text()

    # Someone else's model, which notes where it was loaded from.
    shutil.copytree("out/pretrained", "canary-model")
    for name in ("config.json", "tokenizer_config.json"):
        config = json.loads(Path("canary-model", name).read_text())
        config.pop("bert_recipes", None)
        Path("canary-model", name).write_text(
            json.dumps({**config, "name_or_path": "canary/x", "origin": "/home/canary/"})
        )
    command("adapt", "canary-model", "out/adapted", "--layers", 1)
    shutil.copy(trained / "train.csv", "canary-name.csv")
    finetune("canary-model", "train_file=${oc.env:NAME}.csv", f"eval_file={trained}/dev.csv", "max_duration=1ba")
    command("export", "runs/classification", "out/tuned")
    assert "eval_file: dev.csv" in Path("out/tuned/README.md").read_text()

    (run / "failure.txt").write_text(f"Traceback in {Path.cwd()}\nerror: KeyError: 'canary'")
    command("report", run.absolute(), "runs/classification", "-o", "out/report.html")
    assert "2: classification" in Path("out/report.html").read_text()
    assert not leaks(tree("out") | dict(enumerate(hub.requests)))


def test_an_earlier_releases_run_or_export_shows_no_text_since_any_may_be_from_the_environment():
    shutil.copytree(RELEASE / "tuned", "canary-run")
    secrets = {"run_name": "canary-run", "save_folder": "canary-run", "train_file": "canary.csv", "sheet": "canary"}
    secrets["callbacks"] = {"own": {"_target_": "own.Own", "key": "canary"}}
    stored = torch.load("canary-run/best-rank0.pt", weights_only=False)
    stored["bert_recipes"]["recipe"] |= secrets
    recipe = yaml.safe_load(Path("canary-run/recipe.yaml").read_text()) | secrets
    stored["bert_recipes"]["history"].insert(0, {"kind": "source", "name": "canary/model"})
    torch.save(stored, "canary-run/best-rank0.pt")
    Path("canary-run/recipe.yaml").write_text(yaml.safe_dump(recipe))
    command("export", "canary-run", "out/run")
    command("report", "canary-run", "-o", "out/report.html")
    assert "*" in load_recipe("canary-run/recipe.yaml").private_keys

    shutil.copytree(RELEASE / "encoder-export", "export")
    card = Path("export/README.md").read_text().replace("encoder-tiny", "canary") + "\nMy own words.\n"
    card = card.replace("1. It", "1. It began as `canary/x`.\n2. It").replace("tags:", "base_model: canary/x\ntags:")
    Path("export/README.md").write_text(card)
    config = json.loads(Path("export/config.json").read_text())
    config["bert_recipes"]["history"].insert(0, {"kind": "source", "name": "canary/x"})
    Path("export/config.json").write_text(json.dumps(config))
    command("export", "export", "out/again")
    assert all(text in Path("out/again/README.md").read_text() for text in ("My own words.", "lr: 0.006"))
    assert not leaks(tree("out"))


@pytest.mark.parametrize(
    ("lines", "hidden"),
    [
        ("run_name: ${oc.env:NAME}", {"run_name"}),
        ("a: ${oc.env:NAME}\nb: {c: '${a}', d: 'x${.c}'}\nsheet: ${b.d}", {"sheet"}),
        ("a: NAME\nlabels: [low, '${oc.env:${a}}']", {"labels"}),
        ("a: {canary-name: canary-sheet}\nsheet: ${a.${oc.env:NAME}}", {"sheet"}),
        (
            "global_train_batch_size: ${oc.env:NUMBER}\nglobal_eval_batch_size: null",
            {"global_train_batch_size", "global_eval_batch_size"},
        ),
        ("class_weights: ${oc.decode:${oc.env:WEIGHTS}}", {"class_weights"}),
        ("max_duration: ${oc.env:NUMBER}s", {"max_duration"}),
        ("run_name: null", {"run_name"}),
        ("test_file: https://me:canary@canary.invalid/canary/test.csv?key=canary", set()),
        ("loggers: {wandb: {project: canary, init_kwargs: {pin: 3141504}}}", set()),
    ],
)
def test_the_environment_is_followed_through_other_keys_and_into_the_stored_recipe(lines, hidden, monkeypatch):
    monkeypatch.setenv("WEIGHTS", "{canary: 2}")
    monkeypatch.setenv("COMPOSER_RUN_NAME", "canary-run")
    Path("mine.yaml").write_text(f"extends: classification\n{lines}\n")
    recipe = load_recipe("mine.yaml", ["load_path=/canary/model", "train_file=/canary/rows.csv"])
    Path("stored.yaml").write_text(to_yaml(recipe))
    for one in (recipe, load_recipe("stored.yaml")):
        public = flatten(public_recipe(to_plain(one), one.private_keys))
        assert {key for key, value in public.items() if value == HIDDEN} == {"load_path", "save_folder", *hidden}
        assert not leaks({"recipe": json.dumps(public).encode()})


def test_a_failure_is_told_by_its_kind_and_a_warning_only_if_it_has_nothing_private():
    assert public_cause("Traceback\nerror: rank 1: Out of memory (canary)") == "Out of memory"
    assert public_cause("error: canary") is None
    recipe = {"task": "classification", "sheet": "canary"}
    warnings = ("It predicts one class.", "The sheet canary is empty.", "See /home/me.")
    assert [is_public_warning(text, recipe, ["sheet"]) for text in warnings] == [True, False, False]
    assert not is_public_warning(warnings[0], {"task": {"_target_": "own.Task"}}, [])


def test_nothing_private_is_on_the_page_of_a_sweep_or_a_suite(trained):
    """Each job's folder is as a failed job leaves it."""
    grid = ["data_local=/canary/a,/canary/b", "callbacks.own._target_=own.Own", "callbacks.own.key=canary1,canary2"]
    sweep = load_sweep("test/main", [*grid, "optimizer.lr=1e-3,${oc.env:NUMBER}", "run_name=${oc.env:NAME}"])
    keys = "train_file: '${oc.env:NAME}.csv', optimizer.eps: '${oc.env:NUMBER}'"
    Path("suite.yaml").write_text(f"name: ${{oc.env:NAME}}\nseeds: 1\ntasks: {{reviews: {{{keys}}}}}\n")
    suite = load_suite("suite.yaml", ["/canary/a/model", "/canary/b/model", "random"])
    for jobs, shown in ((sweep, b"optimizer.lr=1e-3"), (suite, b"model (2)")):
        for job in jobs.jobs:
            write_lines(Path(job.folder, "recipe.yaml"), [to_yaml(job.recipe)])
        with pytest.raises(Exception, match=r"job\(s\) failed"):
            write_results(jobs, [], dict.fromkeys(jobs.jobs, "/canary/a is no corpus."))
        page = Path(jobs.folder, "report.html").read_bytes()
        assert shown in page
        assert not leaks({"page": page})
