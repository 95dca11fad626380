"""Data and independent scores for the trials of the tasks in docs/performance.md.

    python scripts/task_references.py files DATA      # writes squad-1000.jsonl, titles-train.jsonl and titles-dev.jsonl
    python scripts/task_references.py pipeline MODEL  # scores squad-1000.jsonl with the pipeline of transformers
    python scripts/task_references.py sentence_transformers MODEL BEIR_FOLDER
    python scripts/task_references.py bm25 BEIR_FOLDER

The third needs `PYTHONPATH=.venv/embeddings`.
"""

import json
import lzma
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch

from bert_recipes.readers.options import ReadOptions
from bert_recipes.tasks.embedding.data import read_beir
from bert_recipes.tasks.embedding.metrics import RANKING, ranked_scores

QUESTIONS = Path("squad-1000.jsonl")
BM25_K1 = 1.2
BM25_B = 0.75


def write_rows(path: Path, rows: Iterable[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def files(data: str) -> None:
    with lzma.open(Path(data, "qa/squad-dev-v1.1.json.xz")) as file:
        paragraphs = [paragraph for article in json.load(file)["data"] for paragraph in article["paragraphs"]]
    questions = [{**entry, "context": own["context"]} for own in paragraphs for entry in own["qas"]]
    write_rows(QUESTIONS, questions[::10][:1000])
    titled = []
    for path in sorted(Path(data).glob("prose/wikipedia-0[0-2].jsonl.xz")):
        with lzma.open(path) as file:
            titled += [{"text": row["text"][:1000], "title": row["title"]} for row in map(json.loads, file)]
    write_rows(Path("titles-dev.jsonl"), titled[:100])
    write_rows(Path("titles-train.jsonl"), titled[100:])


def pipeline(model: str) -> None:
    import transformers
    from torchmetrics.functional.text import squad

    answer = transformers.pipeline("question-answering", model, device="cpu")
    rows = [json.loads(line) for line in QUESTIONS.read_text().splitlines()]
    found = [answer(question=row["question"], context=row["context"])["answer"] for row in rows]
    predicted = [{"id": row["id"], "prediction_text": text} for row, text in zip(rows, found, strict=True)]
    right = [{"id": row["id"], "answers": {"text": [own["text"] for own in row["answers"]]}} for row in rows]
    print(squad(predicted, right))


def sentence_transformers(model: str, folder: str) -> None:
    from sentence_transformers import SentenceTransformer, evaluation

    data = read_beir(folder, ReadOptions())
    queries, corpus = ({str(n): text for n, text in enumerate(texts)} for texts in (data.queries, data.documents))
    relevant = {str(number): {*map(str, gains)} for number, gains in enumerate(data.gains)}
    scores = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant)(SentenceTransformer(model))
    print({name: value for name, value in scores.items() if name.endswith("@10")})


def bm25(folder: str) -> None:
    """Words are lower-cased, and not stemmed."""
    data = read_beir(folder, ReadOptions())
    bags = [Counter(re.findall(r"\w+", text.lower())) for text in data.documents]
    mean_length = sum(bag.total() for bag in bags) / len(bags)
    postings: dict[str, dict[int, float]] = {}
    for number, bag in enumerate(bags):
        damping = BM25_K1 * (1 - BM25_B + BM25_B * bag.total() / mean_length)
        for word, count in bag.items():
            postings.setdefault(word, {})[number] = count * (BM25_K1 + 1) / (count + damping)
    weights = {}
    for word, own in postings.items():
        rarity = math.log(1 + (len(bags) - len(own) + 0.5) / (len(own) + 0.5))
        weights[word] = (torch.tensor([*own]), rarity * torch.tensor([*own.values()]))
    similarities = torch.zeros(len(data.queries), len(bags))
    for row, query in zip(similarities, data.queries, strict=True):
        for word in filter(weights.__contains__, re.findall(r"\w+", query.lower())):
            row.index_add_(0, *weights[word])
    print(dict(zip(RANKING, torch.tensor(ranked_scores(similarities, data.gains)).mean(0).tolist(), strict=True)))


if __name__ == "__main__":
    commands = {own.__name__: own for own in (files, pipeline, sentence_transformers, bm25)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
