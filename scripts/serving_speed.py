"""Times the server against sentence-transformers' `encode`: `python scripts/serving_speed.py MODEL BEIR OUT`.

They take turns on the same cores, which the server shares with its clients. It needs `PYTHONPATH=.venv/embeddings`.
"""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from openai import OpenAI
from sentence_transformers import SentenceTransformer

import bert_recipes

ROUNDS = 3
LOADS = ((1, 1), (16, 1), (1, 128), (16, 8))  # Clients, and the texts of a request.


def served(client: OpenAI, texts: list[str], clients: int, size: int) -> np.ndarray:
    def ask(start: int) -> list[list[float]]:
        answer = client.embeddings.create(model="any", input=texts[start : start + size])
        return [entry.embedding for entry in answer.data]

    with ThreadPoolExecutor(clients) as pool:
        return np.concatenate([*pool.map(ask, range(0, len(texts), size))])


def compare(name: str, texts: list[str], peer: SentenceTransformer, client: OpenAI) -> None:
    ways = {"encode": lambda: peer.encode(texts)}
    ways |= {f"{load[0]} x {load[1]}": lambda load=load: served(client, texts, *load) for load in LOADS}
    speeds: dict[str, list[float]] = {way: [] for way in ways}
    vectors = {}
    for _ in range(ROUNDS):
        for way, run in ways.items():
            began = time.perf_counter()
            vectors[way] = run()
            speeds[way].append(len(texts) / (time.perf_counter() - began))
    for way, own in speeds.items():
        ratios, cosines = np.divide(own, speeds["encode"]), (vectors[way] * vectors["encode"]).sum(1)
        times = f"{np.median(ratios):.2f} times ({ratios.min():.2f} to {ratios.max():.2f})"
        agreement = f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"
        print(f"{name}, {way:<8}{statistics.median(own):6.0f} texts/s, {times}; {agreement}")


def main(model: str, beir: str, out: str) -> None:
    if not Path(out).exists():
        bert_recipes.export(model, out, onnx=True, int8=True)
    peer = SentenceTransformer(model, device="cpu")
    peer.encode(["The first call allocates."])
    program = [Path(sys.executable).with_name("bert-recipes"), "serve", out, "--port", "0"]
    with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = OpenAI(base_url=f"{server.stdout.readline().split()[3].rstrip(',')}/v1", api_key="none")
            served(client, ["The first call allocates."], 1, 1)
            for name, count in (("queries", 768), ("corpus", 128)):
                lines = Path(beir, f"{name}.jsonl").read_bytes().splitlines()
                compare(
                    name, [json.loads(line)["text"] for line in lines[:: len(lines) // count][:count]], peer, client
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
