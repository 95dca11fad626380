"""The commands that load, change or run a trained model: `adapt`, `export`, `predict` and `serve`."""

import contextlib
import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from bert_recipes.api.options import DatasetOptions, TableOptions, changed_options, open_dataset, path_text
from bert_recipes.api.signatures import Count, Device, PathLike, PathLikes, command
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError, first_line
from bert_recipes.paths import check_file, check_model, check_tokenizer
from bert_recipes.stores import is_remote

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from bert_recipes.encoders.loading import Trained
    from bert_recipes.inference.predictor import Predictor

_BATCH_SIZE = 32
_TEXTS_AT_ONCE = 2048
# These are in the help of both `predict` and `serve`.
_TASK_HELP = "fill-mask, classify, tag, answer, summarize, embed, or a class. The default is what its head is for."
_LENGTH_HELP = "Where inputs are cut, or their windows' size. The default is the fine-tuning's, or the model's limit."

# What `predict` needs to know of each model that `load_model` has returned, for as long as that model lives.
_loaded: "weakref.WeakKeyDictionary[PreTrainedModel, Any]" = weakref.WeakKeyDictionary()


def _check_sources(model: PathLike, tokenizer: PathLike | None) -> None:

    check_model(os.fspath(model))
    check_tokenizer(path_text(tokenizer))


def _restore(source: PathLike, tokenizer: PathLike | None) -> "Trained":
    _check_sources(source, tokenizer)

    from bert_recipes.encoders.loading import restore

    return restore(os.fspath(source), path_text(tokenizer))


def _local_folder(out: PathLike) -> Path:
    if is_remote(os.fspath(out)):
        raise UserError(f"{out} is no local folder. Export to one, and upload that.")
    return Path(out).expanduser()


@contextlib.contextmanager
def flushed_denormals() -> Iterator[None]:
    """Treats denormal numbers as 0 within the block. ALiBi's far attention weights underflow into these slow ones."""
    import torch

    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@command
def load_model(source: PathLike, *, tokenizer: PathLike | None = None) -> "PreTrainedModel":
    """Returns a `transformers` model with its head, on the CPU and in evaluation mode.

    Args:
        source: A checkpoint, a run's folder, a model folder or a hub id. No code from it is run.
        tokenizer: The tokenizer of a checkpoint that has none.
    """
    _check_sources(source, tokenizer)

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
    _check_sources(source, None)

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
    _check_sources(model, tokenizer)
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
) -> Path:
    """Writes a Hugging Face folder, loads it again, and compares its outputs.

    Args:
        source: A checkpoint, a run's folder, a model folder or a hub id.
        out: A new or empty folder.
        onnx: Add model.onnx, checked with onnxruntime.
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
    folder = _local_folder(out)
    _check_sources(source, tokenizer)

    from bert_recipes.inference.card import Facts
    from bert_recipes.inference.export import export
    from bert_recipes.inference.publishing import Repository

    facts = Facts(language, license, corpus, path_text(scores))
    repository = Repository(push_to_hub, public, overwrite) if push_to_hub else None
    export(os.fspath(source), folder, path_text(tokenizer), onnx, overwrite, facts, repository, gguf, allow_collapsed)
    return folder


def _already_loaded(model: "PreTrainedModel", tokenizer: PathLike | None) -> "Trained":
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


@contextlib.contextmanager
def _predictor(
    model: "PathLike | PreTrainedModel",
    task: str | type | None,
    tokenizer: PathLike | None,
    batch_size: int,
    max_seq_len: int | None,
    device: str | None,
) -> "Iterator[Predictor]":
    """Gives the model's predictor. A model from `load_model` is in evaluation mode only within the block."""
    is_path = isinstance(model, str | os.PathLike)
    trained = _restore(model, tokenizer) if is_path else _already_loaded(model, tokenizer)

    from bert_recipes.config.components import target_of
    from bert_recipes.tasks.catalog import predictor_for
    from bert_recipes.training.hardware.cards import prediction_device

    place = prediction_device(device) if is_path or device else str(trained.encoder.device)
    predictor_class = predictor_for(trained, target_of(task, "task") if isinstance(task, type) else task)
    was_training = trained.model.training
    try:
        trained.model.eval()
        with flushed_denormals():
            yield predictor_class(trained, place, batch_size, max_seq_len)
    finally:
        trained.model.train(was_training)


def _given_inputs(texts: Any, pair: Sequence[str] | None) -> list[tuple[str, ...]]:
    """Returns each input as a tuple of one or two texts."""
    from bert_recipes.readers.records import storable

    if not isinstance(texts, Iterable) or isinstance(texts, dict) or (isinstance(texts, tuple) and len(texts) == 2):
        raise UserError("Give one text, or a list: [first, second] for two texts, or [(first, second)] for a pair.")
    texts = [texts] if isinstance(texts, str) else [*texts]
    if pair and len(pair) != len(texts):
        raise UserError("Give one --pair for each text among the arguments.")
    inputs = []
    for number, text in enumerate(zip(texts, pair, strict=True) if pair else texts, 1):
        parts = tuple(text) if isinstance(text, tuple | list) else (text,)
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise UserError(f"Input {number} is {repr(text)[:60]}, but must be a text or a pair of texts.")
        inputs.append(tuple(storable(str(part)) for part in parts))
    if len(inputs) == 1 and os.path.isfile(inputs[0][0]):  # noqa: PTH113 (Path raises on a long text.)
        notice(f"'{inputs[0][0]}' is taken as a text. To read that file, pass --file.")
    return inputs


