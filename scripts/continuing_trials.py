"""Repeats the trials of continuing in docs/performance.md: `python scripts/continuing_trials.py DATA OUT`.

Each start is trained for about four minutes of one core, and is then fine-tuned for names and for sentiment.
A finished step is skipped, and an interrupted run resumes.
"""

import argparse
import lzma
from pathlib import Path

import bert_recipes

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SHARED = "max_seq_len=64 global_train_batch_size=16 eval_interval=1dur eval_subset_num_batches=4 probes=null device=cpu"
CONTINUED = "continued-pretraining max_duration=240ba"
FASTER = "language-transfer max_duration=240ba optimizer.lr=4e-4"
RUNS = {
    "norwegian": {
        "none": None,
        "layers": "layer-distillation task.teacher=OUT/teacher max_duration=135ba",
        "final-states": "distillation task.teacher=OUT/teacher max_duration=125ba optimizer.lr=4e-4",
        "continued": CONTINUED,
        "faster": "distillation task=mlm max_duration=240ba optimizer.lr=4e-4",
    },
    "yoruba": {
        "none": None,
        "continued": CONTINUED,
        "faster-blocks-frozen": FASTER,
        "faster-embeddings-frozen": f'{FASTER} freeze.patterns=["*word_embeddings*"] freeze.until=null',
        "faster-none-frozen": f"{FASTER} freeze=null",
    },
}


def prepare(data: Path, out: Path) -> None:
    """Makes each language's start and corpus: 3 layers of the trimmed model, and 4 with a Yoruba vocabulary."""
    reviews, names, labelled = out / "reviews.jsonl", out / "names.txt", data / "norwegian"
    with lzma.open(labelled / "text" / "reviews-0.jsonl.xz") as file:
        reviews.write_bytes(b"".join(file.readlines()[:1200]))
    lines = (labelled / "ner" / "train.conll").read_text("utf-8").splitlines()
    names.write_text(" ".join(line.split()[0] if line.strip() else "\n" for line in lines), "utf-8")
    if not (out / "norwegian").exists():
        texts = [reviews, names, labelled / "sentiment" / "train.jsonl"]
        bert_recipes.adapt(MINILM, out / "teacher", trim=True, dataset=texts, overwrite=True)
        bert_recipes.adapt(out / "teacher", out / "norwegian", layers=3)
    if not (out / "tokenizer").exists():
        bert_recipes.tokenizer(data / "yoruba" / "text", out / "tokenizer", type="unigram", vocab_size=4000)
    if not (out / "yoruba").exists():
        bert_recipes.adapt(MINILM, out / "yoruba", layers=4, tokenizer=out / "tokenizer")
    for language, text in (("norwegian", reviews), ("yoruba", data / "yoruba" / "text")):
        if not (corpus := out / f"{language}-corpus").joinpath("manifest.json").exists():
            bert_recipes.convert(text, corpus, tokenizer=out / language, max_seq_len=64, pack=True)


def scores(model: Path, data: Path, out: Path) -> str:
    found = []
    for recipe, task, ending, metric in (
        ("token-classification", "ner", "conll", "f1"),
        ("classification", "sentiment", "jsonl", "macro_f1"),
    ):
        files = {"train_file": data / task / f"train.{ending}", "eval_file": data / task / f"dev.{ending}"}
        keys = {"max_duration": "3ep" if (data.name, task) == ("yoruba", "ner") else "2ep", "eval_interval": "1dur"}
        folder = out / "fine-tuned" / f"{model.name}-{task}"
        run = bert_recipes.train(recipe, load_path=model, save_folder=folder, baselines=False, **files, **keys)
        found.append(f"{task} {run.metrics[metric]:.1%}")
    return ", ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has LANGUAGE/text, and LANGUAGE/TASK with train and dev")
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", nargs="+", help="only these, such as norwegian-layers")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    prepare(args.data, args.out)
    lines = []
    for language, runs in RUNS.items():
        for name, words in runs.items():
            if args.runs and f"{language}-{name}" not in args.runs:
                continue
            model = start = args.out / language
            if words:
                model = args.out / f"{language}-{name}"
                keys = f"{words.replace('OUT', str(args.out))} {SHARED}".split()
                bert_recipes.train(*keys, load_path=start, data_local=f"{start}-corpus", save_folder=model)
            lines.append(f"{language}-{name}: {scores(model, args.data / language, args.out)}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
