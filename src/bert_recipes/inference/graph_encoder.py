"""Lets the scorers, and a teacher, run an int8 graph in place of the weights."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bert_recipes.data.batch import Batch
from bert_recipes.encoders.huggingface import HuggingFaceEncoder, split_by_length
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained
from bert_recipes.inference.onnx_runtime import GRAPH, Graph, int8_folder


class GraphEncoder(HuggingFaceEncoder):
    """Its `logits` and `states` come from the graph, as far as that has them. It has no gradients."""

    def __init__(self, original: Encoder, graph: Path) -> None:
        super().__init__(original.model, original.head, original.pad_id)
        self.find_sentence_head = original.find_sentence_head
        self._original_states = original.states
        self._graph = Graph(graph)
        self.eval()

    def _output(self, batch: Batch, name: str) -> Tensor:
        return torch.cat([self._output_of_part(part, name) for part in split_by_length(self.usable(batch))])

    def _output_of_part(self, batch: Batch, name: str) -> Tensor:
        inputs, places = self._padded(batch)
        arrays = {key: value.cpu().numpy() for key, value in inputs.items()}
        output = self._graph({"token_type_ids": np.zeros_like(arrays["input_ids"]), **arrays}, name)
        return self.to_device(output if output.ndim == 2 else output.reshape(-1, output.shape[2])[places])

    def logits(self, batch: Batch) -> Tensor:
        return self._output(batch, "spans" if self.head.name == "answer" else "logits")

    def states(self, batch: Batch) -> Tensor:
        name = "last_hidden_state"
        return self._output(batch, name) if name in self._graph.output_names else self._original_states(batch)


def as_served(trained: Trained) -> Encoder:
    """Returns the encoder that gives what `predict` gives. That is the graph, for an int8 export."""
    folder = int8_folder(trained.source.path)
    return GraphEncoder(trained.encoder, folder / GRAPH) if folder else trained.encoder