def _file_inputs(file: str, options: dict[str, Any], predictor: "Predictor") -> list[tuple[str, ...]]:
    """Reads the inputs from a file, or for `-` from the lines of stdin."""
    from bert_recipes.data.inputs import encode_texts
    from bert_recipes.labelled.load import read_texts
    from bert_recipes.readers.options import ReadOptions
    from bert_recipes.readers.records import storable
    from bert_recipes.tokenization.tokenizer import show_first

    if file == "-":
        return [(storable(line.strip()),) for line in sys.stdin if line.strip()]
    columns = options.pop("text_column", None), options.pop("text_pair_column", None)
    inputs = read_texts(file, ReadOptions(**options), *columns, predictor.columns)
    for first in encode_texts(predictor.tokenizer, inputs[:1], predictor.longest):
        show_first(predictor.tokenizer, first.ids)
    return inputs


@command
def predict(
    model: "PathLike | PreTrainedModel",
    texts: str | Iterable[str | Sequence[str]] | None = None,
    *,
    pair: Sequence[str] | None = None,
    file: PathLike | None = None,
    task: str | type | None = None,
    top_k: Count | None = None,
    max_seq_len: Count | None = None,
    batch_size: Count = _BATCH_SIZE,
    device: Device | None = None,
    tokenizer: PathLike | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    encoding: str | None = None,
    on_batch: "Callable[[Predictor, list[tuple[str, ...]], list[Any]], None] | None" = None,
    **tables: Unpack[TableOptions],
) -> Any:
    """Fills masks, classifies, tags, answers questions, summarizes or embeds.

    Args:
        model: A checkpoint, a run's folder, a model folder or a hub id.
        texts: The inputs. Write [MASK] for a word to fill in.
        pair: A text's second text, or a question's context. Give one for each text.
        file: A text a line (- for stdin), or CSV, TSV, .xlsx, JSON Lines or Parquet.
        task: {_TASK_HELP}
        top_k: The number of candidates or classes to show.
        max_seq_len: {_LENGTH_HELP}
        batch_size: The most inputs in a forward pass.
        device: The default is a GPU if there is one.
        tokenizer: The tokenizer of a checkpoint that has none.
        text_column: The texts' column in --file. The default is found by its name.
        text_pair_column: The second texts' column in --file.
        encoding: That of --file. The default is UTF-8.
        on_batch: Gets the predictor, some inputs and their predictions as they are done. These are then not kept.

    Returns:
        A prediction for each input, as `--json` has them. One text alone gives one prediction.

    Note:
        An input may be a pair of texts. A model from `load_model` stays on its device unless `device` is given.
    """
    if (texts is None) == (file is None):
        raise UserError("Give either texts as arguments, or --file.")
    stated = {"text_column": text_column, "text_pair_column": text_pair_column, "encoding": encoding, **tables}
    reading = {name: value for name, value in stated.items() if value is not None}
    if file not in (None, "-"):
        check_file(str(file))
    elif reading:
        raise UserError(f"--{next(iter(reading))} is for a --file. Leave it out.")
    inputs = _given_inputs([] if texts is None else texts, pair)

    results = []
    with _predictor(model, task, tokenizer, batch_size, max_seq_len, device) as predictor:
        inputs = inputs if file is None else _file_inputs(os.fspath(file), reading, predictor)
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            batch = inputs[start : start + _TEXTS_AT_ONCE]
            predictions = predictor(batch, top_k, first=start + 1)
            if on_batch:
                on_batch(predictor, batch, predictions)
            else:
                results += predictions
    if predictor.rows_cut:
        notice(f"{predictor.rows_cut:,} input(s) were cut to {predictor.cut_at}.")
    return results[0] if isinstance(texts, str) and results else results


@command
def serve(
    model: "PathLike | PreTrainedModel",
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    max_body_bytes: Count = 1_000_000,
    max_batch: Count = 64,
    max_waiting: Count = 64,
    max_answer_bytes: Count | None = None,
    upload_timeout: Count = 20,
    task: str | type | None = None,
    max_seq_len: Count | None = None,
    batch_size: Count = _BATCH_SIZE,
    device: Device | None = None,
    tokenizer: PathLike | None = None,
) -> None:
    """Answers prediction requests over HTTP, until it is interrupted.

    The routes are /ping and /invocations. There is no authentication.

    Args:
        model: A checkpoint, a run's folder, a model folder or a hub id.
        host: The address to listen on. Only this machine can reach 127.0.0.1.
        port: 0 takes a free one.
        max_body_bytes: The size of the largest request.
        max_batch: The most inputs in a request.
        max_waiting: The most requests that may wait.
        max_answer_bytes: The default is ten times --max_body_bytes, and at least 10 MB.
        upload_timeout: The seconds for a request's headers, and again for its body.
        task: {_TASK_HELP}
        max_seq_len: {_LENGTH_HELP}
        batch_size: The most inputs in a forward pass.
        device: The default is a GPU if there is one.
        tokenizer: The tokenizer of a checkpoint that has none.
    """
    with _predictor(model, task, tokenizer, batch_size, max_seq_len, device) as predictor:
        from bert_recipes.inference.server import Limits, build_app, build_server

        answer_bytes = max_answer_bytes or max(10 * max_body_bytes, Limits.answer_bytes)
        app = build_app(predictor, Limits(max_body_bytes, max_batch, max_waiting, answer_bytes, upload_timeout))
        is_v6 = ":" in host
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UserError(f"{host}:{port} cannot be served: {first_line(error)}. Try another --port.") from None
        address = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"
        limits = f"for up to {max_batch} inputs and {max_body_bytes:,} bytes"
        say(f"Serving {predictor.task} at {address}, {limits}, on {predictor.device}")
        with listener, contextlib.suppress(KeyboardInterrupt):
            build_server(app, upload_timeout, log_level="warning").run([listener])
