"""Predictions as a table for people."""

from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

_WIDEST = 60
_HEADERS = {
    "fill-mask": ("mask", "token", "score"),
    "classify": ("label", "score"),
    "tag": ("words", "tag", "score"),
    "embed": ("size", "embedding"),
}


def _rows(task: str, result: Any) -> Iterator[list[Any]]:
    if task == "embed":
        yield [len(result), " ".join(f"{value:.3f}" for value in result[:6]) + " ... (--json has all)"]
    elif task == "fill-mask":
        for number, candidates in enumerate(result if isinstance(result[0], list) else [result], 1):
            yield from ([number, entry["token_str"], f"{entry['score']:.4f}"] for entry in candidates)
    else:
        keys = ("word", "entity_group") if task == "tag" else ("label",)
        for entry in result if isinstance(result, list) else [result]:
            yield [*(entry[key] for key in keys), f"{entry['score']:.4f}"]


def as_table(task: str, texts: Sequence[Sequence[str]], results: Sequence[Any]) -> str:
    lines = []
    for text, result in zip(texts, results, strict=True):
        shown = " ".join(" | ".join(text).split())
        shown = shown if len(shown) <= _WIDEST else shown[: _WIDEST - 3] + "..."
        lines += [["" if number else shown, *row] for number, row in enumerate([*_rows(task, result)] or [["(none)"]])]
    return tabulate(lines, ("input", *_HEADERS[task]), disable_numparse=True)
