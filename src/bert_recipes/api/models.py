"""The functions that load a trained model, and the commands that change it: `adapt` and `export`."""

import os
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from bert_recipes.api.options import DatasetOptions, ScoredFileOptions, changed_options, open_dataset, path_text
from bert_recipes.api.signatures import Count, PathLike, PathLikes, command
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.paths import check_labelled_data, check_model, check_tokenizer
from bert_recipes.stores import is_remote

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from bert_recipes.encoders.loading import Trained

# What `predict` needs to know of each model that `load_model` has returned, for as long as that model lives.
_loaded: "weakref.WeakKeyDictionary[PreTrainedModel, Any]" = weakref.WeakKeyDictionary()


def check_sources(model: PathLike, tokenizer: PathLike | None) -> None:
    check_model(os.fspath(model))
    check_tokenizer(path_text(tokenizer))


def restore_source(source: PathLike, tokenizer: PathLike | None) -> "Trained":
    check_sources(source, tokenizer)

    from bert_recipes.encoders.loading import restore

    return restore(os.fspath(source), path_text(tokenizer))


def _local_folder(out: PathLike) -> Path:
    if is_remote(os.fspath(out)):
        raise UserError(f"{out} is no local folder. Export to one, and upload that.")
    return Path(out).expanduser()


@command
def load_model(source: PathLike, *, tokenizer: PathLike | None = None) -> "PreTrainedModel":
    """Returns a `transformers` model with its head, on the CPU and in evaluation mode.

    Args:
        source: A checkpoint, a run's folder, a model folder or a hub id. No code from it is run.
        tokenizer: The tokenizer of a checkpoint that has none.
    """
    check_sources(source, tokenizer)

    from bert_recipes.checkpoints.sources import open_model, refuse_causal_stage
    from bert_recipes.encoders.loading import build_trained, tokenizer_of

    checkpoint = open_model(os.fspath(source))
    try:
        refuse_causal_stage(checkpoint)
    except UserError as error:  # Its weights can still be looked at.
        notice(str(error))
    trained = build_trained(checkpoint, tokenizer_of(checkpoint, path_text(tokenizer)))
    _loaded[trained.model] = (trained.source, type(trained.encoder), trained.head, trained.tokenizer)
    return trained.model


@command
def load_tokenizer(source: PathLike) -> "PreTrainedTokenizerFast":
    """Returns the `transformers` tokenizer of any source that `load_model` takes."""
    check_sources(source, None)

    from bert_recipes.checkpoints.sources import open_model
    from bert_recipes.encoders.loading import tokenizer_of

    tokenizer = tokenizer_of(open_model(os.fspath(source)), None)
    if tokenizer is None:
        raise UserError(f"{source} has no tokenizer. Load its own with transformers.AutoTokenizer.")
    return tokenizer.pretrained


@command
def adapt(
    model: PathLike,
    out: PathLike,
    *,
    tokenizer: PathLike | None = None,
    add_tokens: Count | None = None,
    max_positions: Count | None = None,
    layers: Count | None = None,
    trim: bool = False,
    overwrite: bool = False,
    dataset: PathLikes | None = None,
    **reading: Unpack[DatasetOptions],
) -> Path:
    """Gives a trained model your vocabulary, more positions or fewer layers.

    Args:
        model: A checkpoint, a run's folder, a model folder or a hub id.
        out: A new or empty folder.
        tokenizer: Move the model to this tokenizer.
        add_tokens: Add the N words of --dataset that save the most tokens.
        max_positions: Extend the position table to N tokens.
        layers: Keep N layers, evenly spread.
        trim: Keep only the tokens that --dataset needs, and the letters of its script.
        overwrite: Replace an earlier result.
        dataset: Your text: files, folders and patterns, or the id of one hub data set.

    Returns:
        The new model's folder.
    """
    if not (tokenizer or add_tokens or trim or max_positions or layers):
        flags = "--tokenizer, --add_tokens, --trim, --max_positions or --layers"
        raise UserError(f"There is nothing to change. Give {flags}.")
    if (add_tokens or trim) and not dataset:
        flag = "--add_tokens" if add_tokens else "--trim"
        raise UserError(f"{flag} takes its words from your text. Name that with --dataset.")
    if not dataset and (unused := changed_options(reading)):
        raise UserError(f"--{unused[0]} has no effect without --dataset. Leave it out.")
    folder = _local_folder(out)
    check_sources(model, tokenizer)
    text = open_dataset(dataset, reading, folder) if dataset else None

    from bert_recipes.adapting.adapt import Changes, adapt

    changes = Changes(path_text(tokenizer), add_tokens, max_positions, layers, trim)
    adapt(os.fspath(model), folder, changes, text, overwrite)
    return folder


