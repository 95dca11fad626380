"""Starts a new decoder's bias and a new model's embeddings from counts of the training text."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from bert_recipes.console import say
from bert_recipes.data.batch import Batch, Request, Stage
from bert_recipes.data.cooccurrence import count_neighbours, word_vectors
from bert_recipes.data.order import Mix
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.training.plan import Plan

_SAMPLES_A_BATCH = 256
_SAMPLES_FOR_FREQUENCIES = 4096
_TIMES_THE_RUN = 4  # Neighbours are counted in this many times the samples that the run trains on,
_MOST_TOKENS = 1 << 25  # but in no more tokens than this.
_EMBEDDING_SPREAD = 0.5  # Training would soon overwrite smaller vectors.
_TIMED_PART = 8  # One in this many of the vocabulary's tokens gets a vector when the work is only timed.


def _first_batches(plan: Plan, samples: int) -> Iterator[Batch]:
    """Yields the first samples of the first epoch. They are asked for as causal batches, which are not masked."""
    data = plan.train_loader.dataset
    ids = Mix(data.mix.streams, data.mix.shares).take(0, 0, samples).tolist()  # Later changes of the mix do not count.
    for first in range(0, len(ids), _SAMPLES_A_BATCH):
        yield data.batch(Request(ids[first : first + _SAMPLES_A_BATCH], epoch=0, step=0, stage=Stage(is_causal=True)))


def _frequencies(plan: Plan) -> NDArray[np.int64]:
    counts = np.zeros(plan.tokenizer.size, np.int64)
    for batch in _first_batches(plan, min(_SAMPLES_FOR_FREQUENCIES, plan.train_loader.dataset.mix.size)):
        counts += np.bincount(batch.input_ids, minlength=len(counts))
    return counts


@torch.no_grad()
def start_decoder_bias(plan: Plan, encoder: Encoder) -> None:
    """Gives the decoder's bias the tokens' log-frequencies, which the first steps would otherwise go to learn."""
    bias = getattr(encoder.model.get_output_embeddings(), "bias", None)
    if bias is None:
        raise UserError("unigram_bias needs a decoder with a bias, which this model lacks. Leave it out.")
    if not plan.is_rehearsal:
        counts = _frequencies(plan) + 1
        bias[: len(counts)] = torch.from_numpy(np.log(counts / counts.sum()))


def start_new_head(plan: Plan, encoder: Encoder, new_weights: list[str]) -> None:
    """Starts the masked-LM head that a trained encoder lacks at the tokens' frequencies.

    The encoder would otherwise learn those first, by giving all tokens the same state.
    """
    if not new_weights:
        return
    say(f"new weights, as the source has no masked-LM head: {', '.join(new_weights)}")
    bias = getattr(encoder.model.get_output_embeddings(), "bias", None)
    if any(encoder.model.get_parameter(name) is bias for name in new_weights):
        start_decoder_bias(plan, encoder)


def _counted_samples(plan: Plan) -> int:
    loader, timeline = plan.train_loader, plan.timeline
    trained = timeline.at(timeline.total_steps).samples
    return min(_TIMES_THE_RUN * trained, _MOST_TOKENS // loader.dataset.max_seq_len, loader.batching.samples)


def embedding_seconds(plan: Plan, encoder: Encoder) -> float:
    """Estimates the time of `start_embeddings`, from a part of its samples and a part of the vocabulary."""
    samples = _counted_samples(plan)
    timed = min(samples, _SAMPLES_FOR_FREQUENCIES)
    began = time.monotonic()
    counts = count_neighbours(_first_batches(plan, timed), _frequencies(plan))
    counted = time.monotonic()
    word_vectors(counts[::_TIMED_PART], encoder.config.hidden_size)
    return (counted - began) * samples / timed + (time.monotonic() - counted) * _TIMED_PART


@torch.no_grad()
def start_embeddings(plan: Plan, encoder: Encoder) -> None:
    """Adds to each token's random embedding a vector that is made from its neighbours in the text."""
    if plan.is_rehearsal:
        return
    began = time.monotonic()
    samples = _counted_samples(plan)
    width = encoder.config.hidden_size
    vectors = word_vectors(count_neighbours(_first_batches(plan, samples), _frequencies(plan)), width)
    length = _EMBEDDING_SPREAD * width**0.5
    encoder.model.get_input_embeddings().weight[: len(vectors)] += length * vectors
    if encoder.config.tie_word_embeddings:
        # The decoder shares these large weights. Its input is scaled down, so that the first logits have a spread of 1.
        encoder.model.get_submodule("cls.predictions.transform.LayerNorm").weight.div_(length)
    say(f"embeddings: made in {time.monotonic() - began:.1f} s, by counting neighbours in {samples:,} samples")
