"""Repeats the trials in docs/performance.md: `python scripts/time_to_quality.py CORPUS OUT --data FOLDER`.

Each trial is a run on one thread, followed by `bert-recipes evaluate`.
Those that need a GPU run only if `--only` names them.
A finished trial is skipped, and an interrupted one resumes.
To use more cores, start more copies with different `--only`.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from trials import MODERNBERT_START, TRIALS, modernbert_settings

SHARED = "device=cpu eval_interval=0.25dur eval_subset_num_batches=16 save_interval=200ba probes=null"
LIMIT = 1000  # Of passages, of pairs, and of the probe's sentences.


@dataclass(frozen=True)
class Result:
    minutes: float  # Of the steps, and of counting for the embeddings.
    tokens: int
    scores: dict[str, float]


def bert_recipes(*words: object, output: Path) -> None:
    """Runs a command on one thread, and adds what it prints to `output`."""
    command = [Path(sys.executable).parent / "bert-recipes", *map(str, words)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with output.open("a") as file:
        subprocess.run(command, check=True, stdout=file, env=environment)


def log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")


def draw_modernbert(corpus: Path, folder: Path, settings: dict[str, float]) -> Path:
    """Saves an untrained ModernBERT. Unlike ours, its layers that write to the residual stream start smaller."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(corpus / "tokenizer")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "cls", "sep", "bos", "eos")}
    transformers.set_seed(17)
    config = transformers.ModernBertConfig(**settings, **ids, vocab_size=len(tokenizer))
    transformers.ModernBertForMaskedLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run(name: str, corpus: Path, data: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    folder = out / name
    words = TRIALS[name]
    if MODERNBERT_START in words:
        start = draw_modernbert(corpus, out / f"{name}-start", modernbert_settings(name))
        words = words.replace(MODERNBERT_START, str(start))
    recipe, *overrides = words.split()
    places = [f"data_local={corpus}", f"save_folder={folder}"]
    bert_recipes("train", recipe, *SHARED.split(), *overrides, *places, output=log_of(folder))
    tagged = [data / "labelled" / "ud-ewt" / f"{split}.conllu.xz" for split in ("train", "dev")]
    measures = ["--text", corpus, "--probe", *tagged, "--pairs", data / "pairs" / "blimp.jsonl"]
    unfinished = folder / "scores.unfinished"
    unfinished.unlink(missing_ok=True)
    bert_recipes("evaluate", folder, *measures, "--limit", LIMIT, "--json", output=unfinished)
    unfinished.rename(folder / "scores.json")


def result(folder: Path) -> Result:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = {line["step"]: line for line in lines if "seconds" in line}  # A step that was repeated counts once.
    seconds, tokens = (sum(line[key] for line in steps.values()) for key in ("seconds", "tokens"))
    if counting := re.search(r"embeddings: made in ([\d.]+) s", log_of(folder).read_text()):
        seconds += float(counting[1])
    return Result(seconds / 60, tokens, json.loads((folder / "scores.json").read_text()))


def print_table(results: dict[str, Result]) -> None:
    print(f"{'trial':<28} minutes  tokens/s   loss  word order  POS probe  BLiMP")
    for name, own in results.items():
        order, probe, pairs = (100 * own.scores[key] for key in ("word_order", "probe_accuracy", "pairs_accuracy"))
        print(
            f"{name:<28}{own.minutes:8.2f}{own.tokens / own.minutes / 60:10,.0f}{own.scores['loss']:7.3f}"
            f"{order:12.1f}{probe:11.1f}{pairs:7.1f}"
        )


def plot(results: dict[str, Result], path: str) -> None:
    """Each marker is a finished run, since a run that is stopped early has not had its learning rate's decay."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    groups = {
        "encoder-tiny": ("encoder-*-seed*", "o", "#2166ac"),
        "ModernBERT": ("peer-modernbert", "s", "#1b7837"),
        "mosaic-bert-small-fast": ("peer-mosaic", "D", "#b35806"),
        "Stock BERT": ("peer-bert", "^", "#762a83"),
    }
    panels = (("loss", "masked-LM loss", 1), ("probe_accuracy", "POS probe, %", 100))
    for axes, (key, title, factor) in zip(figure.subplots(1, 2), panels, strict=True):
        for label, (pattern, marker, colour) in groups.items():
            runs = [results[name] for name in fnmatch.filter(results, pattern)]
            if not runs:
                continue
            scores = [factor * own.scores[key] for own in runs]
            axes.plot([own.minutes for own in runs], scores, marker, color=colour, label=label)
            if len(runs) == 1:
                axes.axhline(scores[0], color=colour, linestyle=":", linewidth=1)
        axes.set(xlabel="minutes of training on one core", ylabel=title, xlim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(groups), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, help="has pairs/blimp.jsonl and labelled/ud-ewt. Without it, nothing runs")
    on_cpu = [name for name, words in TRIALS.items() if "device=gpu" not in words]
    parser.add_argument("--only", nargs="+", default=on_cpu, metavar="PATTERN", help="of the names in trials.py")
    parser.add_argument("--plot", help="a PNG file for quality against time")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.only if not fnmatch.filter(TRIALS, pattern)]:
        parser.error(f"No trial matches {unknown[0]}. They are: {', '.join(TRIALS)}")
    names = [name for pattern in args.only for name in fnmatch.filter(TRIALS, pattern)]
    for name in names:
        if args.data and not (args.out / name / "scores.json").exists():
            print(f"running {name}", file=sys.stderr)
            run(name, args.corpus, args.data, args.out)
    results = {name: result(args.out / name) for name in names if (args.out / name / "scores.json").exists()}
    print_table(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
