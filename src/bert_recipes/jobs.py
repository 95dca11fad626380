"""The kind of job that a recipe describes."""

from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe
from bert_recipes.finetuning.job import FineTuning
from bert_recipes.training.pretraining import PreTraining
from bert_recipes.training.setup import Job


def job_for(recipe: PretrainingRecipe | LabelledRecipe) -> Job:
    return PreTraining(recipe) if isinstance(recipe, PretrainingRecipe) else FineTuning(recipe)
