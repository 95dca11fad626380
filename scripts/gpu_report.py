"""`make gpu-report`: what a rented card computes, and how fast. It needs no network, and ends within 9 minutes.

Each part is a process with a time limit. The report is written again after each, whatever became of it.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1
TARGET_TOKENS_A_SECOND = 600_000  # For encoder-base on an H100.
CONFIG = "model.model_config"
TRAINING = (
    "encoder-base device=gpu global_train_batch_size=1024 max_duration=40ba causal_until=null eval_interval=0ba "
    "eval_subset_num_batches=1 probes=null save_interval=0ba"
)
OUR_OPTIONS = "pre_norm use_bias type_vocab_size alibi_slopes layer_windows rope_theta local_rope_theta layer_norm_eps"
UNTIMED_STEPS = 5


class Failed(Exception):
    """A part has no result, or a bad one. The second argument, if there is one, is what it did measure."""


class Shell:
    """Runs Python processes for one part, with one log and one deadline."""

    def __init__(self, log: Path, seconds: float) -> None:
        self.log = log
        self._deadline = time.monotonic() + seconds

    def python(self, *words: object) -> tuple[int, str]:
        """Returns the exit status and the standard output."""
        paths = os.pathsep.join(filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        with self.log.open("a") as log, tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, words)], stdout=output, stderr=log, env=environment, start_new_session=True
            )
            try:
                process.wait(self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise Failed("it ran out of time") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                output.seek(0)
                printed = output.read()
                log.write(printed)
        return process.returncode, printed

    def checked(self, *words: object) -> str:
        status, printed = self.python(*words)
        if status:
            raise Failed(f"it ended with status {status}")
        return printed


def doctor(shell: Shell, scratch: Path, args: argparse.Namespace) -> Any:
    report = json.loads(shell.python("-m", "bert_recipes.cli.doctor", "--json", "--device", "gpu")[1])
    if failed := [check["name"] for check in report["checks"] if check["status"] == "failed"]:
        raise Failed(f"these checks failed: {', '.join(failed)}", report)
    return report


def tests(shell: Shell, scratch: Path, args: argparse.Namespace) -> Any:
    workers = ["-n", min(os.cpu_count() or 1, 8)] if importlib.util.find_spec("xdist") else []
    places = [ROOT / "tests/gpu", ROOT / "tests/model/test_attention.py", "--junitxml", scratch / "tests.xml"]
    status, _ = shell.python("-m", "pytest", "-m", "gpu", *workers, *places)
    outcomes: dict[str, list[str]] = {"passed": [], "failure": [], "error": [], "skipped": []}
    for case in ElementTree.parse(scratch / "tests.xml").iter("testcase"):
        outcomes[next((child.tag for child in case if child.tag in outcomes), "passed")].append(case.attrib["name"])
    if status or not outcomes["passed"]:
        raise Failed(", ".join(f"{kind}: {len(names)}" for kind, names in outcomes.items()), outcomes)
    return outcomes


def benchmark(shell: Shell, scratch: Path, args: argparse.Namespace) -> Any:
    flags = ["--json", "--device", "gpu", "--rounds", 3, "--models", "modernbert", "encoder"]
    return json.loads(shell.checked("-m", "bert_recipes.cli.benchmark", "step", *flags))


def prepare(scratch: Path, corpus: Path | None, overrides: list[str]) -> None:
    """Writes an untrained encoder-base, and without `corpus` converts the source of Python's standard library."""
    from bert_recipes.cli.main import main as command
    from bert_recipes.cli.main import run_rank

    if corpus is None:
        library = Path(sysconfig.get_path("stdlib"))
        files = [path for path in sorted(library.rglob("*.py")) if not {"site-packages", "test"} & {*path.parts}]
        texts = (" ".join(path.read_text("ascii", "ignore").split()) for path in files)
        text, tokenizer, corpus = scratch / "text.jsonl", scratch / "tokenizer", scratch / "corpus"
        text.write_text("".join(json.dumps({"text": own}) + "\n" for own in texts if own))
        command(["tokenizer", f"--dataset={text}", f"--out={tokenizer}", "--vocab_size=32768"])
        flags = [f"--tokenizer={tokenizer}", "--max_seq_len=128", "--val_fraction=0.05"]
        command(["convert", f"--dataset={text}", f"--out_root={corpus}", *flags])
    run = [*TRAINING.split(), *overrides, f"data_local={corpus}", f"save_folder={scratch}/start", "device=cpu"]
    run_rank(
        [*run, "max_duration=1ba", "global_train_batch_size=1", "optimizer.name=decoupled_adamw", "eval_loader=null"]
    )
    command(["export", f"{scratch}/start", f"{scratch}/model"])


