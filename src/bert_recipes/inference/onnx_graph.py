"""An ONNX graph with dynamic batch and length, checked with onnxruntime at other shapes than it was traced at."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import onnx
import torch
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from torch import Tensor, nn
from transformers import PretrainedConfig

from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.onnx_runtime import PROMPT_LENGTH, VECTORS, Graph
from bert_recipes.inference.quantization import in_int8
from bert_recipes.inference.trials import is_per_text, largest_gap, outputs_of, trial_inputs

TOLERANCE = 1e-3  # Of the largest output. Another runtime sums in another order.
_OPSET = 17


class _Positional(nn.Module):
    """An embedder's outputs are followed by its pooled vectors, and with `gives_answers` others' by probabilities."""

    def __init__(self, trained: Trained, gives_answers: bool) -> None:
        super().__init__()
        self.model, self._trial_inputs = trained.model, partial(trial_inputs, trained)
        self._head = trained.head.name if gives_answers or trained.head.name == "embed" else None
        if self._head == "embed":
            self.pooling = sentence_head_of(trained.source) or SentenceHead()
        self._names = [*self.inputs((2,))]

    def inputs(self, lengths: Sequence[int]) -> dict[str, Tensor]:
        inputs = self._trial_inputs(lengths)
        skips = self._head == "embed" and not self.pooling.settings.include_prompt
        return inputs | ({PROMPT_LENGTH: torch.arange(len(lengths)) % 2} if skips else {})

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, config = (
            outputs_of(self.model, {name: inputs[name] for name in inputs if name != PROMPT_LENGTH}),
            self.model.config,
        )
        if self._head == "embed":
            lengths = inputs["attention_mask"].sum(1)
            outputs[VECTORS] = self.pooling(outputs["last_hidden_state"], lengths, inputs.get(PROMPT_LENGTH))
        elif self._head == "classify" and config.problem_type == "multi_label_classification":
            outputs["probabilities"] = outputs["logits"].sigmoid()
        elif self._head in ("classify", "tag") and config.problem_type != "regression" and config.num_labels > 1:
            outputs["probabilities"] = outputs["logits"].softmax(-1)
        return outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(dict(zip(self._names, inputs, strict=True))).values())


@contextlib.contextmanager
def _plain_attention(config: PretrainedConfig) -> Iterator[None]:
    """The graph of `sdpa` searches all attention weights for NaN, which takes a seventh of its time."""
    before = config._attn_implementation
    config._attn_implementation = "eager" if before == "sdpa" else before
    try:
        yield
    finally:
        config._attn_implementation = before


def _round_to_int8(path: Path) -> None:
    model = onnx.load(path, load_external_data=False)
    tensors = (tensor for tensor in model.graph.initializer if uses_external_data(tensor))
    parts = {path.with_name(ExternalDataInfo(tensor).location) for tensor in tensors}  # A model of over 2 GB has some.
    onnx.load_external_data_for_model(model, str(path.parent))
    onnx.save(in_int8(model), path)
    for part in parts:
        part.unlink()


@torch.no_grad()
def write_onnx(trained: Trained, path: Path, int8: bool = False) -> float:
    """Gives the largest difference from the model's own outputs, before any rounding to int8."""
    traced = _Positional(trained, gives_answers=int8).eval()
    example = traced.inputs((9, 5))
    shapes = {name: tensor.shape for name, tensor in (example | traced.outputs(example)).items()}
    outputs = [name for name in shapes if name not in example]
    axes = {name: {0: "batch"} if is_per_text(name, shapes[name]) else {0: "batch", 1: "length"} for name in shapes}
    gaps = []
    try:
        with warnings.catch_warnings(), _plain_attention(trained.model.config):
            warnings.simplefilter("ignore")  # The tracer's warnings of fixed shapes are what the check below is for.
            torch.onnx.export(
                traced,
                (*example.values(),),
                str(path),
                input_names=[*example],
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,  # The tracer, which newer releases of torch no longer take by default.
            )
        graph = Graph(path)
        for lengths in ((4,), (70, 33, 3)):
            inputs = traced.inputs(lengths)
            results = graph.run({name: tensor.numpy() for name, tensor in inputs.items()}, outputs)
            expected = traced.outputs(inputs)
            gap = largest_gap(dict(zip(outputs, map(torch.from_numpy, results), strict=True)), expected, inputs)
            # The logits of a vocabulary's padding are far below all others, and are no measure.
            scale = max(float(tensor.clamp(min=0).max()) for tensor in expected.values())
            if not gap <= TOLERANCE * max(scale, 1):
                raise ValueError(f"onnxruntime's outputs differ by {gap:.2g}")
            gaps.append(gap)
        if int8:
            del graph
            _round_to_int8(path)
    except OSError:
        raise
    except Exception as error:  # The tracer and the runtime have many kinds of their own.
        raise UserError(
            f"This model cannot be exported to ONNX ({first_line(error)[:300]}), so nothing is written. "
            "Leave out --onnx."
        ) from None
    return max(gaps)
