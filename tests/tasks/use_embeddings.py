"""Runs sentence-transformers without this package, in the current folder. See test_embedding.py."""

import json
import sys
from pathlib import Path

sys.modules["bert_recipes"] = None  # Importing it now fails.

from sentence_transformers import CrossEncoder, SentenceTransformer, evaluation, losses, models  # noqa: E402

given = json.loads(Path("given.json").read_text())
made = {"reranker": CrossEncoder("reranker", trust_remote_code=True, device="cpu").predict(given["pairs"]).tolist()}
for name, pooling in given["poolings"].items():
    modules = [
        models.Transformer("bare", max_seq_length=6),
        models.Pooling(32, pooling, include_prompt=name == "dense"),
    ]
    modules += [models.Dense(32 * len(pooling), 12), models.Normalize()] if name == "dense" else []
    prompts = {"query": "w9 ", "document": "w8 w7 "}
    SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="query").save(name)
for name in (*given["poolings"], "tuned"):
    model = SentenceTransformer(name, trust_remote_code=True, device="cpu")
    made[name] = model.encode(given["texts"]).tolist()
    for role in ("query", "document"):
        made[f"{name} {role}"] = getattr(model, f"encode_{role}")(given["texts"]).tolist()

roles = {"query": "query", "positive": "document", "negative": "document"}
columns = [model.tokenize([model.prompts[role] + row[key] for row in given["triplets"]]) for key, role in roles.items()]
made["loss"] = losses.MultipleNegativesRankingLoss(model.eval())(columns, None).item()
relevant = {query: {*documents} for query, documents in given["relevant"].items()}
made["scores"] = evaluation.InformationRetrievalEvaluator(given["queries"], given["corpus"], relevant)(model)
Path("made.json").write_text(json.dumps(made))
