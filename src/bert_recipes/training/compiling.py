"""Compiles MosaicBERT's blocks, and checks the very graphs that training and evaluation will run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bert_recipes.errors import first_line
from bert_recipes.model import backends
from bert_recipes.training.precision import autocast

_TOLERANCE = 0.15  # Of a tensor's norm. Rounding in bf16 stays below it, and a wrong formula does not.
_CHECKED_LENGTHS = (150, 70, 33, 3)
_UPSTREAM_SIZE = 1 / 16  # Gradients of this size neither overflow nor underflow in fp16.


def _states(model: Any, dtype: torch.dtype, lengths: Sequence[int]) -> Tensor:
    """The final states of every third token of random sequences."""
    ids = torch.randint(model.config.vocab_size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    with autocast(model.device, dtype):
        return model._states_at(ids.to(model.device), lengths, torch.arange(0, len(ids), 3, device=model.device))


def _trained(model: Any, dtype: torch.dtype, lengths: Sequence[int]) -> Sequence[Tensor]:
    """The gradients of the blocks' parameters. The model's own gradients are left alone."""
    states = _states(model, dtype, lengths)
    upstream = _UPSTREAM_SIZE * torch.randn(states.shape, generator=torch.Generator().manual_seed(1))
    parameters = [parameter for parameter in model.base_model.encoder.parameters() if parameter.requires_grad]
    return torch.autograd.grad(states, parameters, upstream.to(states))


@torch.no_grad()
def _evaluated(model: Any, dtype: torch.dtype, lengths: Sequence[int]) -> Sequence[Tensor]:
    return [_states(model, dtype, lengths)]


def compile_and_check(model: Any, dtype: torch.dtype, lengths: Sequence[int]) -> str | None:
    """Returns what went wrong, if anything. The model is then left uncompiled.

    `lengths` are those of a typical microbatch. The compiler tunes its kernels to the first shape that it sees.
    """
    checks, problem = {"gradients": _trained, "outputs": _evaluated}, None
    model.eval()  # No dropout. The compiled graph is the same one, since it is given the rate as a tensor.
    expected = {what: compute(model, dtype, _CHECKED_LENGTHS) for what, compute in checks.items()}
    try:
        model._compile_blocks(True)
        for what, compute in checks.items():
            compute(model, dtype, lengths)
            pairs = zip(compute(model, dtype, _CHECKED_LENGTHS), expected[what], strict=True)
            if not all(backends.relative_error(ours, plain, order=2) <= _TOLERANCE for ours, plain in pairs):
                problem = problem or f"The compiled blocks give other {what} than the plain ones"
    except Exception as error:  # The compiler and its tool chain fail in ways of their own.
        problem = f"The blocks cannot be compiled ({first_line(error)})"
    if problem:
        model._compile_blocks(False)
    model.train()
    return problem
