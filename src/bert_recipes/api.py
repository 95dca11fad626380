"""The Python API. Each function imports what it needs, so `import bert_recipes` is instant."""

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from bert_recipes.encoders.loading import Trained
    from bert_recipes.training.run import Outcome

Location = str | os.PathLike[str]

# What `predict` needs to know of each model that `load_model` has returned, for as long as that model lives.
_loaded: "weakref.WeakKeyDictionary[PreTrainedModel, Any]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Run:
    """A run that has ended. Local places are `Path`s, and those in an object store are texts.

    Attributes:
        folder: Where the run was saved. It is None if `save_folder` is empty.
        checkpoint: The best checkpoint of a fine-tuning run, and else the newest one.
        metrics: That checkpoint's `step` and evaluation scores, and the last step's `train_loss`.
    """

    folder: Path | str | None
    checkpoint: Path | str | None
    metrics: dict[str, Any]


def _place(location: str) -> Path | str:
    return location if "://" in location else Path(location)


def _as_run(outcome: "Outcome") -> Run:
    metrics = {"step": outcome.last_step, **outcome.scores, "train_loss": outcome.train_loss}
    if outcome.folder is None:
        return Run(None, None, metrics)
    location = outcome.folder.location
    name = outcome.checkpoint_name
    return Run(_place(location), _place(f"{location}/{name}") if name else None, metrics)


def train(recipe: Location, /, **overrides: Any) -> Run:
    """Trains in this process, on one device, as `bert-recipes train` does. The same call resumes the run.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Recipe keys. A section is a dict, as in `optimizer={"lr": 1e-3}`. A class stands for its `_target_`.
    """
    from bert_recipes.config.load import load_recipe
    from bert_recipes.config.python_values import as_changes
    from bert_recipes.supervision.watch import InProcessWatch

    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("train() runs one process, but WORLD_SIZE is above 1. For several, use `bert-recipes train`.")
    with InProcessWatch(grace_period=0) as watch:
        checked = load_recipe(os.fspath(recipe), as_changes(overrides))
        watch.grace_period = float(checked.grace_period.value)

        import torch

        from bert_recipes.tasks.catalog import build_task
        from bert_recipes.training import run

        watch.take_signals()
        watch.cleanup.callback(torch.set_flush_denormal, False)  # The run switches it on for the whole thread.
        if checked.device in (None, "gpu") and (gpus := torch.cuda.device_count()) > 1:
            notice(f"train() uses one of the {gpus} GPUs. `bert-recipes train` uses all of them.")
        return _as_run(run.train(build_task(checked), watch))


def _restore(source: Location, tokenizer: Location | None) -> "Trained":
    from bert_recipes.encoders.loading import restore

    if not isinstance(source, str | os.PathLike):
        raise UserError(f"The model is given as a {type(source).__name__}. Give its path, such as run.checkpoint.")
    return restore(os.fspath(source), os.fspath(tokenizer) if tokenizer else None)


def load_model(source: Location, *, tokenizer: Location | None = None) -> "PreTrainedModel":
    """Returns a `transformers` model with its head, on the CPU and in evaluation mode.

    Args:
        source: A checkpoint, a run's folder, a model folder or a hub id. No code from it is run.
        tokenizer: The tokenizer of a checkpoint that has none.
    """
    trained = _restore(source, tokenizer)
    _loaded[trained.model] = (trained.source, type(trained.encoder), trained.head, trained.tokenizer)
    return trained.model


def load_tokenizer(source: Location) -> "PreTrainedTokenizerFast":
    """Returns the `transformers` tokenizer of any source that `load_model` takes."""
    from bert_recipes.checkpoints.sources import open_model
    from bert_recipes.encoders.loading import tokenizer_of

    tokenizer = tokenizer_of(open_model(os.fspath(source)), None)
    if tokenizer is None:
        raise UserError(f"{source} has no tokenizer. Load its own with transformers.AutoTokenizer.")
    return tokenizer.pretrained


def _trained(model: "Location | PreTrainedModel", tokenizer: Location | None) -> "Trained":
    from torch.nn import Module

    from bert_recipes.encoders.loading import Trained

    if not isinstance(model, Module):
        return _restore(model, tokenizer)
    if model not in _loaded:
        raise UserError("This model did not come from load_model(), so its tokenizer is unknown. Give its path.")
    if tokenizer:
        raise UserError("tokenizer has no effect on a model that is already loaded. Pass it to load_model().")
    source, kind, head, own_tokenizer = _loaded[model]
    return Trained(source, kind(model, head), own_tokenizer)


