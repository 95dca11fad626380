"""The trials behind the fast recipes: `python scripts/time_to_quality.py CORPUS OUT [--only NAME...] [--plot FILE]`.

Runs each trial that OUT does not hold yet, on one thread, and prints a table. All of them take about three hours.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

MAIN = Path(__file__).resolve().parents[1] / "main.py"
CONFIG = "model.model_config"
SHARED = (
    f"{CONFIG}.num_hidden_layers=2 {CONFIG}.hidden_size=128 {CONFIG}.num_attention_heads=2 "
    f"{CONFIG}.intermediate_size=512 global_train_batch_size=32 eval_interval=0.25dur device=cpu"
)
BASELINE = "hf-bert-base device_train_microbatch_size=2"  # Small microbatches pad less, and are its fastest here.
SPARSE = "hf-bert-base model.sparse_head=true device_train_microbatch_size=8"
PUBLISHED = "mosaic-bert-base optimizer.lr=4e-3 max_duration=160ba"
NO_DROPOUT = f"{PUBLISHED} {CONFIG}.hidden_dropout_prob=0"
MUON = f"{NO_DROPOUT} optimizer.name=muon optimizer.lr=8e-3"
FAST = f"{MUON} {CONFIG}.initializer_range=0.08"
TRIALS = {
    **{f"hf-lr{lr}": f"{BASELINE} optimizer.lr={lr} max_duration=900ba" for lr in ("1e-3", "2e-3", "4e-3")},
    **{f"fast-lr{lr}": f"{MUON} optimizer.lr={lr} max_duration=450ba" for lr in ("4e-3", "8e-3", "1.6e-2")},
    **{f"fast-seed{seed}": f"{FAST} seed={seed} max_duration=400ba" for seed in (17, 18, 19)},
    "sparse-hf": f"{SPARSE} optimizer.lr=2e-3 max_duration=900ba",
    "a-published": PUBLISHED,
    "a-nodrop": NO_DROPOUT,
    "a-muon": MUON,
    "a-batch": f"{MUON} global_train_batch_size=16 max_duration=300ba",
    "a-heads": f"{MUON} {CONFIG}.num_attention_heads=8",
    "a-init": FAST,
    "a-init-batch": f"{FAST} global_train_batch_size=16 max_duration=300ba",
    "a-init-mask": f"{FAST} mlm_probability=0.15 max_duration=240ba",
    # Schedules: the run stops half-way, and is resumed with what follows `then`.
    "a-init-batch-up": f"{FAST} max_duration=5120sp global_train_batch_size=16 then global_train_batch_size=32",
    "a-init-mask-down": f"{FAST} mlm_probability=0.45 then mlm_probability=0.15",
}
Curve = list[tuple[float, float]]  # Minutes of training, without evaluation, and the validation loss then.


def run(name: str, corpus: str, out: Path) -> Curve:
    folder = out / name
    if not (folder / "done").exists():
        first, _, later = TRIALS[name].partition(" then ")
        recipe, *overrides = first.split()
        command = [sys.executable, MAIN, recipe, *SHARED.split(), *overrides, f"data_local={corpus}"]
        for stage in (["stop_at=0.5dur"], [later]) if later else ([],):
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            subprocess.run([*command, *stage, f"save_folder={folder}"], check=True, stdout=sys.stderr, env=environment)
        (folder / "done").touch()
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    elapsed = itertools.accumulate(line.get("seconds", 0) / 60 for line in lines)
    return [(minutes, line["eval_loss"]) for minutes, line in zip(elapsed, lines, strict=True) if "eval_loss" in line]


def plot(curves: dict[str, Curve], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes of training on one core", ylabel="validation loss")
    for prefix, label, colours in (
        ("hf-lr", "hf_bert, lr", ("#e08214", "#b35806", "#7f3b08")),
        ("fast-seed", "fast recipe, seed", ("#2166ac", "#4393c3", "#92c5de")),
    ):
        for name, colour in zip((name for name in curves if name.startswith(prefix)), colours, strict=False):
            axes.plot(*zip(*curves[name], strict=True), "o-", color=colour, label=f"{label} {name[len(prefix) :]}")
    if "sparse-hf" in curves:
        axes.plot(*zip(*curves["sparse-hf"], strict=True), "o--", color="#e08214", label="hf_bert, sparse head")
    target = min(curve[-1][1] for name, curve in curves.items() if name.startswith("hf-"))
    axes.axhline(target, color="grey", linestyle=":", label="stock hf_bert's best")
    axes.set_xlim(left=0)
    axes.set_ylim(6.1, 7.2)
    axes.legend(ncols=2, loc="lower right", fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out", type=Path)
    parser.add_argument("--plot", help="a PNG file for the loss against time")
    parser.add_argument("--only", nargs="+", choices=list(TRIALS), default=list(TRIALS), metavar="NAME")
    args = parser.parse_args()
    curves = {name: run(name, args.corpus, args.out) for name in args.only}
    for name, curve in curves.items():
        print(f"{name:<16}{curve[-1][0]:6.1f} min  {curve[-1][1]:.3f}")
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
