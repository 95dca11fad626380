"""Puts a paired comparison into plain words, for the console, the report and the model card."""

from collections.abc import Mapping
from typing import Any

IN_WORDS = {
    "better": "better, beyond the noise",
    "worse": "worse, beyond the noise",
    "within_noise": "within the noise",
}
BASELINES = {
    "majority": "a constant answer",
    "linear": "a linear model",
    "bm25": "BM25",
    "first_stage": "the embedder that it reranks",
    "tfidf": "the cosine of TF-IDF",
    "overlap": "an answer by shared words",
    "lead": "the text's first words",
}
_SENTENCES = {
    "better": "The model beats {}, beyond the noise",
    "worse": "The model is worse than {}, beyond the noise",
    "within_noise": "The model and {} are within the noise of each other",
}


def baseline_sentences(scores: Mapping[str, Any]) -> list[str]:
    """Returns a sentence for each baseline in results.json, in its `test`, or in a line of `evaluate --json`."""
    sentences = []
    for name, own in scores.get("baselines", {}).items():
        title, lead = BASELINES.get(name, name), scores.get("against_baselines", {}).get(name)
        if not lead or None in (lead["score"], *lead["interval"]):
            listed = ", ".join(f"{metric} {value:.3f}" for metric, value in own.items() if value is not None)
            sentences.append(f"For comparison, {title} scores {listed}.")
            continue
        metric, (low, high) = lead["metric"], lead["interval"]
        sentences.append(
            f"{_SENTENCES[lead['verdict']].format(title)}: {metric} {lead['score']:.3f} against {own[metric]:.3f} "
            f"(95% interval of the difference: {low:+.3f} to {high:+.3f})."
        )
    return sentences
