"""A wrong path, key or flag is refused before torch is imported, and what is valid gets past those checks."""

import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, command, shell, write_csv, write_lines

from bert_recipes.config.checks import check_recipe_paths
from bert_recipes.config.load import load_recipe
from bert_recipes.paths import check_model
from bert_recipes.supervision.endings import Ending

_SUBMIT = "sagemaker submit --image i --role r --output s3://bucket/out --instance_type ml.g5.xlarge"
_FILES = "train_file=rows.csv eval_file=rows.csv"
_MISTAKES = {
    "train encoder-tiny data_local=corpsu": "The data folder corpsu does not exist",
    "train encoder-tiny data_local=cache data_remote=corpsu": "or set data_remote to where it is",
    "train encoder-tiny data_local=s3://bucket/corpus": "Pass it as data_remote",
    "train encoder-tiny data_local=corpus -n 2 eval_loader.dataset.local=corpsu": "The data folder corpsu",
    "train encoder-512 data_local=corpus load_path=runs/typo": "load_path runs/typo does not exist",
    "train encoder-512 data_local=corpus load_path=corpus": "load_path corpus does not exist or holds no checkpoint",
    "train encoder-tiny data_local=corpus tokenizer_name=./typo": "The tokenizer './typo' cannot be loaded",
    "train encoder-tiny data_local=corpus probes.pairs=typo.jsonl": "typo.jsonl is no file",
    "train encoder-tiny data_local=corpus max_durration=1ba": "Did you mean 'max_duration'",
    "train distillation data_local=corpus load_path=model task.teacher=runs/typo": "runs/typo does not exist",
    f"train classification load_path=runs/typo {_FILES}": "runs/typo does not exist or holds no checkpoint",
    "train classification load_path=model train_file=typo.csv": "typo.csv is no file",
    "train classification load_path=model train_file=rows.csv eval_file=[rows.csv,typo.csv]": "typo.csv is no file",
    f"train classification load_path=model {_FILES} test_file=typo.csv": "typo.csv is no file",
    "plan encoder-512 load_path=runs/typo": "load_path runs/typo does not exist",
    "plan data_local=corpsu --hours 2": "The data folder corpsu does not exist",
    "tokenizer --dataset typo.txt --out new": "--dataset: typo.txt does not exist",
    "tokenizer --import_file typo.txt --out new": "--import_file: typo.txt is no file",
    "convert --dataset ./typo --out_root new": "--dataset: typo does not exist",
    "convert --dataset rows.csv --out_root new --tokenizer ./typo": "The tokenizer './typo' cannot be loaded",
    "convert --dataset rows.csv --out_root new --tokeniser t": "Did you mean '--tokenizer'",
    "convert --out_root typo --add_length 1024": "typo has no manifest.json",
    "merge typo --out_root new": "typo has no manifest.json",
    "adapt runs/typo new --layers 1": "runs/typo does not exist",
    "adapt model new --add_tokens 5 --dataset typo.txt": "--dataset: typo.txt does not exist",
    "evaluate model random:runs/typo --text corpus": "runs/typo does not exist",
    "evaluate model --text typo": "--text: typo does not exist",
    "evaluate model --file typo.csv": "typo.csv is no file",
    "export runs/typo new": "runs/typo does not exist",
    "export model s3://bucket/model": "is no local folder",
    "predict typo.pt text": "typo.pt does not exist",
    "predict model --file typo.csv": "typo.csv is no file",
    "serve runs/typo --port 0": "runs/typo does not exist",
    "report runs/typo": "runs/typo",
    "suite typo.yaml model": "typo.yaml",
    "suite suite.yaml runs/typo": "runs/typo does not exist",
    "suite suite.yaml model tasks.rows.eval_file=typo.csv": "typo.csv is no file",
    "sweep encoder-tiny data_local=corpsu seed=1,2": "seed=1: The data folder corpsu does not exist",
    "glue mosaic-bert-base load_path=runs/typo": "runs/typo does not exist",
    "benchmark loader --corpus corpsu": "The data folder corpsu does not exist",
    "benchmark convert --dataset typo.txt": "--dataset: typo.txt does not exist",
    "benchmark --cases 4x100,8,8": "is not a case",
    "doctor --devise cpu": "Did you mean '--device'",
    f"{_SUBMIT} typo": "typo",
    f"{_SUBMIT} encoder-tiny data_remote=s3://bucket/corpus max_durration=1ba": "Did you mean 'max_duration'",
}