def course(folder: Path) -> dict[str, float]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    timed = steps[UNTIMED_STEPS:]
    medians = ("seconds", "data_seconds", "compute_seconds", "optimizer_seconds", "mfu")
    return {
        "tokens_per_second": sum(line["tokens"] for line in timed) / sum(line["seconds"] for line in timed),
        **{key: statistics.median(line[key] or 0 for line in timed) for key in medians},
        "first_loss": steps[0]["loss"],
        "last_loss": steps[-1]["loss"],
        "eval_loss": next(line["eval_loss"] for line in reversed(lines) if "eval_loss" in line),
    }


def training(shell: Shell, scratch: Path, args: argparse.Namespace) -> Any:
    """Trains encoder-base, and then the same model from the same weights in the ModernBERT class of transformers."""
    corpus = ["--corpus", args.corpus] if args.corpus else []
    shell.checked(__file__, "--prepare", scratch, *corpus, "--overrides", *args.overrides)
    run = [*TRAINING.split(), f"data_local={args.corpus or scratch / 'corpus'}", *args.overrides]
    unset = (*OUR_OPTIONS.split(), "hidden_dropout_prob", "classifier_transform")
    models = {
        "encoder": [],
        "modernbert": ["model.name=hf_bert", "unigram_bias=null", *(f"{CONFIG}.{name}=null" for name in unset)],
    }
    results: dict[str, Any] = {"target_tokens_per_second": TARGET_TOKENS_A_SECOND}
    for name, overrides in models.items():
        try:
            shell.checked(
                ROOT / "main.py", *run, *overrides, f"load_path={scratch}/model", f"save_folder={scratch / name}"
            )
        except Failed as error:
            raise Failed(f"{name}: {error}", results) from None
        results[name] = course(scratch / name)
    return results


class Part(NamedTuple):
    run: Callable[[Shell, Path, argparse.Namespace], Any]
    share: float  # Of the time that is left to it and the later parts, by weight.
    packages: tuple[str, ...]


MODEL_STACK = ("torch", "transformers")
TRAINING_STACK = (*MODEL_STACK, "composer", "streaming", "omegaconf", "pydantic")
PARTS = {
    "benchmark": Part(benchmark, 3, MODEL_STACK),
    "training": Part(training, 5, TRAINING_STACK),
    "doctor": Part(doctor, 4, MODEL_STACK),
    "tests": Part(tests, 3, (*TRAINING_STACK, "pytest", "hypothesis")),
}


def attempt(part: Part, shell: Shell, args: argparse.Namespace) -> dict[str, Any]:
    if missing := [name for name in part.packages if not importlib.util.find_spec(name)]:
        return {"status": "skipped", "detail": f"it needs {', '.join(missing)}"}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return {"status": "ok", "result": part.run(shell, Path(scratch), args)}
        except Failed as error:
            detail, result = (*error.args, None)[:2]
        except Exception as error:  # A process that crashed has left no JSON, or half of it.
            detail, result = f"{type(error).__name__}: {error}", None
    return {"status": "failed", "detail": f"{detail}. See {shell.log.name}.", "result": result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="a folder for report.json and the logs")
    parser.add_argument("--corpus", type=Path, help="shards to train on; by default, Python's own source")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--seconds", type=float, default=530, help="for all parts together")
    parser.add_argument("--overrides", nargs="*", default=[], metavar="key=value", help="for the training")
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prepare:
        return prepare(args.prepare, args.corpus, args.overrides)
    deadline = time.monotonic() + args.seconds
    args.out.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "parts": {}}
    for number, name in enumerate(args.parts):
        began = time.monotonic()
        # A part may take up to half as much again as its share, which those before it usually leave.
        share = min(1.5 * PARTS[name].share / sum(PARTS[later].share for later in args.parts[number:]), 1)
        log = args.out / f"{name}.log"
        log.write_text("")
        outcome = attempt(PARTS[name], Shell(log, share * (deadline - began)), args)
        report["parts"][name] = {**outcome, "seconds": round(time.monotonic() - began, 1)}
        unfinished = args.out / "report.unfinished"
        unfinished.write_text(json.dumps(report, indent=1) + "\n")
        unfinished.replace(args.out / "report.json")
        print(
            f"{outcome['status']:<8} {name} ({time.monotonic() - began:.0f} s) {outcome.get('detail', '')}", flush=True
        )
    print(f"The report is {args.out / 'report.json'}")
    sys.exit(any(part["status"] == "failed" for part in report["parts"].values()))


if __name__ == "__main__":
    main()
