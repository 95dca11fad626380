"""Runs the padded model of `transformers` for a predictor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from bert_recipes.data.inputs import Encoded, Prompting
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError
from bert_recipes.inference.batching import padded_arrays
from bert_recipes.inference.runtime import DIVERGED, Description, NotFinite, OutputKind, Runtime
from bert_recipes.inference.trials import input_names
from bert_recipes.runlog import COLLAPSED


class TorchRuntime(Runtime):
    def __init__(self, trained: Trained, device: str = "cpu") -> None:
        if trained.tokenizer is None:
            raise UserError(f"{trained.source.path} has no tokenizer. Name its own with --tokenizer.")
        sums = {name: own.detach().sum(dtype=torch.float32) for name, own in trained.model.named_parameters()}
        if name := next((name for name, total in sums.items() if not total.isfinite()), None):
            raise NotFinite(f"{trained.source.path} has NaN or infinity in {name}. {DIVERGED}")
        config, record = trained.model.config, trained.source.record
        self.description = Description(
            trained.source.path,
            trained.metadata,
            [config.id2label[number] for number in sorted(config.id2label)],
            config.problem_type,
            trained.finetuned_length or trained.default_length,
            trained.longest_input,
            bool(record and record.scores.get(COLLAPSED)),
        )
        self.trained, self.tokenizer, self.device = trained, trained.tokenizer, device
        trained.model.to(device)

    @functools.cached_property
    def sentence_head(self) -> SentenceHead:
        return (sentence_head_of(self.trained.source) or SentenceHead()).to(self.device)

    @property
    def prompting(self) -> Prompting:
        return self.sentence_head.prepared

    def inputs(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        arrays = padded_arrays(rows, self.trained.encoder.pad_id)
        return {name: torch.from_numpy(arrays[name]).to(self.device) for name in input_names(self.trained)}

    def _forward(self, inputs: dict[str, Tensor], rows: Sequence[Encoded], kind: OutputKind) -> Tensor:
        model = self.trained.model
        if kind == "vectors":
            states = model.base_model(**inputs)[0]
            skipped = torch.tensor([row.places[0] for row in rows], device=self.device)
            return self.sentence_head(states, inputs["attention_mask"].sum(1), skipped)
        output = model(**inputs)
        return torch.stack([output.start_logits, output.end_logits], 2) if kind == "spans" else output[0]

    @torch.inference_mode()
    def outputs(self, rows: Sequence[Encoded], kind: OutputKind) -> Tensor:
        """Runs a GPU in fp16, which rounds an eighth as much as bf16. A batch that overflows it runs again in fp32."""
        inputs = self.inputs(rows)
        if self.trained.model.device.type == "cuda":
            with torch.autocast("cuda", torch.float16):
                outputs = self._forward(inputs, rows, kind)
            if outputs.isfinite().all():
                return outputs.float()
        return self._forward(inputs, rows, kind)

    def array(self, output: Tensor) -> NDArray[Any]:
        return output.cpu().numpy()
