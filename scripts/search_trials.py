"""Repeats the figures of search in docs/performance.md: `python scripts/search_trials.py DATA OUT [TRIAL ...]`.

Each trial takes one core, and one that has ended is not run again. `peer` needs `PYTHONPATH=.venv/embeddings`.
The test is every tenth query of DATA/retrieval/squad-dev. Every run is scored at its last step.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import bert_recipes
from bert_recipes.tasks.embedding.task import Embedding
from bert_recipes.tasks.search import documents
from bert_recipes.tasks.search.data import Example

DATA, OUT = (Path(name) for name in (sys.argv[1:3] or sys.exit(__doc__)))
TEST, START, PAIRS = OUT / "test", OUT / "start", DATA / "retrieval/train-pairs.jsonl.xz"
STEPS, BATCH, LENGTH = 100, 64, 192


def crops(passage: str, rng: random.Random) -> Example:
    """Two independent spans, each without a tenth of its words (Izacard et al., 2022)."""
    words = passage.split()

    def crop() -> str:
        size = max(round(len(words) * rng.uniform(0.1, 0.5)), 2)
        start = rng.randint(0, max(len(words) - size, 0))
        return " ".join(word for word in words[start : start + size] if rng.random() > 0.1) or words[start]

    return Example(crop(), crop(), [])


def prepare() -> None:
    if not TEST.exists():
        shutil.copytree(DATA / "retrieval/squad-dev", TEST, copy_function=shutil.copyfile)
        header, *lines = (TEST / "qrels/test.tsv").read_text().splitlines()
        (TEST / "qrels/test.tsv").write_text("\n".join([header, *lines[::10]]))
    if not START.exists():
        text = sorted(DATA.glob("prose/wikipedia-0[0-1]*"))
        tokenizer = bert_recipes.tokenizer(text, OUT / "tokenizer", vocab_size=8192, lowercase=True)
        corpus = bert_recipes.convert(text, OUT / "corpus", tokenizer=tokenizer, max_seq_len=128)
        keys = {"max_duration": "500ba", "eval_interval": "1dur", "probes": None, "model.compile": False}
        run = bert_recipes.train("encoder-tiny", data_local=corpus, save_folder=OUT / "pretraining", **keys)
        bert_recipes.export(run.folder, START)


def train(name: str, recipe: str = "embedding", **keys: object) -> None:
    usual = {"load_path": START, "max_duration": f"{STEPS}ba", "global_train_batch_size": BATCH, "max_seq_len": LENGTH}
    bert_recipes.train(recipe, **usual | {"eval_file": TEST} | keys, eval_interval="1dur", save_folder=OUT / name)


def from_documents(name: str) -> None:
    way = {"documents": documents.inverse_cloze, "word-runs": documents.word_run, "crops": crops}[name]
    with mock.patch.object(Embedding, "made_pair", staticmethod(way)):
        train(name, train_file=TEST)


def peer() -> None:
    """The trainer of sentence-transformers gets our highest rate, and the same start, data and steps."""
    import datasets
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, losses
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from xopen import xopen

    model = SentenceTransformer(str(START), device="cpu")
    model.max_seq_length = LENGTH
    rows = datasets.Dataset.from_list([*map(json.loads, xopen(PAIRS))])
    arguments = Arguments(
        str(OUT / "peer-run"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-3,
        warmup_steps=round(0.06 * STEPS),
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    SentenceTransformerTrainer(model, arguments, rows, loss=losses.MultipleNegativesRankingLoss(model)).train()
    model.save(str(OUT / "peer"), create_model_card=False)


def published_reranker() -> None:
    """Scores it on 150 of the queries, as it is and after some steps on the documents alone."""
    model, few = "cross-encoder/ms-marco-MiniLM-L6-v2", OUT / "few"
    shutil.copytree(TEST, few, dirs_exist_ok=True)
    header, *lines = (TEST / "qrels/test.tsv").read_text().splitlines()
    (few / "qrels/test.tsv").write_text("\n".join([header, *lines[::7][:150]]))
    print(bert_recipes.evaluate(["bm25", model], file=few, depth=10, max_seq_len=LENGTH))
    keys = {"max_duration": "20ba", "global_train_batch_size": 8, "task.depth": 10, "baselines": False}
    train("published", "reranking", load_path=model, train_file=TEST, eval_file=few, **keys)


MINED = {"task.negatives": 1, "global_train_batch_size": BATCH}
TRIALS = {
    "prepare": prepare,
    **{name: lambda name=name: from_documents(name) for name in ("documents", "word-runs", "crops")},
    "pairs": lambda: train("pairs", train_file=PAIRS),
    "mined": lambda: train("mined", train_file=PAIRS, **MINED),
    "documents-then-pairs": lambda: train("documents-then-pairs", train_file=PAIRS, load_path=OUT / "documents"),
    "reranker": lambda: train(
        "reranker",
        "reranking",
        train_file=PAIRS,
        max_duration="200ba",
        global_train_batch_size=16,
        **{"task.depth": 10},
    ),
    "published-reranker": published_reranker,
    "peer": peer,
    "compare": lambda: print(bert_recipes.evaluate([OUT / "pairs", OUT / "peer", START, "bm25"], file=TEST)),
}

if __name__ == "__main__":
    for trial in sys.argv[3:] or TRIALS:
        TRIALS[trial]()
