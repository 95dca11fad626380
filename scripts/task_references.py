"""Data and independent scores for the trials of the tasks in docs/performance.md.

    python scripts/task_references.py files DATA      # writes squad-1000.jsonl, titles-train.jsonl and titles-dev.jsonl
    python scripts/task_references.py pipeline MODEL  # scores squad-1000.jsonl with the pipeline of transformers
    python scripts/task_references.py sentence_transformers MODEL BEIR_FOLDER

The third needs `PYTHONPATH=.venv/embeddings`.
"""

import json
import lzma
import sys
from collections.abc import Iterable
from pathlib import Path

from bert_recipes.readers.options import ReadOptions
from bert_recipes.tasks.search.beir import read_beir

QUESTIONS = Path("squad-1000.jsonl")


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


if __name__ == "__main__":
    commands = {own.__name__: own for own in (files, pipeline, sentence_transformers)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
