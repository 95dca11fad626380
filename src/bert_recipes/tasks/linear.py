"""A linear model as an export, which `predict` and `serve` run without torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from bert_recipes.checkpoints.metadata import EXPORT_VERSION, ModelMetadata, read_metadata, write_metadata
from bert_recipes.errors import UserError, first_line
from bert_recipes.evaluation.baselines.linear import LONGEST_TEXT, LinearModel, read_cells
from bert_recipes.inference.edits import CARD, CONFIG, with_checksums
from bert_recipes.inference.markdown import literal
from bert_recipes.inference.onnx_runtime import export_config
from bert_recipes.inference.predictor import Predictor, Text, softmax
from bert_recipes.inference.runtime import Description
from bert_recipes.tasks.classification.predictor import PROBLEM_TYPES, Classifier
from bert_recipes.tasks.tagger import Tagger

FORMAT_VERSION = 1
WEIGHTS = "linear.safetensors"


def is_linear_export(location: str) -> bool:
    return "linear" in read_metadata(export_config(location))


@dataclass(frozen=True)
class LinearExport:
    model: LinearModel
    metadata: ModelMetadata  # How it takes its inputs, in the keys that an encoder has for that.

    def write(self, folder: Path) -> None:
        model = self.model
        folder.mkdir(parents=True, exist_ok=True)
        save_file(model.arrays(), folder / WEIGHTS)
        reads = "each word and its neighbours" if model.problem == "tagging" else "a text's words and characters"
        (folder / CARD).write_text(
            f"# A linear model\n\nIt reads {reads}, and was fitted to {model.row_count:,} rows. "
            f"Its outputs are: {', '.join(map(literal, model.names))}.\n\n"
            "It is no model of `transformers`. Run it with `bert-recipes predict` or `bert-recipes serve`.\n",
            "utf-8",
        )
        config = {"model_type": "linear", "id2label": {str(number): name for number, name in enumerate(model.names)}}
        settings = {"format_version": FORMAT_VERSION, "problem": model.problem, "rows": model.row_count}
        write_metadata(config, {**self.metadata, "linear": settings, "format_version": EXPORT_VERSION})
        (folder / CONFIG).touch()  # It is among the files that it lists.
        (folder / CONFIG).write_text(json.dumps(with_checksums(config, folder), indent=2, ensure_ascii=False), "utf-8")

    @classmethod
    def read(cls, location: str) -> "LinearExport":
        config = export_config(location)
        metadata = read_metadata(config)
        settings = metadata["linear"]
        if settings["format_version"] > FORMAT_VERSION:
            raise UserError(f"{location} is from a later release. Upgrade bert-recipes.")
        try:
            names = [config["id2label"][number] for number in sorted(config["id2label"], key=int)]
            arrays = load_file(Path(location, WEIGHTS).expanduser())
            return cls(LinearModel.from_arrays(settings["problem"], names, settings["rows"], arrays), metadata)
        except (OSError, KeyError, SafetensorError) as error:
            raise UserError(f"{location} cannot be loaded: {first_line(error)}. Copy it again.") from None


class _Linear(Predictor):
    """It has no tokenizer and no batches."""

    def __init__(self, location: str, export: LinearExport) -> None:
        self._model = export.model
        problem_type = PROBLEM_TYPES.get(self._model.problem)
        self.description = Description(location, export.metadata, self._model.names, problem_type, 0, None, False)
        self.device = "cpu"
        self._set_up(batch_size=1)

    def show_input(self, text: Text) -> None:
        return


class _LinearClassifier(_Linear, Classifier):
    @property
    def cut_at(self) -> str:
        return f"{LONGEST_TEXT:,} characters, which is all that a linear model reads"

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        self.before_batch()
        self.note_sizes((0, max(map(len, row)) > LONGEST_TEXT) for row in texts)
        outputs = self._model.outputs(read_cells(texts, self._model.problem)) if texts else ()
        return [self._classes(row, top_k) for row in outputs]


class _LinearTagger(_Linear, Tagger):
    def _tagged(self, text: str) -> list[dict[str, Any]]:
        self.before_batch()
        if not (places := self._rules.spans(text)):
            return []
        outputs = self._model.outputs([[text[start:end] for start, end in places]])
        tags = self._model.tags(outputs)
        return self._entities(text, places, tags, softmax(outputs)[range(len(tags)), tags].tolist())

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        return [self._tagged(text) for (text,) in texts]


def linear_predictor(location: str) -> Predictor:
    export = LinearExport.read(location)
    return (_LinearTagger if export.model.problem == "tagging" else _LinearClassifier)(location, export)
