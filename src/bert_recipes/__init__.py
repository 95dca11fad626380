"""Pre-train a BERT-style encoder on your own text. Every command of `bert-recipes` is a function here.

`bert_recipes.model` has the model's classes, and `bert_recipes.extend` the names for writing a task.
"""

from bert_recipes.api.cleaning import clean
from bert_recipes.api.cloud import sagemaker_submit, sagemaker_train
from bert_recipes.api.corpora import convert, merge, tokenizer
from bert_recipes.api.evaluation import evaluate
from bert_recipes.api.experiments import glue, suite, sweep
from bert_recipes.api.machine import benchmark, doctor
from bert_recipes.api.models import adapt, export, load_model, load_tokenizer
from bert_recipes.api.outcomes import Run
from bert_recipes.api.prediction import predict, serve
from bert_recipes.api.reports import report
from bert_recipes.api.routes import auto
from bert_recipes.api.training import cooldown, plan, train
from bert_recipes.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "Run",
    "UserError",
    "adapt",
    "auto",
    "benchmark",
    "clean",
    "convert",
    "cooldown",
    "doctor",
    "evaluate",
    "export",
    "glue",
    "load_model",
    "load_tokenizer",
    "merge",
    "plan",
    "predict",
    "report",
    "sagemaker_submit",
    "sagemaker_train",
    "serve",
    "suite",
    "sweep",
    "tokenizer",
    "train",
]
