"""Runs sentence-transformers without this package, in the current folder. See test_embedding.py."""

import json
import sys
from pathlib import Path

sys.modules["bert_recipes"] = None  # Importing it now fails.

from sentence_transformers import SentenceTransformer, evaluation, losses, models  # noqa: E402

given = json.loads(Path("given.json").read_text())
made = {}
for name, pooling in given["poolings"].items():
    modules = [models.Transformer("bare", max_seq_length=6), models.Pooling(32, pooling)]
    modules += [models.Dense(32 * len(pooling), 12), models.Normalize()] if name == "dense" else []
    SentenceTransformer(modules=modules, prompts={"query": "w9 "}, default_prompt_name="query").save(name)
for name in (*given["poolings"], "tuned"):
    model = SentenceTransformer(name, trust_remote_code=True, device="cpu")
    made[name] = model.encode(given["texts"]).tolist()

columns = [model.tokenize([row[column] for row in given["triplets"]]) for column in ("query", "positive", "negative")]
made["loss"] = losses.MultipleNegativesRankingLoss(model.eval())(columns, None).item()
relevant = {query: {*documents} for query, documents in given["relevant"].items()}
made["scores"] = evaluation.InformationRetrievalEvaluator(given["queries"], given["corpus"], relevant)(model)
Path("made.json").write_text(json.dumps(made))