@pytest.fixture(autouse=True)
def places():
    write_lines(Path("model/config.json"), ["{}"])
    write_lines(Path("runs/begun/ep0-ba1-rank0.pt"), [""])
    write_lines(Path("suite.yaml"), ["tasks:", "  rows: {train_file: rows.csv, eval_file: rows.csv}"])
    write_csv("rows.csv", [("a text", "a label")])
    Path("corpus").mkdir()


def refusal_without_torch(*words):
    for name in ("torch", "transformers", "composer", "streaming"):
        write_lines(Path(f"blocked/{name}.py"), [f"raise SystemExit('{name} was imported')"])
    env = {"PYTHONPATH": "blocked", "S3_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    (line,) = shell(*words, status=2, env=env).stderr.splitlines()
    assert line.startswith("error: ")
    return line


@pytest.mark.parametrize(("arguments", "message"), _MISTAKES.items())
def test_a_command_refuses_without_torch(arguments, message):
    assert message in refusal_without_torch("bert-recipes", *shlex.split(arguments))


def test_a_node_with_a_wrong_path_starts_its_ranks_so_that_they_can_tell_the_other_nodes(monkeypatch):
    nodes = []

    def supervise(program, node, *rest):
        nodes.append(node)
        return Ending(2, "The ranks have met, and refuse.", 1), None

    monkeypatch.setattr("bert_recipes.api.ranks.supervise", supervise)
    cluster = "--world_size 2 --node_rank 1 --master_addr 127.0.0.1 --master_port 9"
    with pytest.raises(SystemExit):
        command("train", "encoder-tiny", "data_local=corpsu", "device=cpu", *cluster.split())
    assert [(node.ranks, node.node_rank) for node in nodes] == [(1, 1)]


def test_one_rank_refuses_without_torch():
    assert "corpsu" in refusal_without_torch(sys.executable, ROOT / "main.py", "encoder-tiny", "data_local=corpsu")


@pytest.mark.parametrize(
    "run",
    [
        "encoder-tiny data_local=empty-cache data_remote=s3://bucket/corpus",
        "encoder-tiny data_local=empty-cache data_remote=corpus",
        "encoder-tiny data_local=corpus tokenizer_name=google-bert/bert-base-cased",
        "encoder-512 data_local=corpus load_path=answerdotai/ModernBERT-base",
        "encoder-512 data_local=corpus load_path=s3://bucket/run",
        "encoder-512 data_local=corpus load_path=runs/begun/latest-rank0.pt",
        "encoder-512 data_local=corpus load_path=runs/gone save_folder=runs/begun",
        "encoder-512 data_local=corpus load_path=runs/gone save_folder=s3://bucket/run",
        f"classification load_path=bert-base-uncased {_FILES}",
        f"classification load_path=runs/gone save_folder=runs/begun {_FILES}",
        "classification load_path=model dataset=stanfordnlp/sst2",
        "embedding load_path=model train_file=rows.csv eval_file=corpus",
    ],
)
def test_hub_ids_remote_places_caches_and_resumes_pass(run):
    name, *overrides = run.split()
    assert check_recipe_paths(load_recipe(name, overrides)) is None


def test_a_plan_needs_no_corpus_and_a_model_may_be_under_the_home_folder(monkeypatch):
    elsewhere = load_recipe("encoder-tiny", ["data_local=absent", "probes.text=absent.txt"])
    assert check_recipe_paths(elsewhere, needs_corpus=False) is None
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert check_model("~/model") is None
