"""The public names for writing a task. `docs/extending.md` explains them. All other modules may change."""

from bert_recipes.config.schema import FinetuningRecipe, PretrainingRecipe
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.data.options import Loader
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import load_encoder
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.scorer import Measurement, Scorer
from bert_recipes.inference.predictor import Predictor
from bert_recipes.tasks.classification.task import Classification, LabelledObjective
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.tasks.mlm import MaskedLM, MaskedLMObjective
from bert_recipes.tasks.tagging import Tagging
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Task

__all__ = [
    "Batch",
    "Classification",
    "Encoded",
    "Encoder",
    "Estimate",
    "Examples",
    "Feed",
    "Finetuning",
    "FinetuningRecipe",
    "LabelledObjective",
    "Loader",
    "MaskedLM",
    "MaskedLMObjective",
    "Measurement",
    "Objective",
    "Predictor",
    "PretrainingRecipe",
    "Scorer",
    "Tagging",
    "Task",
    "encode_texts",
    "load_encoder",
]
