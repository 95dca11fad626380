"""Runs the graph of an int8 export on ONNX Runtime. Nothing here imports torch or transformers."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.checkpoints.metadata import EXPORT_VERSION, read_metadata
from bert_recipes.console import notice
from bert_recipes.data.inputs import Encoded, Prompting
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.batching import padded_arrays
from bert_recipes.inference.edits import CONFIG, edited_in
from bert_recipes.inference.runtime import Description, OutputKind, Runtime
from bert_recipes.tokenization.tokenizer import Conventions, Tokenizer

GRAPH = "model.onnx"
VECTORS = "sentence_embedding"
PROMPT_LENGTH = "prompt_length"  # An input of the graphs whose pooling leaves out the prompt.
SERVED_FILES = (CONFIG, GRAPH, "tokenizer.json")

# ONNX Runtime would otherwise report each model and this machine to Microsoft. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _thread_count() -> int:
    """By itself, ONNX Runtime would start a thread for each core of the host, also in a container that has two."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return (int(stated) if stated.isdecimal() else 0) or cores or 1


class Graph:
    def __init__(self, graph: Path | bytes, threads: int | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        threads = threads or _thread_count()
        options.intra_op_num_threads = 0 if 1 < threads == os.cpu_count() else threads  # 0 is the physical cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Between runs, a server needs the cores.
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self.output_names = [entry.name for entry in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, NDArray[Any]], names: Sequence[str]) -> list[NDArray[Any]]:
        inputs = {PROMPT_LENGTH: np.zeros(len(inputs["input_ids"]), np.int64), **inputs}
        return self._session.run(names, {name: inputs[name] for name in self._inputs})

    def __call__(self, inputs: Mapping[str, NDArray[Any]], name: str) -> NDArray[Any]:
        """Returns one output. With the name `spans`, that is the logits of starts and ends side by side."""
        outputs = self.run(inputs, ["start_logits", "end_logits"] if name == "spans" else [name])
        return np.stack(outputs, 2) if name == "spans" else outputs[0]


def export_config(location: str) -> dict[str, Any]:
    """Returns the config of a local export that this release can read. For any other source, it is empty."""
    try:
        config = json.loads(Path(location, CONFIG).expanduser().read_bytes())
        return config if read_metadata(config)["format_version"] <= EXPORT_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def int8_folder(location: str) -> Path | None:
    """Returns the folder of an int8 export, unless its graph no longer stands for its weights or its tokenizer."""
    folder, config = Path(location).expanduser(), export_config(location)
    metadata = read_metadata(config)
    if "int8" not in metadata or not (folder / GRAPH).is_file():
        return None
    sources = [name for name in metadata["files"] if name.endswith((".safetensors", "tokenizer.json"))]
    if edited := edited_in(folder, config, [name for name in sources if (folder / name).is_file()]):
        notice(f"{edited[0]} in {location} has changed since the export, so {GRAPH} is not used. Export it again.")
        return None
    return folder


class OnnxRuntime(Runtime):
    device = "cpu"
    most_tokens = 256  # So small a batch has little padding, and its states stay in a core's cache.

    def __init__(self, folder: Path) -> None:
        config = export_config(str(folder))
        metadata = read_metadata(config)
        stored = metadata["int8"]
        try:
            self.tokenizer = Tokenizer.without_transformers(folder / "tokenizer.json", Conventions(**stored["tokens"]))
            self._bytes = (folder / GRAPH).read_bytes()  # A server's folder may be replaced before `_pool` is made.
            self._graph = Graph(self._bytes)
        except Exception as error:  # Both libraries raise kinds of their own.
            raise UserError(f"{folder} cannot be loaded: {first_line(error)[:200]}. Copy it again.") from None
        self._threads, self._local = _thread_count(), threading.local()
        names = config.get("id2label") or dict(enumerate(stored["labels"]))  # transformers omits its two usual ones.
        self.description = Description(
            str(folder),
            metadata,
            [names[number] for number in sorted(names, key=int)],
            config.get("problem_type"),
            stored["usual_length"],
            stored["longest_input"],
            stored["has_collapsed"],
        )
        self._prompting = Prompting(**stored["prompting"])

    @property
    def prompting(self) -> Prompting:
        return self._prompting

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads, "graph", setattr, (self._local, "graph", Graph(self._bytes, 1)))

    def map(self, step: Callable[[Any], Any], batches: Sequence[Any]) -> Iterable[Any]:
        """A batch on each core is a third faster than all cores on each batch, which waits at every operation."""
        return self._pool.map(step, batches) if len(batches) >= self._threads > 1 else map(step, batches)

    def outputs(self, rows: Sequence[Encoded], kind: OutputKind) -> NDArray[Any]:
        inputs, graph = padded_arrays(rows, self.tokenizer.pad_id), getattr(self._local, "graph", self._graph)
        if kind != "vectors":
            return graph(inputs, kind)
        return graph({**inputs, PROMPT_LENGTH: np.array([row.places[0] for row in rows], np.int64)}, VECTORS)
