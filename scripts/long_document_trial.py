"""Measures what reading a whole document gains: `python scripts/long_document_trial.py SENTIMENT MODEL OUT`.

SENTIMENT has train.jsonl and dev.jsonl, with sentences that are Positive, Negative or Neutral. A document is neutral
sentences, with a passage of one opinion at a random place. The same passages alone give the most that a model can get.
"""

import argparse
import json
import random
from pathlib import Path

import bert_recipes
from bert_recipes.runlog import RESULTS

OPINIONS = ("Positive", "Negative")
DOCUMENTS = {"train": 600, "dev": 400}
PASSAGE, FILLER = 4, 20  # In sentences.
KEYS = {"max_seq_len": 128, "max_duration": "3ep", "eval_interval": "1dur"}


def write_files(sentiment: Path, out: Path) -> None:
    generator = random.Random(0)
    for split, count in DOCUMENTS.items():
        rows = [json.loads(line) for line in (sentiment / f"{split}.jsonl").read_text("utf-8").splitlines()]
        texts = {label: [row["text"] for row in rows if row["label"] == label] for label in (*OPINIONS, "Neutral")}
        with (out / f"documents-{split}.jsonl").open("w") as long, (out / f"passages-{split}.jsonl").open("w") as short:
            for label in OPINIONS * (count // len(OPINIONS)):
                passage = " ".join(generator.sample(texts[label], PASSAGE))
                sentences = generator.sample(texts["Neutral"], FILLER)
                sentences.insert(generator.randint(0, FILLER), passage)
                print(json.dumps({"text": " ".join(sentences), "label": label}), file=long)
                print(json.dumps({"text": passage, "label": label}), file=short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sentiment", "model", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_files(args.sentiment, args.out)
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
