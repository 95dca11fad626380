"""The commands that run a trained model: `predict` and `serve`."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Unpack

from bert_recipes.api.models import already_loaded, check_sources, restore_source
from bert_recipes.api.options import TableOptions
from bert_recipes.api.signatures import Count, Device, PathLike, command
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError, first_line
from bert_recipes.paths import check_file

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from bert_recipes.inference.predictor import Predictor

_BATCH_SIZE = 32
_TEXTS_AT_ONCE = 2048
_KEY_VARIABLE = "BERT_RECIPES_API_KEY"
# The bytes of a body, the inputs in it, and the waiting requests. Those for search admit what OpenAI's clients send.
_LIMITS, _SEARCH_LIMITS = (1_000_000, 64, 64), (10_000_000, 2048, 256)
# These are in the help of both `predict` and `serve`.
_TASK_HELP = "fill-mask, classify, tag, answer, summarize, embed, or a class. The default is what its head is for."
_LENGTH_HELP = "Where inputs are cut, or their windows' size. The default is the fine-tuning's, or the model's limit."
_ROLE_HELP = "For an embedder: whose prompt the texts get. Without it, they get its default prompt, if it has one."
_DEVICE_HELP = "The default is a GPU if there is one. An int8 export runs its graph on the CPU, unless this is gpu."


@contextlib.contextmanager
def flushed_denormals() -> Iterator[None]:
    """Treats denormal numbers as 0 within the block. ALiBi's far attention weights underflow into these slow ones."""
    import torch

    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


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
    if is_path:
        check_sources(model, tokenizer)

        from bert_recipes.tasks.without_torch import predictor_without_torch

        if predictor := predictor_without_torch(os.fspath(model), task, device, batch_size, max_seq_len, tokenizer):
            yield predictor
            return
    trained = restore_source(model, tokenizer) if is_path else already_loaded(model, tokenizer)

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


def _give_role(predictor: "Predictor", role: Literal["query", "document"] | None, advice: str) -> None:
    if role and predictor.output != "vectors":
        raise UserError(f"--role has no effect on --task {predictor.task}. Leave it out.")
    predictor.role = role
    if predictor.needs_role:
        notice(f"{predictor.description.path} has prompts for queries and documents, and is worse without. {advice}")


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
    from bert_recipes.labelled.load import read_texts
    from bert_recipes.readers.options import ReadOptions
    from bert_recipes.readers.records import storable

    if file == "-":
        return [(storable(line.strip()),) for line in sys.stdin if line.strip()]
    columns = options.pop("text_column", None), options.pop("text_pair_column", None)
    inputs = read_texts(file, ReadOptions(**options), *columns, predictor.columns)
    for first in inputs[:1]:
        predictor.show_input(first)
    return inputs


@command
def predict(
    model: "PathLike | PreTrainedModel",
    texts: str | Iterable[str | Sequence[str]] | None = None,
    *,
    pair: Sequence[str] | None = None,
    file: PathLike | None = None,
    task: str | type | None = None,
    role: Literal["query", "document"] | None = None,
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
        role: {_ROLE_HELP}
        top_k: The number of candidates or classes to show.
        max_seq_len: {_LENGTH_HELP}
        batch_size: The most inputs in a forward pass.
        device: {_DEVICE_HELP}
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

    from bert_recipes.tokenization.tokenizer import is_much_unknown

    results = []
    with _predictor(model, task, tokenizer, batch_size, max_seq_len, device) as predictor:
        _give_role(predictor, role, "Pass --role query or --role document.")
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
    if is_much_unknown(predictor.unknown_tokens, predictor.tokens_read):
        share = predictor.unknown_tokens / predictor.tokens_read
        notice(f"{share:.0%} of the inputs' tokens are unknown to the model, so its answers mean little.")
    return results[0] if isinstance(texts, str) and results else results


@command
def serve(
    model: "PathLike | PreTrainedModel",
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    max_body_bytes: Count | None = None,
    max_batch: Count | None = None,
    max_waiting: Count | None = None,
    max_answer_bytes: Count | None = None,
    upload_timeout: Count = 20,
    task: str | type | None = None,
    role: Literal["query", "document"] | None = None,
    max_seq_len: Count | None = None,
    batch_size: Count = _BATCH_SIZE,
    device: Device | None = None,
    tokenizer: PathLike | None = None,
) -> None:
    """Answers prediction requests over HTTP, until it is interrupted.

    The routes are /invocations, OpenAI's /v1/embeddings, /rerank, /health and /metrics.
    If ${_KEY_VARIABLE} is set, clients must send it as their key.

    Args:
        model: A checkpoint, a run's folder, a model folder or a hub id.
        host: The address to listen on. Only this machine can reach 127.0.0.1.
        port: 0 takes a free one.
        max_body_bytes: The size of the largest request. The default is 1 MB, or 10 for an embedder or a reranker.
        max_batch: The most inputs in a request. The default is {_LIMITS[1]}, or {_SEARCH_LIMITS[1]} for those.
        max_waiting: The most requests that may wait. The default is {_LIMITS[2]}, or {_SEARCH_LIMITS[2]} for those.
        max_answer_bytes: The default is ten times --max_body_bytes, and at least 10 MB.
        upload_timeout: The seconds for a request's headers, and again for its body.
        task: {_TASK_HELP}
        role: {_ROLE_HELP}
        max_seq_len: {_LENGTH_HELP}
        batch_size: The most inputs in a forward pass.
        device: {_DEVICE_HELP}
        tokenizer: The tokenizer of a checkpoint that has none.
    """
    if (key := os.environ.get(_KEY_VARIABLE)) is not None and not (key := key.strip()):
        raise UserError(f"{_KEY_VARIABLE} is empty, which would let anyone in. Give it a key, or unset it.")
    with _predictor(model, task, tokenizer, batch_size, max_seq_len, device) as predictor:
        from bert_recipes.inference.serving.requests import Limits
        from bert_recipes.inference.serving.search import is_embedder, is_reranker, model_name
        from bert_recipes.inference.serving.server import build_app, build_server

        name = model_name(predictor)
        _give_role(predictor, role, f"Clients should ask for the model {name}:query or {name}:document.")
        usual = _SEARCH_LIMITS if is_embedder(predictor) or is_reranker(predictor) else _LIMITS
        max_body_bytes, max_batch, max_waiting = (
            max_body_bytes or usual[0],
            max_batch or usual[1],
            max_waiting or usual[2],
        )
        answer_bytes = max_answer_bytes or max(10 * max_body_bytes, Limits.answer_bytes)
        app = build_app(predictor, Limits(max_body_bytes, max_batch, max_waiting, answer_bytes, upload_timeout), key)
        is_v6 = ":" in host
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UserError(f"{host}:{port} cannot be served: {first_line(error)}. Try another --port.") from None
        # asyncio would not set it on this socket, and each answer's body would wait 40 ms for its headers' ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"
        limits = f"for up to {max_batch} inputs and {max_body_bytes:,} bytes"
        say(f"Serving {predictor.task} at {address}, {limits}, on {predictor.device}")
        with listener, contextlib.suppress(KeyboardInterrupt):
            build_server(app, upload_timeout, log_level="warning").run([listener])
