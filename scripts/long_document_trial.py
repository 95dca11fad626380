"""Measures what reading a whole document gains: `python scripts/long_document_trial.py REVIEWS MODEL OUT`.

REVIEWS has Norwegian reviews as .jsonl.xz. A document is paragraphs about books, with one about a film or an
album at a random place. The word that gave a paragraph its label is removed. Those paragraphs alone are the ceiling.
"""

import argparse
import json
import lzma
import random
from pathlib import Path

import bert_recipes
from bert_recipes.runlog import RESULTS

TOPICS, FILLER = ("filmen", "albumet"), ("boka", "boken", "romanen")
DOCUMENTS = {"train": 600, "dev": 400}
FILLER_PARAGRAPHS = 4
PARAGRAPH_LENGTHS = range(150, 700)
KEYS = {"max_seq_len": 128, "max_duration": "3ep", "eval_interval": "1dur"}


def write_files(reviews: Path, out: Path) -> None:
    """No review is in both files."""
    generator = random.Random(0)
    files = sorted(reviews.glob("*.jsonl.xz"))
    texts = [json.loads(line)["text"] for file in files for line in lzma.decompress(file.read_bytes()).splitlines()]
    for half, (split, count) in enumerate(DOCUMENTS.items()):
        lines = [line for text in texts[half::2] for line in text.splitlines() if len(line) in PARAGRAPH_LENGTHS]
        about = {topic: [line.replace(f" {topic}", "") for line in lines if f" {topic}" in line] for topic in TOPICS}
        books = [text for text in texts[half::2] if sum(map(text.count, FILLER)) > 1]
        filler = [line for text in books for line in text.splitlines() if len(line) in PARAGRAPH_LENGTHS]
        with (out / f"documents-{split}.jsonl").open("w") as long, (out / f"passages-{split}.jsonl").open("w") as short:
            for label in TOPICS:
                for passage in generator.sample(about[label], count // len(TOPICS)):
                    paragraphs = generator.sample(filler, FILLER_PARAGRAPHS)
                    paragraphs.insert(generator.randint(0, FILLER_PARAGRAPHS), passage)
                    print(json.dumps({"text": " ".join(paragraphs), "label": label}), file=long)
                    print(json.dumps({"text": passage, "label": label}), file=short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("reviews", "model", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_files(args.reviews, args.out)
    trials = {
        "cut": ("documents", ["task.max_document_len=0"]),
        "windows": ("documents", []),
        "alone": ("passages", []),
    }
    lines = []
    for name, (kind, overrides) in trials.items():
        files = {"train_file": args.out / f"{kind}-train.jsonl", "eval_file": args.out / f"{kind}-dev.jsonl"}
        folder = args.out / name
        bert_recipes.train("classification", *overrides, load_path=args.model, save_folder=folder, **files, **KEYS)
        results = json.loads((folder / RESULTS).read_text("utf-8"))
        lines.append(f"{name}: {results['macro_f1']:.1%}, linear {results['baselines']['linear']['macro_f1']:.1%}")
    print("\nMacro-F1", *lines, sep="\n")


if __name__ == "__main__":
    main()