def _as_inputs(texts: str | Iterable[str | Sequence[str]]) -> list[tuple[str, ...]]:
    from bert_recipes.readers.records import storable

    if not isinstance(texts, Iterable) or isinstance(texts, dict) or (isinstance(texts, tuple) and len(texts) == 2):
        raise UserError("Give one text, or a list: [first, second] for two texts, or [(first, second)] for a pair.")
    inputs = []
    for number, text in enumerate([texts] if isinstance(texts, str) else texts, 1):
        parts = tuple(text) if isinstance(text, tuple | list) else (text,)
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise UserError(f"Input {number} is {repr(text)[:60]}, but must be a text or a pair of texts.")
        inputs.append(tuple(storable(str(part)) for part in parts))
    return inputs


def predict(
    model: "Location | PreTrainedModel",
    texts: str | Iterable[str | Sequence[str]],
    *,
    task: str | type | None = None,
    top_k: int | None = None,
    max_seq_len: int | None = None,
    batch_size: int = 32,
    device: Literal["cpu", "gpu"] | None = None,
    tokenizer: Location | None = None,
) -> Any:
    """Returns a list with a prediction for each text, as `bert-recipes predict --json` has them.

    Args:
        model: Any source, or a model from `load_model`. That one stays on its device unless `device` is given.
        texts: A list of texts, or of pairs of texts. One text alone gives one prediction.
        task: `fill-mask`, `classify`, `tag`, `answer`, `summarize`, `embed` or a task's class.
            The default is what the model's head is for.
    """
    from bert_recipes.config.python_values import target_of
    from bert_recipes.tasks.catalog import predictor_for
    from bert_recipes.training.hardware.cards import prediction_device

    counts = {"top_k": top_k, "max_seq_len": max_seq_len, "batch_size": batch_size}
    if wrong := [name for name, value in counts.items() if value is not None and (type(value) is not int or value < 1)]:
        raise UserError(f"{wrong[0]} is {counts[wrong[0]]!r}, but must be a whole number above 0.")
    if device not in (None, "cpu", "gpu"):
        raise UserError(f"device is {device!r}, but must be 'cpu' or 'gpu'.")
    inputs = _as_inputs(texts)
    trained = _trained(model, tokenizer)
    place = str(trained.encoder.device) if trained.model is model and not device else prediction_device(device)
    kind = predictor_for(trained, target_of(task, "task") if isinstance(task, type) else task)
    predictor = kind(trained, place, batch_size, max_seq_len)
    was_training = trained.model.training
    try:
        trained.model.eval()
        results = predictor(inputs, top_k) if inputs else []
    finally:
        trained.model.train(was_training)
    if predictor.rows_cut:
        notice(f"{predictor.rows_cut:,} input(s) were cut to {predictor.longest} tokens. See max_seq_len.")
    return results[0] if isinstance(texts, str) else results


def export(
    source: Location,
    out: Location,
    *,
    onnx: bool = False,
    gguf: bool = False,
    overwrite: bool = False,
    tokenizer: Location | None = None,
) -> Path:
    """Writes a Hugging Face folder and checks it, as `bert-recipes export` does. Returns that folder."""
    from bert_recipes.inference import export as exporting

    folder = exporting.local_folder(os.fspath(out))
    exporting.export(os.fspath(source), folder, os.fspath(tokenizer) if tokenizer else None, onnx, overwrite, gguf=gguf)
    return folder


def convert(dataset: Location | Sequence[Location] | None, out_root: Location, **flags: Any) -> Path | str:
    """Converts text into shards, as `bert-recipes convert` does. Returns the corpus's folder.

    Args:
        dataset: Files, folders or a hub data set. It is None with `add_length`.
        flags: The command's flags without their dashes, as in `max_seq_len=[128, 512]` or `pack=True`.
    """
    from bert_recipes.cli import convert as command

    parser = command.build_parser("convert")
    defaults = vars(parser.parse_args(["--out_root", "."]))
    arguments = []
    for name, value in {"dataset": dataset, "out_root": out_root, **flags}.items():
        if name not in defaults:
            raise UserError(f"convert() has no option '{name}'. {suggest(name, defaults, 'options')}")
        if isinstance(value, list | tuple):
            arguments += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            arguments.append(f"--{name}" if value is True else f"--{name}={value}")
    command.run(parser.parse_args(arguments), parser)
    return _place(os.path.expanduser(out_root))  # noqa: PTH111 (A Path would drop a slash from s3://.)
