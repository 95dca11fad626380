"""Repeats the figures of `clean` in docs/performance.md: `python scripts/cleaning_trials.py DATA OUT`.

`faults` counts what goes from crawls in three languages. `scale` times one crawl and ten times as much on one core.
`models` trains `encoder-tiny` on the raw and on the cleaned crawl, and scores both on text that neither has seen.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import crawl as crawls
from xopen import xopen

import bert_recipes
from bert_recipes.tokenization.word_breaks import sentences

GOOD = 2000  # Documents, for Norwegian and English.
STEPS = 600


def texts_in(*paths: Path, most: int | None = None) -> list[str]:
    lines = itertools.chain.from_iterable(xopen(path, threads=0) for path in paths)
    return [json.loads(line)["text"].strip() for line in itertools.islice(lines, most)]


def write(path: Path, texts: list[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def documents(data: Path, language: str, most: int | None) -> list[str]:
    """Returns distinct documents of 300 to 8,000 bytes. Of an English article, that is its first paragraphs."""
    if language in ("no", "en"):
        texts = texts_in(*sorted(data.glob("norwegian/text/*" if language == "no" else "prose/wiki*")), most=most)
        texts = [text[:3000].rpartition("\n")[0].strip() for text in texts] if language == "en" else texts
    else:
        with xopen(next(data.glob(f"qa/xquad.{language}*")), threads=0) as file:
            texts = [part["context"] for article in json.load(file)["data"] for part in article["paragraphs"]]
    return [*dict.fromkeys(text for text in texts if 300 <= len(text.encode()) <= 8000)]


def made(data: Path, out: Path, language: str, good: int) -> tuple[crawls.Crawl, list[str]]:
    """Returns the crawl, and the flags that clean it."""
    own = documents(data, language, 3 * good)
    good = min(good, len(own) * 5 // 6)
    others = {"no", "en", "de", "tr", "zh"} - {language}
    foreign = [text for other in sorted(others) for text in documents(data, other, 400)[:240]]
    spare, tested = own[good::2], own[good + 1 :: 2][:200]
    tests = [part.strip() for text in tested for part in sentences(text) if len(part.encode()) > 40][:2000]
    crawl = crawls.build(own[:good], spare, foreign, tests)
    folder = out / f"{language}-{good}"
    pages, excluded = write(folder / "crawl.jsonl", crawl.pages), write(folder / "test.jsonl", tests)
    shutil.rmtree(folder / "cleaned", ignore_errors=True)
    return crawl, [f"--dataset={pages}", f"--language={language}", f"--exclude={excluded}", f"--out={folder}/cleaned"]


def run(*words: object) -> tuple[float, float]:
    """Returns a command's seconds on one core, and the megabytes of its largest process."""
    began, program = time.monotonic(), Path(sys.executable).with_name("bert-recipes")
    with tempfile.NamedTemporaryFile("r") as peak:  # A child of this process would inherit its peak.
        command = ["/usr/bin/time", "-f", "%M", "-o", peak.name, program, *map(str, words)]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        return time.monotonic() - began, int(peak.read()) / 1000


def place(flags: list[str], name: str) -> Path:
    return Path(next(flag for flag in flags if flag.startswith(f"--{name}=")).partition("=")[2])


def faults(data: Path, out: Path) -> list[str]:
    from streaming import LocalDataset

    lines = []
    for language in ("no", "en", "zh"):
        crawl, flags = made(data, out, language, GOOD)
        run("clean", *flags)
        kept = texts_in(*sorted(place(flags, "out").glob("*.gz")))
        lines += [
            f"{language}  {kind:<20}{gone:>7,} of {count:>6,}  {gone / count:.1%}"
            for kind, (gone, count) in crawls.judged(crawl, kept).items()
        ]
        shutil.rmtree(corpus := out / "text-corpus", ignore_errors=True)
        bert_recipes.convert(place(flags, "dataset"), corpus, val_fraction=0.05)
        train, val = ([row["text"] for row in LocalDataset(str(corpus / split))] for split in ("train", "val"))
        numbers = crawls.families(crawl, val + train)
        leaked = sum(number in {*numbers[len(val) :]} - {None} for number in numbers[: len(val)])
        lines.append(f"{language}  val of the raw crawl: {leaked} of {len(val)} have a version in train")
    return lines


def scale(data: Path, out: Path) -> list[str]:
    lines = []
    for good in (1500, 15000):
        flags = made(data, out, "no", good)[1]
        (seconds, peak), size = run("clean", *flags, "--workers=1"), place(flags, "dataset").stat().st_size / 1e6
        lines.append(
            f"{size:.1f} MB in {seconds:.1f} s, {size / seconds:.2f} MB/s; the largest process has {peak:.0f} MB"
        )
    return lines


def models(data: Path, out: Path) -> list[str]:
    flags = made(data, out, "no", GOOD)[1]
    run("clean", *flags)
    unseen = texts_in(data / "norwegian/text/reviews-3.jsonl.xz", most=1800)
    if not (out / "tokenizer").exists():
        bert_recipes.tokenizer(write(out / "other.jsonl", unseen[300:]), out / "tokenizer", vocab_size=8192)

    def train(name: str, text: Path) -> Path:
        if not (corpus := out / f"{name}-corpus").exists():
            run(
                "convert",
                "--dataset",
                text,
                "--out_root",
                corpus,
                "--tokenizer",
                out / "tokenizer",
                "--max_seq_len=128",
            )
        keys = [f"max_duration={STEPS}ba", "eval_interval=1dur", "probes=null", "model.compile=false"]
        run("train", "encoder-tiny", f"data_local={corpus}", *keys, f"save_folder={out / name}")
        return out / name

    with ThreadPoolExecutor() as pool:
        runs = [*pool.map(train, ("raw", "cleaned"), (place(flags, "dataset"), place(flags, "out")))]
    return [str(bert_recipes.evaluate(runs, text=write(out / "held-out.jsonl", unseen[:300]), details=True))]


def main() -> None:
    trials = {trial.__name__: trial for trial in (faults, scale, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has norwegian/text, prose and qa")
    parser.add_argument("out", type=Path)
    parser.add_argument("--trials", nargs="+", choices=trials, default=[*trials])
    args = parser.parse_args()
    print("\n".join(line for name in args.trials for line in trials[name](args.data, args.out)))


if __name__ == "__main__":
    main()
