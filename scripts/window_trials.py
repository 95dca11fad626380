"""Compares attention windows and RoPE bases: `python scripts/window_trials.py DATA OUT --corpora en=prose no=reviews`.

A trial pre-trains `encoder-tiny`'s recipe at 128 tokens, scores it at 512, and fine-tunes it on its language's tasks.
A finished trial is skipped, and an interrupted one resumes.
"""

import argparse
import contextlib
import fnmatch
import json
import multiprocessing
import os
import statistics
from pathlib import Path

import bert_recipes

STOCK = {"type_vocab_size": 0, "alibi_slopes": [], "neighbour_mixing": False, "input_mixing": False}


def stock(windows: list[int], theta: float, local_theta: float | None) -> dict:
    return {**STOCK, "layer_windows": windows, "rope_theta": theta, "local_rope_theta": local_theta}


# A name gives the period of the global layers, the window to each side, and the global and the local base.
MODELS = {
    "alibi": {**stock([0], 1e4, None), "type_vocab_size": 2, "alibi_slopes": [0.5, 0.02], "neighbour_mixing": True},
    "3-4-10k-100": stock([0, 4, 4], 1e4, 100),
    "3-64-160k-10k": stock([0, 64, 64], 1.6e5, 1e4),
    "3-16-10k-1k": stock([0, 16, 16], 1e4, 1e3),
    "4-2-10k-100": stock([0, 2, 2, 2], 1e4, 100),
    "3-8-10k-100": stock([0, 8, 8], 1e4, 100),
    "3-4-160k-10k": stock([0, 4, 4], 1.6e5, 1e4),
}
SIZES = {
    128: {},
    256: {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512, "initializer_range": 0.025},
}
TAGGING, CLASSES = "encoder-token-classification", "encoder-classification"
# For each task: its recipe, its files, its steps and its metric.
TASKS = {
    "en": {
        "UD tags": (TAGGING, "labelled/ud-ewt/{}.conllu.xz", 200, "accuracy"),
        "WNUT17 names": (TAGGING, "labelled/wnut17/{}.conll", 400, "f1"),
    },
    "no": {
        "NorNE names": (TAGGING, "norwegian/ner/{}.conll", 400, "f1"),
        "NoReC sentiment": (CLASSES, "norwegian/sentiment/{}.jsonl", 200, "macro_f1"),
    },
}
SEEDS = (17, 18, 19)  # Of pre-training.
FINE_TUNING_SEEDS = (1, 2)
TRIALS = [
    f"{language}_{width}_{model}_{seed}" for seed in SEEDS for width in SIZES for language in TASKS for model in MODELS
]


def run(name: str, args: argparse.Namespace) -> None:
    language, width, model, seed = name.split("_")
    folder = args.out / name
    config = {**MODELS[model], **SIZES[int(width)], "input_mixing": model == "alibi" and width == "256"}
    shared = {"eval_interval": "0ba", "probes": None, "device": args.device, "device_train_microbatch_size": 32}
    loaders = {f"{kind}_loader": {"num_workers": 0} for kind in ("train", "eval")}
    text = {**shared, **loaders, "data_local": args.corpora[language]}
    plain = {"compile": False}
    length = {"max_duration": f"{args.steps}ba"}
    first = bert_recipes.train(
        "encoder-tiny", **text, **length, model={**plain, "model_config": config}, seed=int(seed), save_folder=folder
    )
    scores = {"loss": first.metrics["loss"]}
    unmoved = {"max_duration": "1ba", "optimizer": {"lr": 1e-9}, "global_train_batch_size": 8, "save_folder": None}
    longer = bert_recipes.train("encoder-512", **text, **unmoved, model=plain, load_path=folder)
    scores["loss at 512"] = longer.metrics["loss"]
    for task, (recipe, files, steps, metric) in TASKS[language].items():
        keys = {**shared, "load_path": folder, "max_duration": f"{steps}ba", "save_folder": None}
        keys |= {"train_file": args.data / files.format("train"), "eval_file": args.data / files.format("dev")}
        runs = (bert_recipes.train(recipe, **keys, seed=10 * int(seed) + own) for own in FINE_TUNING_SEEDS)
        scores[task] = 100 * statistics.mean(own.metrics[metric] for own in runs)
    (args.out / f"{name}.json").write_text(json.dumps(scores))


def run_with_log(name: str, args: argparse.Namespace) -> None:
    with (
        (args.out / f"{name}.log").open("a", 1) as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        run(name, args)


def print_means(out: Path) -> None:
    by_model: dict[str, list[dict[str, float]]] = {}
    for path in sorted(out.glob("*.json")):
        by_model.setdefault(path.stem.rpartition("_")[0], []).append(json.loads(path.read_text()))
    for name, runs in by_model.items():
        means = (f"{key} {statistics.mean(own[key] for own in runs):.2f}" for key in runs[0])
        print(f"{name:<22} {len(runs)} seed(s)  {'  '.join(means)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has the tasks' files")
    parser.add_argument("out", type=Path)
    parser.add_argument("--corpora", nargs="+", default=[], metavar="LANGUAGE=FOLDER", help="none: only print")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help=f"of names such as {TRIALS[0]}")
    parser.add_argument("--steps", type=int, default=1700, help="of pre-training")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    args = parser.parse_args()
    args.corpora = dict(pair.split("=") for pair in args.corpora)
    args.out.mkdir(parents=True, exist_ok=True)
    names = dict.fromkeys(name for pattern in args.only for name in fnmatch.filter(TRIALS, pattern))
    left = [name for name in names if name[:2] in args.corpora and not (args.out / f"{name}.json").exists()]
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        pool.starmap(run_with_log, [(name, args) for name in left], chunksize=1)
    print_means(args.out)


if __name__ == "__main__":
    main()
