"""Runs the blocks of BERT and its kin on the real tokens alone, with the weights and the modules of `transformers`.

The embeddings and the head stay the model's own, and see the padded batch. They are a small part of the work.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from bert_recipes.model import backends, cpu
from bert_recipes.model.attention import WHOLE, Attend

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class _Block(NamedTuple):
    """The parts of a post-norm block."""

    query: nn.Module
    key: nn.Module
    value: nn.Module
    attention_dropout: nn.Dropout
    projection: nn.Module
    attention_norm: nn.Module
    up: nn.Module
    activation: Callable[[Tensor], Tensor]
    down: nn.Module
    output_dropout: nn.Dropout
    output_norm: nn.Module
    projection_dropout: nn.Dropout | None = None


class _Layout(NamedTuple):
    stack: str  # The attribute of the base model that holds the blocks.
    parts: tuple[str, ...]  # Where a block has each field of `_Block`.


_BERT = _Layout(
    "encoder",
    (
        *(f"attention.self.{name}" for name in ("query", "key", "value", "dropout")),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "intermediate.intermediate_act_fn"),
        *("output.dense", "output.dropout", "output.LayerNorm", "attention.output.dropout"),
    ),
)
_DISTILBERT = _Layout(
    "transformer",
    (
        *(f"attention.{name}" for name in ("q_lin", "k_lin", "v_lin", "dropout", "out_lin")),
        *("sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout", "output_layer_norm"),
    ),
)
# In all of these, a classifier of sequences reads the first token's state alone.
LAYOUTS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "distilbert": _DISTILBERT,
}


def _is_stock(module: nn.Module) -> bool:
    """Returns whether a module that holds others may be passed over. A hook or a changed class must be called."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    is_changed = "forward" in vars(module) or not type(module).__module__.startswith(("transformers.", "torch."))
    return not is_changed and not any(hooks)


def can_run_unpadded(model: PreTrainedModel) -> bool:
    config = model.config
    is_plain = getattr(config, "position_embedding_type", None) in (None, "absolute")
    if config.model_type not in LAYOUTS or not is_plain or getattr(config, "is_decoder", False):
        return False
    stack = getattr(model.base_model, LAYOUTS[config.model_type].stack)
    return all(_is_stock(module) for module in stack.modules() if module._modules)


def _project(layer: nn.Module, x: Tensor) -> Tensor:
    """Without AVX-512, PyTorch's own product is the faster one for these shapes, by a sixth of a step on Zen 3."""
    return cpu.project(layer, x) if _HAS_AVX512 else layer(x)


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout and dropout.training else 0.0


def _run_block(block: _Block, heads: int, attend: Attend, kept: Tensor | None, x: Tensor) -> Tensor:
    """Takes (tokens, hidden). With `kept`, it returns only those tokens, and spares the others all but attention."""
    qkv = [_project(layer, x).unflatten(1, (heads, -1)) for layer in (block.query, block.key, block.value)]
    context = attend(qkv, _rate(block.attention_dropout)).flatten(1)
    if kept is not None:
        x, context = x.index_select(0, kept), context.index_select(0, kept)
    attended = cpu.fast_dropout(_project(block.projection, context), _rate(block.projection_dropout))
    x = block.attention_norm(x + attended)
    fed = _project(block.down, block.activation(_project(block.up, x)))
    return block.output_norm(x + cpu.fast_dropout(fed, _rate(block.output_dropout)))


@contextlib.contextmanager
def unpadded(model: PreTrainedModel, lengths: list[int], real: Tensor, read: Tensor) -> Iterator[None]:
    """Within this, the model computes only the final states that will be read. The others are 0.

    Args:
        real: Where the real tokens are in the flattened (rows, length).
        read: Which of the real tokens will be read.
    """
    layout, heads = LAYOUTS[model.config.model_type], model.config.num_attention_heads
    stack = getattr(model.base_model, layout.stack)
    attend = backends.BACKENDS["sdpa"](lengths, torch.empty(0, device=real.device), WHOLE)
    recomputes = stack.training and any(
        getattr(part, "gradient_checkpointing", False) for part in (stack, *stack.layer)
    )

    def forward(*arguments: Any, **named: Any) -> BaseModelOutputWithPastAndCrossAttentions:
        grid = arguments[0] if arguments else named["x" if "x" in named else "hidden_states"]  # DistilBERT had `x`.
        x = grid.flatten(0, 1).index_select(0, real)
        for layer in stack.layer:
            block = _Block(*attrgetter(*layout.parts)(layer))
            run = partial(_run_block, block, heads, attend, read if layer is stack.layer[-1] else None)
            x = checkpoint(run, x, use_reentrant=False) if recomputes else run(x)
        states: Any = x.new_zeros(grid.shape[0] * grid.shape[1], x.shape[1]).index_copy_(0, real[read], x)
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=states.unflatten(0, grid.shape[:2]))

    stack.forward = forward
    try:
        yield
    finally:
        del stack.forward
