"""Finds the predictor of an export that runs without torch: an int8 graph, or a linear model."""

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.errors import UserError
from bert_recipes.inference.onnx_runtime import OnnxRuntime, export_config, int8_folder
from bert_recipes.inference.predictor import Predictor
from bert_recipes.tasks.classification.predictor import Classifier
from bert_recipes.tasks.embedding.predictor import Embedder
from bert_recipes.tasks.linear import is_linear_export, linear_predictor
from bert_recipes.tasks.mask_filler import MaskFiller
from bert_recipes.tasks.question_answering.predictor import Answerer
from bert_recipes.tasks.tagger import Tagger

_BY_HEAD = {predictor.task: predictor for predictor in (Classifier, Tagger, Answerer, Embedder, MaskFiller)}


def predictor_without_torch(
    location: str,
    task: object = None,
    device: str | None = None,
    batch_size: int = 32,
    longest: int | None = None,
    tokenizer: object = None,
) -> Predictor | None:
    """Returns None for any other source, and where the options ask for what only the weights can do."""
    if is_linear_export(location):
        predictor = linear_predictor(location)
        unusable = {
            "task": task not in (None, predictor.task),
            "device": device == "gpu",
            "max_seq_len": longest,
            "tokenizer": tokenizer,
        }
        if flag := next((name for name, is_given in unusable.items() if is_given), None):
            raise UserError(f"{location} is a linear model, which cannot follow this --{flag}. Leave it out.")
        return predictor
    metadata = read_metadata(export_config(location))
    head = metadata.get("int8", {}).get("head")
    needs_weights = device == "gpu" or tokenizer or task not in (None, head) or (metadata.get("task") and not task)
    if head not in _BY_HEAD or needs_weights or not (folder := int8_folder(location)):
        return None
    return _BY_HEAD[head](OnnxRuntime(folder), "cpu", batch_size, longest)