@command
def export(
    source: PathLike,
    out: PathLike,
    *,
    onnx: bool = False,
    int8: bool = False,
    file: PathLike | None = None,
    gguf: bool = False,
    overwrite: bool = False,
    tokenizer: PathLike | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    language: Sequence[str] = (),
    license: str | None = None,
    corpus: str | None = None,
    scores: PathLike | None = None,
    allow_collapsed: bool = False,
    **reading: Unpack[ScoredFileOptions],
) -> Path:
    """Writes a Hugging Face folder, loads it again, and compares its outputs.

    Args:
        source: A checkpoint, a run's folder, a model folder or a hub id.
        out: A new or empty folder.
        onnx: Add model.onnx, checked with onnxruntime.
        int8: Make that graph int8, with the final answer as an output. `predict` and `serve` then run it.
        file: The rows on which the cost of --int8 is measured. The default is the run's validation rows.
        gguf: Add model.gguf for llama.cpp, of a ModernBERT embedder.
        overwrite: Replace an earlier export, here and on the hub, unless it has been edited.
        tokenizer: The tokenizer of a checkpoint that has none.
        push_to_hub: Also upload it to this repository, which is private if it is new.
        public: Upload to a public repository.
        language: For the model card: codes such as nb or tr.
        license: For the model card: the hub's name for it, such as apache-2.0.
        corpus: For the model card: a sentence on the training text.
        scores: For the model card: a file with the output of `evaluate --json`.
        allow_collapsed: Export a model that gives nearly all inputs the same answer.

    Returns:
        The export's folder.
    """
    if public and not push_to_hub:
        raise UserError("--public has no effect without --push_to_hub. Leave it out.")
    if int8 and not onnx:
        raise UserError("--int8 is a form of the ONNX graph. Add --onnx.")
    if file and not int8:
        raise UserError("--file has no effect without --int8. Leave it out.")
    if reading and not file:
        raise UserError(f"--{next(iter(reading))} has no effect without --file. Leave it out.")
    folder = _local_folder(out)
    check_sources(source, tokenizer)
    if file:
        check_labelled_data(os.fspath(file))

    from bert_recipes.inference.card import Facts
    from bert_recipes.inference.export import Forms, export
    from bert_recipes.inference.publishing import Repository

    facts = Facts(language, license, corpus, path_text(scores))
    repository = Repository(push_to_hub, public, overwrite) if push_to_hub else None
    forms = Forms(onnx, gguf=gguf)
    if int8:
        from bert_recipes.tasks.int8_cost import cost_reporter

        forms = Forms(onnx, int8, gguf, partial(cost_reporter, file=path_text(file), keys={**reading}))
    export(os.fspath(source), folder, path_text(tokenizer), forms, overwrite, facts, repository, allow_collapsed)
    return folder


def already_loaded(model: "PreTrainedModel", tokenizer: PathLike | None) -> "Trained":
    from torch.nn import Module

    from bert_recipes.checkpoints.sources import refuse_causal_stage
    from bert_recipes.encoders.loading import Trained

    if not isinstance(model, Module):
        raise UserError(f"The model is given as a {type(model).__name__}. Give its path, such as run.checkpoint.")
    if model not in _loaded:
        raise UserError("This model did not come from load_model(), so its tokenizer is unknown. Give its path.")
    if tokenizer:
        raise UserError("tokenizer has no effect on a model that is already loaded. Pass it to load_model().")
    source, encoder_class, head, its_tokenizer = _loaded[model]
    refuse_causal_stage(source)
    return Trained(source, encoder_class(model, head), its_tokenizer)
