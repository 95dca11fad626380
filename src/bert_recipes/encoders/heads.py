"""The heads that a model can have."""

from dataclasses import dataclass
from typing import Any, Literal

import transformers

HeadName = Literal["embed", "fill-mask", "classify", "tag", "answer", "summarize"]


@dataclass(frozen=True)
class Head:
    name: HeadName
    suffix: str  # Of its classes' names.
    pipeline: str
    is_per_sequence: bool = False  # It gives one prediction for each sequence, and not one for each token.

    def further_inputs(self, input_ids: Any) -> dict[str, Any]:
        """Returns what a trial of the model needs beside an encoder's inputs."""
        return {"decoder_input_ids": input_ids} if self.name == "summarize" else {}

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, f"AutoModel{self.suffix}")


HEADS: dict[str, Head] = {
    head.name: head
    for head in (
        Head("embed", "", "feature-extraction"),
        Head("fill-mask", "ForMaskedLM", "fill-mask"),
        Head("classify", "ForSequenceClassification", "text-classification", is_per_sequence=True),
        Head("tag", "ForTokenClassification", "token-classification"),
        Head("answer", "ForQuestionAnswering", "question-answering"),
        Head("summarize", "ForSeq2SeqLM", "summarization"),
    )
}
