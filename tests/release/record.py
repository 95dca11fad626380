"""Stores small files that a release made, what it did with them, and its public surface.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release/src:tests .venv/bin/python tests/release/record.py tests/release/COMMIT

test_release.py makes the same observations with today's code. A release's folder is written once, and never changed.
"""

import argparse
import contextlib
import inspect
import io
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import helpers
import torch
from starlette.testclient import TestClient

from bert_recipes import model
from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe
from bert_recipes.encoders.loading import restore
from bert_recipes.inference.server import Limits, build_app
from bert_recipes.options import all_keys
from bert_recipes.tasks.catalog import predictor_for

COMMANDS = "tokenizer convert merge plan train report glue export predict serve sagemaker benchmark".split()  # noqa: SIM905
CLASSES = ["Config", "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
CLASSES = [f"MosaicBert{name}" for name in (*CLASSES, "ForQuestionAnswering")]

_SIZES = {"hidden_size": 16, "intermediate_size": 16}
_RUN = ["device=cpu", "data_local=corpus", "max_seq_len=32", "max_duration=6ba", "eval_interval=3ba"]
_RUN += [f"model.model_config.{name}={size}" for name, size in _SIZES.items()]
RUNS = {
    "stopped": ["test/main", *_RUN, "save_folder=stopped"],
    "stopped-muon": ["test/main", *_RUN, "save_folder=stopped-muon", "optimizer.name=muon"],
    "tuned": [
        *("classification", "load_path=export", "train_file=train.csv", "eval_file=dev.csv", "save_folder=tuned"),
        *("device=cpu", "optimizer.lr=5e-3", "global_train_batch_size=8", "max_duration=3ep"),
    ],
}
_ENCODER = [own for own in _RUN if not own.startswith(("max_duration", "eval_interval"))]
_ENCODER += ["model.model_config.num_hidden_layers=2", "model.model_config.num_attention_heads=2", "precision=fp32"]
_ENCODER += ["probes=null", "train_loader.dataset.epoch_size=1024"]
# These leave the architecture to their recipes, and all but the first also the batch and the duration.
RUNS |= {
    "encoder-tiny": ["encoder-tiny", *_ENCODER, "max_duration=6ba", "save_folder=encoder-tiny"],
    "encoder-base": ["encoder-base", *_ENCODER, "stop_at=5ba", "save_folder=encoder-base"],
    "encoder-long": ["encoder-long", *_ENCODER, "stop_at=5ba", "load_path=encoder-base", "save_folder=encoder-long"],
}
TEXTS = ["w1 w2 [MASK] w4", "w11 [MASK] w13 w14 w15 w12"]


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        helpers.command(*arguments)
    return output.getvalue()


def run(name, *overrides):
    recipe, *own = RUNS[name]
    helpers.train(*own, *overrides, recipe=recipe)


def make_files():
    helpers.write_lines(Path("text/train.txt"), helpers.make_documents(120, longest=40))
    helpers.write_lines(Path("text/val.txt"), helpers.make_documents(20, longest=40, seed=1))
    helpers.write_csv("train.csv", helpers.labelled_rows(24))
    helpers.write_csv("dev.csv", helpers.labelled_rows(8, seed=1))
    helpers.command("tokenizer", "--dataset", "text", "--out", "tokenizer", "--vocab_size", 120)
    helpers.convert("text", "corpus", "--tokenizer", "tokenizer", "--max_seq_len", 32, 64, "--pack")
    run("stopped", "stop_at=3ba")
    run("stopped-muon", "stop_at=3ba")
    helpers.command("export", "stopped", "export")
    run("tuned", "stop_at=2ep")


def make_encoder_files():
    for name in ("encoder-tiny", "encoder-base", "encoder-long"):
        run(name, "stop_at=3ba")
    helpers.command("export", "encoder-tiny", "encoder-export")


def predictions(sources=("stopped", "tuned", "export")):
    """What each stored model predicts, as `predict --json` prints it."""
    found = {}
    for source in sources:
        lines = printed("predict", source, *TEXTS, "--json", "--device", "cpu", "--top_k", 2).splitlines()
        found[source] = [json.loads(line) for line in lines]
    return found


def resumed(name):
    """The losses that a stopped run logs to its end, and the size of each weight there."""
    run(name)
    return {
        "losses": [line["loss"] for line in helpers.metrics(name)],
        "eval_losses": [line["eval_loss"] for line in helpers.metrics(name, "eval_loss")],
        "norms": {key: float(value.norm()) for key, value in helpers.state(name)["model"].items()},
    }


def flags_of(*command):
    """Each flag and positional argument of a command, with the values that it is limited to."""
    found = {}

    def note_flags(parser, file=None):
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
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
        "export": json.loads(Path("export/config.json").read_text())["bert_recipes"],
        "checkpoint": dict.fromkeys(torch.load("stopped/latest-rank0.pt", weights_only=False)["bert_recipes"]),
        "predict": predictions(),
        "plan": json.loads(printed("plan", *RUNS["stopped"], "device=gpu", "--gpu", "h100", "--price", 2, "--json")),
        "benchmark": json.loads(
            printed("benchmark", "--cases", "1x64,8,2", "--rounds", 1, "--device", "cpu", "--json")
        ),
        "/ping": client.get("/ping").json(),
        "/invocations": client.post("/invocations", json={"inputs": TEXTS}).json(),
    }
    return {name: key_paths(document) for name, document in documents.items()}


def flags():
    commands = [[command] for command in COMMANDS] + [["sagemaker", "submit"]]
    return {" ".join(command): flags_of(*command) for command in commands}


def recipe_keys():
    return {
        "pre-training": [*all_keys(PretrainingRecipe)],
        "fine-tuning": [*all_keys(LabelledRecipe)],
        "names": [*shipped_recipes()],
    }


def python_arguments():
    """The named arguments of the public classes, in their order."""
    found = {}
    for name in CLASSES:
        for method in ("__init__", "forward", "for_vocabulary"):
            if function := getattr(getattr(model, name), method, None):
                parameters = inspect.signature(function).parameters.values()
                found[f"{name}.{method}"] = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    return found


def main(destination):
    torch.set_num_threads(1)
    scratch = Path("/tmp/bert-recipes")  # A fine-tuned run stores where its source was.
    for part in ("files", "surface"):
        (scratch / part).mkdir(parents=True)
    os.chdir(scratch / "files")
    make_files()
    make_encoder_files()
    shutil.copytree(".", destination / "files", symlinks=True, ignore=shutil.ignore_patterns(".lock"))
    record = {"predictions": predictions(("stopped", "tuned", "export", "encoder-base", "encoder-export"))}
    record["resumed"] = {name: resumed(name) for name in reversed(RUNS)}  # A later phase's source has not moved yet.
    os.chdir(scratch / "surface")
    record |= {"json_keys": json_keys(), "flags": flags(), "recipe_keys": recipe_keys(), "python": python_arguments()}
    (destination / "record.json").write_text(json.dumps(record, indent=1) + "\n")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
