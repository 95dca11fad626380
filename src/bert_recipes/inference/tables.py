"""Predictions as a table for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from bert_recipes.inference.predictor import Predictor

_WIDEST = 60


def as_table(predictor: Predictor, texts: Sequence[Sequence[str]], results: Iterable[Any]) -> str:
    lines = []
    for text, result in zip(texts, results, strict=True):
        shown = " ".join(" | ".join(text).split())
        shown = shown if len(shown) <= _WIDEST else shown[: _WIDEST - 3] + "..."
        lines += [["" if number else shown, *row] for number, row in enumerate(predictor.rows(result) or [["(none)"]])]
    return tabulate(lines, ("input", *predictor.headers), disable_numparse=True)
