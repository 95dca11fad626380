"""Compares fine-tuning's defaults with a small sweep and the baselines: `python scripts/finetuning_trials.py DATA OUT`.

Each finished job is a line of the results file, with the settings that it ran with. A job whose settings are there is
skipped, and an interrupted one resumes, so the same command goes on where it stopped. It ends by printing the table.
"""

import argparse
import contextlib
import fnmatch
import hashlib
import json
import random
import re
import shutil
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

import bert_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.options import flatten, to_plain
from bert_recipes.runlog import RESULTS
from bert_recipes.training.resolve import resolve

CLASSES, TAGS = "classification", "token-classification"
TASKS = {
    "norwegian-sentiment": (CLASSES, "norwegian/sentiment/{}.jsonl"),
    "norwegian-names": (TAGS, "norwegian/ner/{}.conll"),
    "yoruba-sentiment": (CLASSES, "yoruba/sentiment/{}.jsonl"),
    "yoruba-names": (TAGS, "yoruba/ner/{}.conll"),
    "sst2": (CLASSES, "labelled/sst2/{}.tsv"),
    "wnut17": (TAGS, "labelled/wnut17/{}.conll"),
}
METRIC = {CLASSES: "macro_f1", TAGS: "f1"}
PRETRAINING_STEPS = {"norwegian": 1700, "yoruba": 800}
FEW = "500"
DEFAULTS = "defaults"
# The keys that a job is known by, beside its model and its data.
SETTINGS = ("optimizer", "scheduler", "algorithms", "max_", "global_train", "class_weights", "seed", "freeze")
# Every job is scored once, at its end, so that no score was chosen on the file that it is measured on.
SCORED_ONCE = {"eval_interval": "1dur", "callbacks.early_stopper": "null"}


# With None, it is `encoder-tiny`, pre-trained on the task's language.
SOURCES = {
    "tiny": None,
    "minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "small": "sentence-transformers/all-MiniLM-L6-v2",
    "base": "google-bert/bert-base-cased",
}
SHORT_KEYS = {
    "lr": "optimizer.lr",
    "embeddings": "optimizer.embedding_lr_scale",
    "length": "max_duration",
    "weights": "class_weights",
}
# What each trial changes from the defaults. A trial of a published model takes 5 to 20 minutes on one core.
SWEEPS = {
    "tiny/norwegian-sentiment/500": ["lr=2e-3,embeddings=4", "lr=2e-3,embeddings=0.1", "lr=7e-4,embeddings=4"],
    "tiny/norwegian-sentiment/all": ["lr=2e-3,embeddings=4"],
    "tiny/norwegian-names/500": ["embeddings=4", "embeddings=0.1", "length=20ep"],
    "tiny/norwegian-names/all": ["embeddings=4", "embeddings=4,length=8ep"],
    "tiny/yoruba-sentiment/500": ["lr=2e-3,embeddings=4", "lr=2e-3,embeddings=0.1", "lr=7e-4,embeddings=4"],
    "tiny/yoruba-sentiment/all": ["lr=2e-3,length=6ep"],
    "tiny/yoruba-names/500": ["embeddings=4", "embeddings=0.1", "length=20ep"],
    "tiny/yoruba-names/all": ["embeddings=4", "length=12ep"],
    "minilm/norwegian-sentiment/500": ["lr=2e-4"],
    "minilm/norwegian-sentiment/all": ["length=1ep,weights=null"],
    "minilm/norwegian-names/500": ["lr=4e-4"],
    "minilm/norwegian-names/all": ["lr=4e-4"],
    "minilm/yoruba-sentiment/500": ["lr=2e-4"],
    "minilm/yoruba-sentiment/all": ["lr=2e-4,length=2ep"],
    "minilm/yoruba-names/500": ["lr=4e-4"],
    "minilm/yoruba-names/all": ["lr=4e-4,length=3ep"],
    "base/sst2/500": ["lr=6e-5"],
    "small/wnut17/500": ["lr=4e-4"],
}


class Job(NamedTuple):
    model: str
    task: str
    rows: str
    trial: str

    @property
    def name(self) -> str:
        return "/".join(self)

    @property
    def keys(self) -> dict[str, str]:
        changes = [] if self.trial == DEFAULTS else [change.split("=") for change in self.trial.split(",")]
        return {SHORT_KEYS[key]: value for key, value in changes}


