"""What one key of a fine-tuning recipe means for another."""

from bert_recipes.config.parsing import to_plain
from bert_recipes.config.resolve import expand, resolve_tokenizer
from bert_recipes.config.schema import FinetuningRecipe, LabelledRecipe
from bert_recipes.errors import UserError


def as_list(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def resolve_finetuning(recipe: FinetuningRecipe) -> None:
    """The model's keys are resolved later, once the source has told its architecture."""
    resolve_tokenizer(recipe)
    _resolve_source(recipe)
    if isinstance(recipe, LabelledRecipe):
        _check_data(recipe)
    if recipe.test_file and not recipe.save_folder:
        raise UserError("test_file is scored on the best checkpoint, which needs a save_folder. Set one.")
    if recipe.device == "tpu":
        raise UserError("Fine-tuning does not run on a TPU. Pass device=cpu or device=gpu.")


def _resolve_source(recipe: FinetuningRecipe) -> None:
    """Leaves `load_path` as the only key that names weights."""
    model = recipe.model
    if model.use_pretrained and not model.pretrained_model_name:
        raise UserError("model.use_pretrained needs a model.pretrained_model_name. Or pass load_path=HUB_ID.")
    if recipe.load_path and model.pretrained_checkpoint:
        raise UserError("load_path and model.pretrained_checkpoint both name a start. Keep one of them.")
    named = model.pretrained_checkpoint or (model.pretrained_model_name if model.use_pretrained else None)
    recipe.load_path = expand(recipe, "load_path", recipe.load_path or named)
    model.pretrained_checkpoint, model.use_pretrained = None, False
    sizes = [name for name, value in to_plain(model.model_config).items() if value and "dropout" not in name]
    if not (recipe.load_path or recipe.random_init or sizes or model.pretrained_model_name or model.model_type):
        raise UserError(
            "There is no model to fine-tune. Pass load_path= with a checkpoint, a run's folder, a model folder "
            "or a hub id. To train from random weights, pass random_init=true."
        )


def refuse_keys(recipe: LabelledRecipe, reason: str, *keys: str) -> None:
    """Refuses any of the keys that is set. `reason` says where they have no effect."""
    for key in keys:
        if getattr(recipe, key) not in (None, "auto"):
            raise UserError(f"{key} has no effect {reason}. Leave it out.")


def _check_data(recipe: LabelledRecipe) -> None:
    if bool(recipe.train_file) == bool(recipe.dataset):
        raise UserError("Name the labelled data once: train_file=FILE eval_file=FILE, or dataset=HUB_ID.")
    if recipe.dataset:
        refuse_keys(recipe, "on a hub data set", "eval_file", "encoding", "delimiter", "header_line", "quotes", "sheet")
    else:
        refuse_keys(recipe, "on files", "data_subset", "train_split", "eval_split")
    if recipe.eval_file or recipe.eval_split:
        refuse_keys(recipe, "where evaluation data is named", "eval_fraction")
    columns = len(as_list(recipe.label_column))
    if columns > 1 and recipe.problem_type not in ("auto", "multi_label"):
        raise UserError("Several label columns are for problem_type=multi_label. Name one label_column.")
    if columns > 1:
        refuse_keys(recipe, "where each label has a column", "label_separator", "labels")
    if recipe.problem_type in ("single_label", "regression"):
        refuse_keys(recipe, f"on problem_type={recipe.problem_type}", "label_separator")
    if recipe.problem_type == "regression":
        refuse_keys(recipe, "on problem_type=regression", "labels")
    if recipe.labels and len({*recipe.labels}) < len(recipe.labels):
        raise UserError("labels names one label twice. Give each once.")
    check_encoding(recipe.encoding or "utf-8")


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
    except LookupError:
        raise UserError(f"There is no encoding '{name}'. Give one such as cp1252 or utf-16-le.") from None
