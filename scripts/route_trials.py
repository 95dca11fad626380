"""Repeats the figures of `auto` in docs/your-language.md: `python scripts/route_trials.py DATA OUT`.

Each task gets a search of 30 minutes on its training file, with its dev file as the test. Afterwards, and outside the
budget, every route is scored on that file, and the published models are timed in the pipeline of transformers.
A search that is interrupted resumes. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import bert_recipes

TASKS = {
    "norwegian-sentiment": "jsonl",
    "norwegian-ner": "conll",
    "yoruba-sentiment": "jsonl",
    "yoruba-ner": "conll",
}


def pipeline_milliseconds(export: Path, rows: Path, is_tagger: bool) -> float:
    """Times the texts that `auto` times, on an export's fp32 weights."""
    from transformers import pipeline

    from bert_recipes.evaluation.sampling import spread_numbers

    records = [json.loads(line) for line in rows.read_bytes().splitlines()]
    texts = [" ".join(record["tokens"]) if is_tagger else record["text"] for record in records]
    options = {"aggregation_strategy": "simple"} if is_tagger else {}
    predict = pipeline(
        "token-classification" if is_tagger else "text-classification", str(export), device="cpu", **options
    )
    times = []
    for number in spread_numbers(len(texts), 50):
        began = time.perf_counter()
        predict(texts[number])
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def further_figures(results: dict, folder: Path, test: Path) -> dict:
    """Returns each route's test score, and a published model's time in the pipeline."""
    figures = {}
    for route in results["routes"]:
        export, name = folder / route["export"], route["name"]
        if not (tested := results["test"]["routes"].get(name)):
            (scores,) = bert_recipes.evaluate(export, file=test, train_file=test.with_stem("train"))
            tested = {"score": scores[results["metric"]]}
        figures[name] = {"test": tested["score"]}
        if name.startswith("frozen"):
            rows = folder / "data" / "validation.jsonl"
            figures[name]["pipeline"] = pipeline_milliseconds(export, rows, test.suffix == ".conll")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has LANGUAGE/text, and LANGUAGE/TASK with train and dev")
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    args = parser.parse_args()
    lines = []
    for name in args.tasks:
        language, task = name.split("-")
        train, test = (args.data / language / task / f"{split}.{TASKS[name]}" for split in ("train", "dev"))
        folder, stored = args.out / name, args.out / f"{name}.json"
        results = bert_recipes.auto(train_file=train, test_file=test, text=args.data / language / "text", out=folder)
        if not stored.exists():
            stored.write_text(json.dumps(further_figures(results, folder, test)))
        figures = json.loads(stored.read_text())
        lines.append(f"\n{name}, in {results['seconds']:,.0f} s: validation, test, ms, MB, ms in the pipeline")
        for route in results["routes"]:
            own, mark = figures[route["name"]], "*" if route["name"] == results["winner"] else " "
            numbers = f"{route['score']:7.1%}{own['test']:7.1%}{route['milliseconds']:7.2f}{route['megabytes']:7.1f}"
            lines.append(
                f"{mark} {route['name']:<60}{numbers}" + (f"{own['pipeline']:7.1f}" if "pipeline" in own else "")
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
