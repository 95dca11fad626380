"""Measures a route's export as a server would run it: its predictions, its time for one text, and its size."""

import statistics
import time
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from bert_recipes.encoders.loading import restore
from bert_recipes.evaluation.baselines.linear import decided, reordered
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.inference.graph_encoder import as_served
from bert_recipes.inference.onnx_runtime import SERVED_FILES
from bert_recipes.routes.rows import Rows
from bert_recipes.tasks.classification.metrics import logits_of
from bert_recipes.tasks.distilled.unlabelled import Texts
from bert_recipes.tasks.linear import WEIGHTS, LinearExport, is_linear_export
from bert_recipes.tasks.without_torch import predictor_without_torch

_TEXTS_TIMED = 50


def predictions(export: Path, rows: Rows) -> tuple[NDArray[Any], float]:
    """Returns a prediction for each target, and the seconds that they took once the model was loaded."""
    sheet, labels = rows.as_read
    if is_linear_export(str(export)):
        model, began = LinearExport.read(str(export)).model, time.monotonic()
        return model.predict(rows.cells, labels.names), time.monotonic() - began
    trained = restore(str(export.absolute()))
    assert trained.tokenizer
    encoder, began = as_served(trained), time.monotonic()
    length = trained.finetuned_length or trained.default_length
    sequences = rows.task.encode(sheet, trained.tokenizer, length, trained.metadata)
    outputs = logits_of(encoder, sequences, labels.problem).numpy()
    if labels.problem != "regression":
        names = trained.model.config.id2label
        outputs = decided(reordered(outputs, [names[n] for n in sorted(names)], labels.names), labels.problem)
    return outputs, time.monotonic() - began


def milliseconds(export: Path, rows: Rows) -> float:
    """Returns the median time from one raw text to its answer, on this machine's CPU."""
    predictor = predictor_without_torch(str(export))
    assert predictor

    def seconds(text: Texts) -> float:
        began = time.perf_counter()
        predictor([text])
        return time.perf_counter() - began

    texts = [rows.texts[number] for number in spread_numbers(len(rows), _TEXTS_TIMED)]
    rounds = [[*map(seconds, texts)] for _ in range(2)]  # The first allocates memory for each new length.
    return 1000 * statistics.median(map(min, *rounds))


def megabytes(export: Path) -> float:
    return sum(path.stat().st_size for name in (*SERVED_FILES, WEIGHTS) if (path := export / name).exists()) / 1e6
