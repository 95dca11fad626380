"""Pre-train a BERT-style encoder on your own text. The public Python API is `bert_recipes.model`."""

from bert_recipes.api import Run, convert, export, load_model, load_tokenizer, predict, train
from bert_recipes.errors import UserError

__version__ = "0.1.0"
__all__ = ["Run", "UserError", "convert", "export", "load_model", "load_tokenizer", "predict", "train"]
