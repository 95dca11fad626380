"""The user's text, as `adapt` uses it: a part to learn from, and a held-out part that judges the result."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from bert_recipes.adapting.bias import fitted_correction
from bert_recipes.adapting.matching import Matches
from bert_recipes.console import notice, say
from bert_recipes.corpus import tokenizer_sample
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError
from bert_recipes.evaluation.models import Subject, as_subject
from bert_recipes.evaluation.progress_bar import ProgressBar
from bert_recipes.evaluation.streams import Stream
from bert_recipes.evaluation.text_files import USUAL_LENGTH
from bert_recipes.evaluation.text_loss import TextLoss
from bert_recipes.readers.inputs import Source
from bert_recipes.readers.plain import parts

_SAMPLE_BYTES = 20_000_000
_SCORED_CHARACTERS = 32_000
_PASSAGE = 500  # In characters, so that every tokenizer is scored on the same passages.
_MANY_UNKNOWN = 0.01


@dataclass(frozen=True)
class Sample:
    texts: list[str]
    held_out: list[str]
    device: str

    @classmethod
    def of(cls, source: Source, device: str) -> "Sample":
        texts, held_out = tokenizer_sample.draw(source, _SAMPLE_BYTES, seed=0)
        if not texts:
            raise UserError("--dataset has too little text to learn from and to hold some out. Give more.")
        return cls(texts, held_out, device)

    @contextlib.contextmanager
    def _on_device(self, subject: Subject) -> Iterator[Encoder]:
        try:
            yield subject.trained.encoder.to(self.device)
        finally:
            subject.trained.encoder.to("cpu")

    def _scores(self, subject: Subject, per_character: bool) -> dict[str, float]:
        passages = [next(iter(parts(text, _PASSAGE))) for text in self.held_out]
        starts = itertools.accumulate(map(len, passages), initial=0)
        scored = [text for text, start in zip(passages, starts, strict=False) if start < _SCORED_CHARACTERS]
        stream = Stream("The held-out part of --dataset", scored)
        scorer = TextLoss([stream], subject.tokenizer, subject.length(None, USUAL_LENGTH), per_character=per_character)
        with self._on_device(subject) as encoder:
            return {name: score.value for name, score in scorer.score(encoder, ProgressBar(subject.name)).items()}

    def describe(self, when: str, trained: Trained) -> None:
        """Prints how well the tokenizer and the model suit the held-out text."""
        subject = as_subject(when, trained)
        encoded = subject.tokenizer.encode(self.held_out)
        tokens = sum(map(len, encoded))
        unknown = sum(int((ids == subject.tokenizer.unknown_id).sum()) for ids in encoded) / max(tokens, 1)
        words = sum(len(text.split()) for text in self.held_out)
        figures = [f"{tokens / words:.2f} tokens per word", f"{unknown:.2%} unknown"]
        if trained.head.name == "fill-mask":
            scores = self._scores(subject, per_character=True)
            if "bits_per_character" in scores:
                figures.append(f"{scores['bits_per_character']:.3f} bits per character")
            figures.append(f"a loss of {scores['loss']:.3f} per token")
        else:
            figures.append("no loss, as the model has no masked-LM head")
        say(f"{when}: {', '.join(figures)}")
        if unknown > _MANY_UNKNOWN and trained.head.name == "fill-mask":
            notice("Unknown tokens are not scored, which flatters that loss.")

    def fit_bias(self, trained: Trained, matches: Matches) -> None:
        """Corrects the new tokens' output bias in place, if that lowers the held-out loss."""
        bias = getattr(trained.model.get_output_embeddings(), "bias", None)
        if bias is None or not matches.new_ids:
            return
        subject = as_subject("output bias", trained)
        tokenizer, length = subject.tokenizer, subject.length(None, USUAL_LENGTH)
        plain = bias.detach().clone()
        before = self._scores(subject, per_character=False)["loss"]
        with self._on_device(subject) as encoder:
            passages = tokenizer.encode(self.texts)
            correction = fitted_correction(encoder, tokenizer, matches, passages, length, ProgressBar(subject.name))
        with torch.no_grad():
            bias += correction
            after = self._scores(subject, per_character=False)["loss"]
            if not after < before:
                bias.copy_(plain)
        verdict = "so it is kept" if after < before else "so the plain mean is kept"
        say(f"output bias: fitting it to the text takes the loss per token from {before:.3f} to {after:.3f}, {verdict}")
