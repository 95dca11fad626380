"""Reads labelled files as a fine-tuning run does."""

from pathlib import Path

from bert_recipes.config.load import load_recipe
from bert_recipes.labelled.labels import number_labels
from bert_recipes.labelled.load import load_sheets
from bert_recipes.training.plan import build_task


def read(name, *overrides, evaluation=None, recipe="classification"):
    files = [f"train_file={name}", f"eval_file={evaluation or name}"] if name else []
    recipe = load_recipe(recipe, ["load_path=x", *files, *overrides])
    task = build_task(recipe)
    options, tagging = task.data_options, task.labels_each_word
    sheets = load_sheets(options, tagging)
    return sheets, number_labels(options, sheets, tagging=tagging)


def table(name, *overrides, **options):
    sheets, labels = read(name, *overrides, **options)
    return [(*row.texts, labels.names[target]) for row, target in zip(sheets[0].rows, labels.targets, strict=False)]


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name
