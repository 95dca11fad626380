"""An ONNX graph with dynamic batch and length, checked with onnxruntime at other shapes than it was traced at."""

import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.trials import largest_gap, outputs_of, trial_inputs

TOLERANCE = 1e-3  # Of the largest output. Another runtime sums in another order.
_OPSET = 17


class _Positional(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(outputs_of(self.model, dict(zip(self._names, inputs, strict=True))).values())


@torch.no_grad()
def write_onnx(trained: Trained, path: Path) -> float:
    """Gives the largest difference from the model's own outputs."""
    example = trial_inputs(trained, (9, 5))
    outputs = [*outputs_of(trained.model, example)]
    axes = {name: {0: "batch", 1: "length"} for name in (*example, *outputs)}
    if trained.head.name == "classify":
        axes["logits"] = {0: "batch"}
    gaps = []
    try:
        with warnings.catch_warnings():  # The tracer's warnings of fixed shapes are what the check below is for.
            warnings.simplefilter("ignore")
            torch.onnx.export(
                _Positional(trained.model, [*example]).eval(),
                (*example.values(),),
                str(path),
                input_names=[*example],
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,  # The tracer, which newer releases of torch no longer take by default.
            )
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for lengths in ((4,), (70, 33, 3)):
            inputs = trial_inputs(trained, lengths)
            results = session.run(outputs, {entry.name: inputs[entry.name].numpy() for entry in session.get_inputs()})
            expected = outputs_of(trained.model, inputs)
            gap = largest_gap(dict(zip(outputs, map(torch.from_numpy, results), strict=True)), expected, inputs)
            # The logits of a vocabulary's padding are far below all others, and are no measure.
            scale = max(float(tensor.clamp(min=0).max()) for tensor in expected.values())
            if not gap <= TOLERANCE * max(scale, 1):
                raise ValueError(f"onnxruntime's outputs differ by {gap:.2g}")
            gaps.append(gap)
    except OSError:
        raise
    except Exception as error:  # The tracer and the runtime have many kinds of their own.
        raise UserError(
            f"This model cannot be exported to ONNX ({first_line(error)[:300]}), so nothing is written. "
            "Leave out --onnx."
        ) from None
    return max(gaps)
