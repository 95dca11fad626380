"""`make demo`: from text to a filled mask, on the English that ships with Python. Nothing is downloaded."""

import ast
import csv
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

FOLDER = Path("demo")
MARKER = FOLDER / ".made-by-demo"
NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3"}
MASKED = (
    "Raise an [MASK] if the file does not exist.",
    "Return True if the string is empty, and [MASK] otherwise.",
    "The default [MASK] is None.",
    "Return a [MASK] of all the names in the directory.",
    "Return the [MASK] of bytes written.",
)


def module_texts() -> Iterator[str]:
    """A document for each module of the standard library: its docstrings, joined."""
    library = Path(sysconfig.get_path("stdlib"))
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for path in sorted(library.rglob("*.py")):
        if not NOT_PROSE & set(path.relative_to(library).parts):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                nodes = ast.walk(ast.parse(path.read_bytes()))
            yield " ".join(ast.get_docstring(node) or "" for node in nodes if isinstance(node, documented))


def write_text() -> None:
    without_rules = (re.sub(r"[-=*+|~_]{3,}", " ", text) for text in (*topics.values(), *module_texts()))
    documents = [" ".join(text.encode(errors="ignore").decode().split()) for text in without_rules if text.strip()]
    (FOLDER / "python.txt").write_text("\n".join(documents) + "\n", "utf-8")


def write_labelled() -> None:
    """Is a sentence from the language reference, or from a docstring of the library?"""
    sides = {"reference": topics.values(), "library": module_texts()}
    rows = []
    for label, texts in sides.items():
        sentences = {" ".join(found.split()) for text in texts for found in re.findall(r"[A-Z][^.]{40,200}\.", text)}
        rows += [(sentence, label) for sentence in random.Random(0).sample(sorted(sentences), 600)]
    with (FOLDER / "labelled.csv").open("w", encoding="utf-8", errors="ignore", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def run(title: str, command: str) -> None:
    print(f"\n== {title}\n$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    if status := subprocess.run([Path(sys.executable).parent / program, *arguments], check=False).returncode:
        sys.exit(status)


def validation_losses(run_folder: str) -> list[float]:
    lines = map(json.loads, (FOLDER / run_folder / "metrics.jsonl").read_text().splitlines())
    return [line["eval_loss"] for line in lines if "eval_loss" in line]


def main() -> None:
    if FOLDER.exists() and not MARKER.exists():
        sys.exit(f"{FOLDER}/ exists and is not the demo's own. Move it away first.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    MARKER.touch()
    print("== Collecting Python's documentation", flush=True)
    write_text()
    write_labelled()
    run(
        "A tokenizer for it",
        "bert-recipes tokenizer --dataset demo/python.txt --out demo/tokenizer --vocab_size 2048 --lowercase",
    )
    run(
        "Text to shards",
        "python convert_dataset.py --dataset demo/python.txt --out_root demo/corpus --tokenizer demo/tokenizer "
        "--max_seq_len 128 512 --val_fraction 0.05",
    )
    run("Phase 1: 128 tokens", "composer -n 1 main.py yamls/test/demo.yaml")
    run(
        "Phase 2: 512 tokens",
        "composer -n 1 main.py yamls/test/demo.yaml load_path=demo/run/latest-rank0.pt max_seq_len=512 "
        "global_train_batch_size=4 max_duration=100ba optimizer.lr=1.5e-3",
    )
    run(
        "Fine-tuning: does a sentence come from the language reference or from the library?",
        "python main.py yamls/finetuning/classification.yaml load_path=demo/run/phase2-512 "
        "train_file=demo/labelled.csv eval_fraction=0.2 max_duration=2ep optimizer.lr=5e-4 save_folder=demo/classifier",
    )
    run("Export", "bert-recipes export demo/run/phase2-512 demo/model")
    run("Filling masks", f"bert-recipes predict demo/model --top_k 3 {shlex.join(MASKED)}")
    run("A report of both phases", "bert-recipes report demo/run -o demo/report.html")
    first, second = validation_losses("run"), validation_losses("run/phase2-512")
    print(f"\nValidation loss at 128 tokens: {' -> '.join(f'{loss:.2f}' for loss in first)}")
    print(f"Validation loss at 512 tokens: {' -> '.join(f'{loss:.2f}' for loss in second)}")
    print(f"The runs and the exported model are in {FOLDER}/. The README shows the same steps for your own text.")
    print(f"The report is {FOLDER}/report.html")


if __name__ == "__main__":
    main()
