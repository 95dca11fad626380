"""Picks the sentences that a slow teacher should tag: those that the linear tagger is least sure of.

Most sentences have no name that is in doubt. The picked ones have over twice the names in as many words.
"""

from pathlib import Path

import numpy as np

from bert_recipes.inference.predictor import softmax
from bert_recipes.inference.task_settings import word_rules
from bert_recipes.routes.rows import Rows
from bert_recipes.routes.text import RawText, write_texts
from bert_recipes.tasks.distilled.unlabelled import draw_rows
from bert_recipes.tasks.linear import LinearExport

ROWS_A_SECOND = 2500
_WORDS_OF_OVERHEAD = 8  # What a row costs beside its words. Without it, headings would be picked.


def write_hard_rows(linear: Path, text: RawText, train: Rows, candidates: int, count: int, path: Path) -> None:
    export = LinearExport.read(str(linear))
    rows, _ = draw_rows([str(text.folder)], train.texts, candidates, path.parent, lambda texts: False)
    rules = word_rules(export.metadata, train.labels.are_entities)
    sentences = [rules.words(row) for (row,) in rows]
    sizes = np.array([*map(len, sentences)])
    doubts = 1 - softmax(export.model.outputs(sentences)).max(1)
    totals = np.bincount(np.repeat(np.arange(len(rows)), sizes), doubts, len(rows))
    order = np.argsort(-totals / (sizes + _WORDS_OF_OVERHEAD), kind="stable")
    write_texts(path, [rows[number][0] for number in order[:count]])
