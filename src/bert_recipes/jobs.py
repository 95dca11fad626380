"""The kind of job that a recipe describes."""

from bert_recipes.config.schema import Finetuning, Recipe
from bert_recipes.finetuning.job import FineTuning
from bert_recipes.training.plan import Job
from bert_recipes.training.pretraining import PreTraining


def job_for(recipe: Recipe | Finetuning) -> Job:
    return PreTraining(recipe) if isinstance(recipe, Recipe) else FineTuning(recipe)
