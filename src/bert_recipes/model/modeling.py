"""MosaicBERT. It departs from BERT in these ways:

- There is no position table. Attention has an ALiBi bias, so any length works.
- The feed-forward layer is a gated linear unit.
- Padding is removed before the embeddings, and tokens stay flat, (tokens, hidden), to the end.
- In training, all that follows the last block's attention runs on the masked positions only.
- Under autocast on a GPU, LayerNorm runs in the low precision too.

The config's options add pre-norm, rotary positions, attention windows and the mixing of neighbours. One choice of
them is ModernBERT. Modules are named so that parameters have the keys of the published MosaicBERT checkpoints.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling

from .attention import Attend, Window, alibi_slopes, on_grid
from .backends import BACKENDS, Workload, usable_backend
from .blocks import (
    PLAIN_PARTS,
    AttentionContext,
    Block,
    LowPrecisionLayerNorm,
    NeighbourMixing,
    Parts,
    Rate,
    compile_parts,
    dropout,
)
from .configuration import MosaicBertConfig
from .cpu import product_dtype, project
from .positions import Layout, Neighbours, Rotation, Rows, layout_of, neighbours_of, rotation_of

IGNORED_LABEL = -100
_BUCKET = 128  # For compiled code, token counts are rounded up to a multiple of this.
_FEWEST_TOKENS = 2 * _BUCKET  # FlexAttention would compile another graph for a single tile.


class Embeddings(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        types = config.type_vocab_size
        self.token_type_embeddings = nn.Embedding(types, config.hidden_size) if types else None
        self.LayerNorm = LowPrecisionLayerNorm(config)
        self.dropout = config.hidden_dropout_prob

    def forward(self, words: Tensor, token_type_ids: Tensor | None) -> Tensor:
        x = words
        if (table := self.token_type_embeddings) is not None:
            if token_type_ids is None and type(table) is not nn.Embedding:  # An adapter needs to be called.
                token_type_ids = x.new_zeros(1, dtype=torch.long)
            x = x + (table.weight[0] if token_type_ids is None else table(token_type_ids))
        return dropout(self.LayerNorm(x), self.dropout if self.training else 0.0)


class InputMixing(nn.ModuleList):
    """Gives each token its neighbours' embeddings. A masked word's best clues then need no attention to be learnt."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(nn.Linear(config.hidden_size, config.hidden_size, bias=False) for _ in ("left", "right"))

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        left, right = neighbours.of(x.to(product_dtype(x)))
        return x + project(self[0], left) + project(self[1], right)


