"""Compiles an encoder's blocks, and checks the very graphs that training and evaluation will run."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder, autocast
from bert_recipes.errors import first_line
from bert_recipes.model import backends
from bert_recipes.model.modeling import IGNORED_LABEL

_TOLERANCE = 0.15  # Of a tensor's norm. Rounding in bf16 stays below it, and a wrong formula does not.
_SMALL_BATCH = (150, 70, 33, 3)
_UPSTREAM_SIZE = 1 / 16  # Gradients of this size neither overflow nor underflow in fp16.
_PLAIN_PARTS = 2  # The plain blocks need more memory, so they take a batch in halves.


@dataclass(frozen=True)
class _Sequence:
    """Random tokens, and a random gradient for the final state of every third one."""

    ids: Tensor
    upstream: Tensor


def _random_batch(encoder: Encoder, lengths: Sequence[int]) -> list[_Sequence]:
    config = encoder.config
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(config.vocab_size, (length,), generator=generator) for length in lengths]
    return [_Sequence(row, torch.randn(len(row[::3]), config.hidden_size, generator=generator)) for row in ids]


@contextlib.contextmanager
def _fresh_weights(encoder: Encoder) -> Iterator[None]:
    """Gives the blocks random weights within this, and then their own again. The graphs do not depend on the values.

    In a trained model, rounding alone moves many gradients by half, so right and wrong code could not be told apart.
    """
    generator = torch.Generator(encoder.device).manual_seed(0)
    trained = {parameter: parameter.data for parameter in encoder.block_parameters()}
    try:
        for parameter in trained:
            noise = torch.empty_like(parameter).normal_(generator=generator)
            parameter.data = noise * (0.5 * noise.shape[1] ** -0.5) if noise.ndim > 1 else 0.5 + 0.1 * noise
        yield
    finally:
        for parameter, weights in trained.items():
            parameter.data = weights


def _states(encoder: Encoder, dtype: torch.dtype, batch: list[_Sequence]) -> Tensor:
    lengths = [len(row.ids) for row in batch]
    places = torch.cat([torch.arange(length) for length in lengths])
    labels = torch.where(places % 3 == 0, 0, IGNORED_LABEL)
    with autocast(encoder.device, dtype):
        return encoder.states(Batch(torch.cat([row.ids for row in batch]).numpy(), labels.numpy(), lengths))


def _gradients(encoder: Encoder, dtype: torch.dtype, batch: list[_Sequence]) -> list[Tensor]:
    """Returns the gradients of the blocks' parameters, on the host. The model's own gradients are left alone."""
    states = _states(encoder, dtype, batch)
    upstream = _UPSTREAM_SIZE * torch.cat([row.upstream for row in batch])
    parameters = [parameter for parameter in encoder.block_parameters() if parameter.requires_grad]
    if not parameters:  # All blocks are frozen.
        return []
    return [gradient.cpu() for gradient in torch.autograd.grad(states, parameters, upstream.to(states))]


def _results(encoder: Encoder, dtype: torch.dtype, batch: list[_Sequence], parts: int) -> dict[str, list[Tensor]]:
    size = -(-len(batch) // parts)
    pieces = [batch[start : start + size] for start in range(0, len(batch), size)]
    gradients = zip(*(_gradients(encoder, dtype, piece) for piece in pieces), strict=True)
    with torch.no_grad():
        outputs = torch.cat([_states(encoder, dtype, piece).cpu() for piece in pieces])
    return {"gradients": [torch.stack(terms).sum(0) for terms in gradients], "outputs": [outputs]}


def _compare(encoder: Encoder, dtype: torch.dtype, batches: list[list[_Sequence]]) -> str | None:
    references = [_results(encoder, dtype, batch, _PLAIN_PARTS) for batch in batches]
    try:
        encoder.set_compiled(True)
        for batch, expected in zip(batches, references, strict=True):
            for what, actual in _results(encoder, dtype, batch, 1).items():
                pairs = zip(actual, expected[what], strict=True)
                if not all(backends.relative_error(ours, plain, order=2) <= _TOLERANCE for ours, plain in pairs):
                    return f"The compiled blocks give other {what} than the plain ones"
    except Exception as error:  # The compiler and its tool chain fail in ways of their own.
        return f"The blocks cannot be compiled ({first_line(error)})"
    return None


def compile_and_check(encoder: Encoder, dtype: torch.dtype, lengths: Sequence[int]) -> str | None:
    """Returns what went wrong, if anything. The model is then left uncompiled.

    `lengths` are those of a typical microbatch. It comes first, since the compiler tunes its kernels to the first
    shape that it sees. A small batch follows, for which the latest torch compiles another graph.
    """
    batches = [_random_batch(encoder, sizes) for sizes in (lengths, _SMALL_BATCH)]
    encoder.eval()  # No dropout. The compiled graph is the same one, since it is given the rate as a tensor.
    with _fresh_weights(encoder):
        problem = _compare(encoder, dtype, batches)
    if problem:
        encoder.set_compiled(False)
    encoder.train()
    return problem
