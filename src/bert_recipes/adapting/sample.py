"""Uses the user's text in `adapt`: one part fits the new tokens' output bias, and a held-out part judges the result.

The mean of a word's pieces says what the word is like, but not how common it is. A few thousand masked tokens are too
few to fit each token's own bias. So the correction is a linear function of a few features of each token.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.adapting.vocabulary import Matches
from bert_recipes.console import notice, say
from bert_recipes.corpus import tokenizer_sample
from bert_recipes.data.masking import Masker
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained
from bert_recipes.errors import UserError
from bert_recipes.evaluation.evaluate import ModelUnderTest, prepare_for_scoring
from bert_recipes.evaluation.passages import Stream
from bert_recipes.evaluation.text_files import DEFAULT_LENGTH
from bert_recipes.evaluation.text_loss import MASK_RATE, TextLoss
from bert_recipes.inference.batching import MOST_LOGITS
from bert_recipes.inference.running import MaskedInput, Progress, ProgressBar, scoring, token_count
from bert_recipes.readers.inputs import Source
from bert_recipes.readers.plain import parts
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_MOST_TARGETS = 2000
_ITERATIONS = 30
_UNSEEN_COUNT = 0.5
_SHRINKAGE = 0.1  # It keeps the coefficients finite when hardly any target is a new token.
_SAMPLE_BYTES = 20_000_000
_SCORED_CHARACTERS = 32_000
_PASSAGE = 500  # In characters, so that every tokenizer is scored on the same passages.
_MANY_UNKNOWN = 0.01


def _masked_inputs(tokenizer: Tokenizer, passages: list[Ids], length: int) -> list[MaskedInput]:
    masker = Masker(tokenizer, MASK_RATE, seed=0)
    room = min(_MOST_TARGETS, MOST_LOGITS // tokenizer.size)
    inputs = []
    for number, passage in enumerate(passages):
        ids = tokenizer.frame(passage[: tokenizer.room(length)]).astype(np.int64)
        batch = masker(ids, [len(ids)], [number], step=0)
        if batch.target_count:
            inputs.append(MaskedInput(batch.input_ids, batch.positions, batch.targets))
        room -= batch.target_count
        if room <= 0:
            break
    return inputs


def _features(logits: Tensor, counts: Tensor, matches: Matches) -> Tensor:
    """Returns for each token 1, how common it is, how likely the model finds it, and whether it had several pieces."""
    log_probabilities = logits.log_softmax(1)
    is_joined = torch.tensor([len(ids) > 1 for ids in matches.sources])
    features = [(counts + _UNSEEN_COUNT).log(), log_probabilities.logsumexp(0), log_probabilities.mean(0), is_joined]
    table = torch.stack([feature.float() for feature in features], 1)
    return F.pad((table - table.mean(0)) / table.std(0).clamp(min=1e-6), (1, 0), value=1)


def fitted_correction(
    encoder: Encoder, tokenizer: Tokenizer, matches: Matches, passages: list[Ids], length: int, progress: Progress
) -> Tensor:
    """Returns what to add to each token's bias. It is 0 for the tokens that the old vocabulary had."""
    inputs = _masked_inputs(tokenizer, passages, length)
    if not inputs:
        return torch.zeros(tokenizer.size)
    with scoring(encoder, token_count(inputs), progress) as runner:
        rows = runner.outputs(inputs, encoder.logits)
        logits = torch.from_numpy(np.concatenate([row[:, : tokenizer.size] for row in rows]))
    targets = torch.from_numpy(np.concatenate([masked.tokens for masked in inputs]))
    counts = torch.from_numpy(np.bincount(np.concatenate(passages), minlength=tokenizer.size))
    features = _features(logits, counts, matches)
    features[torch.tensor(matches.is_shared)] = 0

    coefficients = torch.zeros(features.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([coefficients], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(logits + features @ coefficients, targets, reduction="sum")
        mean = (total + _SHRINKAGE * coefficients.square().sum()) / len(targets)
        mean.backward()
        return mean

    optimizer.step(loss)
    return features @ coefficients.detach()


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
    def _on_device(self, model: ModelUnderTest) -> Iterator[Encoder]:
        try:
            yield model.trained.encoder.to(self.device)
        finally:
            model.trained.encoder.to("cpu")

    def _scores(self, model: ModelUnderTest, per_character: bool) -> dict[str, float]:
        passages = [next(iter(parts(text, _PASSAGE))) for text in self.held_out]
        starts = itertools.accumulate(map(len, passages), initial=0)
        scored = [text for text, start in zip(passages, starts, strict=False) if start < _SCORED_CHARACTERS]
        stream = Stream("The held-out part of --dataset", scored)
        scorer = TextLoss([stream], model.tokenizer, model.length(DEFAULT_LENGTH), per_character=per_character)
        with self._on_device(model) as encoder:
            scores = scorer.score(encoder, ProgressBar(model.name)).scores
        return {name: score.value for name, score in scores.items()}

    def describe(self, when: str, trained: Trained) -> None:
        """Prints how well the tokenizer and the model suit the held-out text."""
        model = prepare_for_scoring(when, trained)
        encoded = model.tokenizer.encode(self.held_out)
        tokens = sum(map(len, encoded))
        unknown = sum(int((ids == model.tokenizer.unknown_id).sum()) for ids in encoded) / max(tokens, 1)
        words = sum(len(text.split()) for text in self.held_out)
        figures = [f"{tokens / words:.2f} tokens per word", f"{unknown:.2%} unknown"]
        if trained.head.name == "fill-mask":
            scores = self._scores(model, per_character=True)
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
        model = prepare_for_scoring("output bias", trained)
        tokenizer, length = model.tokenizer, model.length(DEFAULT_LENGTH)
        plain = bias.detach().clone()
        before = self._scores(model, per_character=False)["loss"]
        with self._on_device(model) as encoder:
            passages = tokenizer.encode(self.texts)
            correction = fitted_correction(encoder, tokenizer, matches, passages, length, ProgressBar(model.name))
        with torch.no_grad():
            bias += correction
            after = self._scores(model, per_character=False)["loss"]
            if not after < before:
                bias.copy_(plain)
        verdict = "so it is kept" if after < before else "so the plain mean is kept"
        say(f"output bias: fitting it to the text takes the loss per token from {before:.3f} to {after:.3f}, {verdict}")