class Encoder(nn.Module):
    _gradient_checkpointing_func: Callable[..., Tensor]  # `gradient_checkpointing_enable` sets it.

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        self.input_mixing = InputMixing(config) if config.input_mixing else None
        # The embeddings end with a norm, so the first block needs none unless something comes in between.
        self.layer = nn.ModuleList(
            Block(config, is_input_normalized=number == 0 and not config.input_mixing)
            for number in range(config.num_hidden_layers)
        )
        self.final_norm = LowPrecisionLayerNorm(config) if config.pre_norm else None
        self.gradient_checkpointing = False
        self.compiled_parts: Parts | None = None

    def _backend(self, x: Tensor) -> str:
        work = Workload.of(self.config, x.device, product_dtype(x), self.training)
        return usable_backend(self.config.attention_backend, work)

    def _dropout_rate(self, x: Tensor) -> Rate:
        """Returns the rate of hidden dropout, as a tensor where the compiled training graph is to run.

        Gradients in evaluation mode then come from that same graph with a rate of 0, which lets it be checked.
        """
        rate = self.config.hidden_dropout_prob if self.training else 0.0
        if self.compiled_parts and self.config.hidden_dropout_prob and (self.training or torch.is_grad_enabled()):
            return torch.full((), rate, dtype=torch.float32, device=x.device)
        return rate

    def _contexts(self, x: Tensor, rows: Rows, backend: str, is_causal: bool) -> list[AttentionContext]:
        """Returns each block's context. Blocks with the same window or rotation share it."""
        config = self.config
        heads, dtype = config.num_attention_heads, product_dtype(x)
        slopes = alibi_slopes(heads, x.device, config.alibi_slopes)

        @functools.cache
        def attend(reach: int) -> Attend:
            window = Window(reach or None, 0 if is_causal else reach or None)
            return (
                on_grid(rows, slopes, window) if isinstance(rows, Tensor) else BACKENDS[backend](rows, slopes, window)
            )

        @functools.cache
        def rotation(theta: float | None) -> Rotation | None:
            return rotation_of(rows, theta, config.hidden_size // heads, dtype, x.device) if theta else None

        is_mixed = config.input_mixing or config.neighbour_mixing
        neighbours = neighbours_of(rows, is_causal, dtype, x.device) if is_mixed else None
        return [
            AttentionContext(attend(config.window_of(number)), rotation(config.rope_theta_of(number)), neighbours)
            for number in range(len(self.layer))
        ]

    def forward(
        self, x: Tensor, rows: Rows, positions: Tensor | None = None, keep_all: bool = False, is_causal: bool = False
    ) -> list[Tensor]:
        """Returns a list that ends with the final states, at `positions` if they are given.

        With `keep_all`, the input and the output of every earlier block come before them.
        With `is_causal`, no token sees any that follows it.
        """
        token_count = x.shape[0]
        output_count = token_count if positions is None else positions.shape[0]
        backend = ""
        has_filler = False
        if not isinstance(rows, Tensor):
            backend = self._backend(x)
            has_filler = bool(self.compiled_parts) or (backend == "flex" and x.is_cuda)
            if has_filler:
                x, rows, positions = _bucketed(x, rows, positions)
        contexts = self._contexts(x, rows, backend, is_causal)
        if self.input_mixing is not None:
            x = self.input_mixing(x, contexts[0].neighbours)
        parts = self.compiled_parts or PLAIN_PARTS
        rate = self._dropout_rate(x)
        earlier_states = []
        for number, (block, context) in enumerate(zip(self.layer, contexts, strict=True), 1):
            if keep_all:
                earlier_states.append(x[:token_count] if has_filler else x)
            is_last = number == len(self.layer)
            arguments = (x, context, positions if is_last else None, parts, rate)
            if self.gradient_checkpointing and torch.is_grad_enabled():
                x = self._gradient_checkpointing_func(block.__call__, *arguments)
            else:
                x = block(*arguments)
        x = x[:output_count] if has_filler else x
        return [*earlier_states, x if self.final_norm is None else self.final_norm(x)]


def _bucketed(x: Tensor, lengths: Sequence[int], positions: Tensor | None) -> tuple[Tensor, list[int], Tensor | None]:
    """Rounds the tokens and the positions up to a multiple of `_BUCKET`, with filler whose results are thrown away.

    Shapes are then few, suit the kernels' tiles, and are never 0 or 1, for which the compiler makes special graphs.
    """
    filler = max(-len(x) % _BUCKET, _FEWEST_TOKENS - len(x))
    # The filler forms sequences of its own, none of which is longer than the longest real one.
    longest = max(lengths)
    full_sequences, rest = divmod(filler, longest)
    filler_lengths = [longest] * full_sequences
    if rest:
        filler_lengths.append(rest)
    if positions is not None:
        positions = F.pad(positions, (0, -len(positions) % _BUCKET if len(positions) else _BUCKET))
    return F.pad(x, (0, 0, 0, filler)), [*lengths, *filler_lengths], positions


class MosaicBertPreTrainedModel(PreTrainedModel):
    config_class = MosaicBertConfig
    base_model_prefix = "bert"
    supports_gradient_checkpointing = True
    _supports_sdpa = True  # Scripts ask for it by habit. The config's `attention_backend` chooses the kernel.
    _no_split_modules: ClassVar = ["Block"]
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"pooler\.dense\."]  # An export has one for classifiers.

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        elif isinstance(module, NeighbourMixing):
            nn.init.zeros_(module.left)
            nn.init.zeros_(module.right)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def _compile_blocks(self, enabled: bool) -> None:
        """Turns compilation of the blocks on or off. Parameters and their names stay as they are."""
        self.base_model.encoder.compiled_parts = compile_parts(self.config) if enabled else None

    def _states_at(
        self, input_ids: Tensor, rows: Rows, positions: Tensor, types: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """Returns the final hidden states at `positions`. It serves the trainer, whose tokens are flat already."""
        embeddings = self.base_model.embeddings
        x = embeddings(embeddings.word_embeddings(input_ids), types)
        return self.base_model.encoder(x, rows, positions, is_causal=is_causal)[-1]

    def _result(self, output: Any, return_dict: bool | None) -> Any:
        by_default = self.config.return_dict and not getattr(self.config, "torchscript", False)
        return output if (by_default if return_dict is None else return_dict) else output.to_tuple()

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        table = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if new_num_tokens is not None:  # Added tokens must not be mistaken for the table's padding.
            self.config.real_vocab_size = new_num_tokens
        return table


class MosaicBertModel(MosaicBertPreTrainedModel):
    """The encoder. Hidden states are zero at padding, and padding takes up no distance wherever it stands."""

    def __init__(self, config: MosaicBertConfig, add_pooling_layer: bool = False) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        width = config.hidden_size
        self.pooler: Any = nn.ModuleDict({"dense": nn.Linear(width, width)}) if add_pooling_layer else None
        self.post_init()

    def _pool(self, summaries: Tensor) -> Tensor:
        return summaries if self.pooler is None else torch.tanh(self.pooler["dense"](summaries))

    def _summaries(self, states: Tensor, layout: Layout) -> Tensor:
        """Turns the flat final states into one for each row."""
        if self.config.classifier_pooling == "mean":
            return layout.restore(states).sum(1) / layout.counts().clamp(min=1)[:, None].to(states.dtype)
        return states[layout.first_tokens()]

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    def _embed(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> tuple[Tensor, Layout]:
        """Returns the embeddings as flat tokens, and the layout that turns flat tokens back into a batch."""
        given = [tensor for tensor in (input_ids, inputs_embeds) if tensor is not None]
        if len(given) != 1:
            raise ValueError("Pass either input_ids or inputs_embeds.")
        layout = layout_of(given[0], attention_mask)
        flat = layout.flatten(given[0])
        words = flat if input_ids is None else self.embeddings.word_embeddings(flat)
        types = None if token_type_ids is None else layout.flatten(token_type_ids.expand(given[0].shape[:2]))
        return self.embeddings(words, types), layout

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        flat = self.encoder(x, layout.rows, keep_all=keep_all)
        states = tuple(map(layout.restore, flat))
        fields = {"last_hidden_state": states[-1], "hidden_states": states if keep_all else None}
        if self.pooler is None:
            return self._result(BaseModelOutput(**fields), return_dict)
        pooled = self._pool(self._summaries(flat[-1], layout))
        return self._result(BaseModelOutputWithPooling(pooler_output=pooled, **fields), return_dict)


def wants_hidden_states(config: MosaicBertConfig, attentions: bool | None, hidden_states: bool | None) -> bool:
    """Returns whether a call asks for every block's output. It raises if the call asks for attention weights."""
    if getattr(config, "output_attentions", False) if attentions is None else attentions:
        raise ValueError("output_attentions is not available: MosaicBERT's kernels never form the attention matrix.")
    return config.output_hidden_states if hidden_states is None else hidden_states
