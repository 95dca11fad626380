"""Where a fine-tuning run starts: from its own checkpoint, from `load_path`, or from random weights."""

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.reader import Checkpoint, Origin
from bert_recipes.checkpoints.sources import NoSuchModel, is_hub_id, open_model
from bert_recipes.config.parsing import parse
from bert_recipes.config.resolve import resolve_model
from bert_recipes.config.schema import Alibi, GatedLinearUnits, LabelledRecipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.training.start import NEW_RUN, Start, absolute, check_overwrite, restart


def _path(location: str) -> str:
    return location if is_hub_id(location) else absolute(location)


def _check_same_run(recipe: LabelledRecipe, newest: Checkpoint) -> None:
    record = newest.record
    if not (record and record.is_finetuning):
        raise UserError(f"save_folder holds a pre-training run, with {newest.path}. {NEW_RUN}")
    for key in ("task", "max_seq_len", "seed", "random_init"):
        if record.recipe[key] != getattr(recipe, key):
            raise UserError(f"The run that wrote {newest.path} has {key}={record.recipe[key]}. Restore that. {NEW_RUN}")
    began = record.origins[0] if record.origins else None
    if began and recipe.load_path:
        named_alike = began.path in (recipe.load_path, absolute(recipe.load_path))
        try:
            is_same = open_model(began.path if named_alike else recipe.load_path).identity == began.identity
        except NoSuchModel:  # It need not outlast the first checkpoint.
            is_same = named_alike
    else:
        is_same = not began and not recipe.load_path
    if not is_same:
        source = f"the weights that {began.path} then had" if began else "random weights"
        raise UserError(f"The run that wrote {newest.path} began from {source}, not from this load_path. {NEW_RUN}")


def _choose(recipe: LabelledRecipe) -> Start:
    folder = RunFolder(recipe.save_folder) if recipe.save_folder else None
    if folder and folder.traces():
        newest = folder.newest()
        assert newest
        if recipe.autoresume or not (newest.record and newest.record.is_finetuning):
            _check_same_run(recipe, newest)
            return restart(folder, newest)
        check_overwrite(recipe, folder)
    if not recipe.load_path:
        if not recipe.random_init:
            notice("There is no load_path, so the whole model starts from random weights.")
        return Start(folder)
    source = open_model(recipe.load_path)
    source.state.pop("optimizers", None)
    return Start(folder, "weights", source, origins=(Origin(_path(recipe.load_path), source.identity, "weights"),))


def choose_start(recipe: LabelledRecipe) -> Start:
    """Also gives the recipe the checkpoint's kind of model."""
    start = _choose(recipe)
    if checkpoint := start.checkpoint:
        if "model.name" not in recipe.overridden:
            recipe.model.name = "mosaic_bert" if checkpoint.model_name == "mosaic_bert" else "hf_bert"
        for name, kind in (("alibi", Alibi), ("gated_linear_units", GatedLinearUnits)):
            if name in checkpoint.surgery:
                setattr(recipe.algorithms, name, parse(kind, checkpoint.surgery[name]))
            elif getattr(recipe.algorithms, name) and checkpoint.model_name == "hf_bert":
                raise UserError(f"{checkpoint.path} was trained without algorithms.{name}. Leave it out.")
    resolve_model(recipe)
    return start