def tiny_encoder(language: str, args: argparse.Namespace) -> Path:
    """Returns the export of `encoder-tiny` for a language, and pre-trains it if it is not there."""
    folder = args.out / f"tiny-{language}"
    if not (folder / "model").exists():
        text = args.data / language / "text"
        if not (folder / "corpus/manifest.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            bert_recipes.tokenizer(dataset=text, vocab_size=8192, out=folder / "tokenizer")
            bert_recipes.convert(dataset=text, tokenizer=folder / "tokenizer", out_root=folder / "corpus")
        keys = {"max_duration": f"{PRETRAINING_STEPS[language]}ba", "eval_interval": "1dur", "probes": None}
        bert_recipes.train("encoder-tiny", **keys, data_local=folder / "corpus", save_folder=folder / "run")
        bert_recipes.export(folder / "run", folder / "model")
    return folder / "model"


def training_file(job: Job, args: argparse.Namespace) -> Path:
    whole = args.data / TASKS[job.task][1].format("train")
    if job.rows != FEW:
        return whole
    is_conll = whole.suffix == ".conll"
    rows = re.split(r"\n\s*\n" if is_conll else "\n", whole.read_text("utf-8").strip())
    header = [rows.pop(0)] if whole.suffix == ".tsv" else []
    few = args.out / f"{job.task}-{FEW}{whole.suffix}"
    sample = [*header, *random.Random(0).sample(rows, int(FEW))]
    few.write_text(("\n\n" if is_conll else "\n").join(sample) + "\n", "utf-8")
    return few


def effective_settings(job: Job, overrides: list[str]) -> dict:
    values = flatten(to_plain(resolve(load_recipe(TASKS[job.task][0], overrides)).recipe))
    return {key: value for key, value in values.items() if key.startswith(SETTINGS) and value is not None}


def read_results(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(job: Job, args: argparse.Namespace) -> None:
    recipe, files = TASKS[job.task]
    source = SOURCES[job.model] or tiny_encoder(job.task.partition("-")[0], args)
    keys = {"load_path": source, "train_file": training_file(job, args), "eval_file": args.data / files.format("dev")}
    overrides = [f"{key}={value}" for key, value in {**keys, **job.keys, **SCORED_ONCE, "save_folder": "null"}.items()]
    known_by = {"model": job.model, "task": job.task, "rows": job.rows, "settings": effective_settings(job, overrides)}
    same = [line for line in read_results(args.results) if known_by.items() <= line.items()]
    if any(line["trial"] == job.trial for line in same):
        return
    folder = args.out / "jobs" / hashlib.sha256(json.dumps(known_by, sort_keys=True).encode()).hexdigest()[:16]
    line = same[0] if same else {**known_by, **train(recipe, overrides, folder)}
    with args.results.open("a") as file:
        print(json.dumps({**line, "trial": job.trial}), file=file)
    shutil.rmtree(folder, ignore_errors=True)


def train(recipe: str, overrides: list[str], folder: Path) -> dict:
    """Returns the score, and those of the baselines."""
    metric, began = METRIC[recipe], time.process_time()
    bert_recipes.train(recipe, *overrides, save_folder=folder, save_interval="10m")
    results = json.loads((folder / RESULTS).read_text("utf-8"))
    return {
        "score": round(100 * results[metric], 2),
        "baselines": {name: round(100 * own[metric], 2) for name, own in results.get("baselines", {}).items()},
        "cpu_seconds": round(time.process_time() - began),
    }


def print_table(jobs: list[Job], lines: list[dict]) -> None:
    newest = {(line["model"], line["task"], line["rows"], line["trial"]): line for line in lines}
    table, gaps = [], []
    for case in dict.fromkeys(job[:3] for job in jobs):
        trials = [job.trial for job in jobs if job[:3] == case]
        if not (done := {trial: newest[(*case, trial)] for trial in trials if (*case, trial) in newest}):
            continue
        baselines = {name: score for line in done.values() for name, score in line["baselines"].items()}
        scores = {trial: line["score"] for trial, line in done.items()}
        best = max(scores, key=scores.__getitem__)
        found = [scores.get(DEFAULTS), scores[best], best, f"{len(scores)} of {len(trials)}"]
        table.append([*case, *found, baselines.get("linear"), baselines.get("majority")])
        gaps += [scores[best] - scores[DEFAULTS]] if DEFAULTS in scores and len(scores) > 1 else []
    headers = ["Model", "Task", "Rows", "Defaults", "Sweep's best", "Its changes", "Runs", "Linear", "Commonest"]
    print(tabulate(table, headers, "github", floatfmt=".1f"))
    if gaps:
        print(f"\nThe sweep's best leads the defaults by {statistics.mean(gaps):.1f} on average, in {len(gaps)} cases.")


def main() -> None:
    jobs = [Job(*case.split("/"), trial) for case, trials in SWEEPS.items() for trial in (DEFAULTS, *trials)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has the tasks' files")
    parser.add_argument("out", type=Path, help="for the pre-trained encoders, the running job and the log")
    parser.add_argument("--results", type=Path, help="the default is results.jsonl in OUT")
    patterns = f"run in this order, with names such as {jobs[0].name}; none: only print"
    parser.add_argument("--only", nargs="*", default=["*"], metavar="PATTERN", help=patterns)
    args = parser.parse_args()
    args.results = args.results or args.out / "results.jsonl"
    args.out.mkdir(parents=True, exist_ok=True)
    named = {job.name: job for job in jobs}
    for name in dict.fromkeys(name for pattern in args.only for name in fnmatch.filter(named, pattern)):
        print(name, flush=True)
        with (args.out / "log").open("a", 1) as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            run(named[name], args)
    print_table(jobs, read_results(args.results))


if __name__ == "__main__":
    main()
