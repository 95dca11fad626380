"""MosaicBERT. It departs from BERT in these ways:

- There is no position table. Attention has an ALiBi bias, so any length works.
- The feed-forward layer is a gated linear unit.
- Padding is removed before the embeddings, and tokens stay flat, (tokens, hidden), to the end.
- In training, all that follows the last block's attention runs on the masked positions only.
- Under autocast on a GPU, LayerNorm runs in the low precision too.

Modules are named so that parameters have the keys of the published checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling, MaskedLMOutput

from .attention import BACKENDS, Attend, alibi_slopes, on_grid, with_any_rows
from .backends import Workload, usable_backend
from .configuration import MosaicBertConfig
from .layouts import Layout, Rows, layout_of
from .ops import Rate, decoder_logits, decoder_loss, dropout, gated_unit
from .products import product_dtype, project, project_halves

IGNORED_LABEL = -100
_BUCKET = 128  # For compiled code, token counts are rounded up to a multiple of this.
_FEWEST_TOKENS = 2 * _BUCKET  # FlexAttention would compile another graph for a single tile.


class LowPrecisionLayerNorm(nn.LayerNorm):
    """LayerNorm in autocast's low precision. Autocast itself would run it in fp32, which doubles its memory traffic.

    On a CPU it does run in fp32. The bf16 kernel there sums its gradients in bf16, and is off by a third on 8,192 rows.
    """

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        dtype = product_dtype(x)
        if x.is_cpu and dtype == torch.bfloat16:
            dtype = self.weight.dtype
        if dtype == self.weight.dtype:
            return super().forward(x.to(dtype))
        with torch.autocast(x.device.type, enabled=False):
            weight = self.weight.to(dtype)
            bias = self.bias.to(dtype)
            return F.layer_norm(x.to(dtype), self.normalized_shape, weight, bias, self.eps)


class Embeddings(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = LowPrecisionLayerNorm(config)
        self.dropout = config.hidden_dropout_prob

    def forward(self, words: Tensor, token_type_ids: Tensor | None) -> Tensor:
        table = self.token_type_embeddings
        x = words + (table.weight[0] if token_type_ids is None else table(token_type_ids))
        return dropout(self.LayerNorm(x), self.dropout if self.training else 0.0)


class Attention(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.self = nn.ModuleDict({"Wqkv": nn.Linear(width, 3 * width)})
        self.output = nn.ModuleDict({"dense": nn.Linear(width, width), "LayerNorm": LowPrecisionLayerNorm(config)})

    def context(self, x: Tensor, attend: Attend) -> Tensor:
        """Returns what each token gathers from its sequence, of shape (tokens, hidden)."""
        config = self.config
        heads = config.num_attention_heads
        # (tokens, 3 * hidden) -> (tokens, 3, heads, size)
        qkv = project(self.self["Wqkv"], x).reshape(-1, 3, heads, config.hidden_size // heads)
        context = attend(qkv, config.attention_probs_dropout_prob if self.training else 0.0)
        return context.flatten(1)  # (tokens, heads, size) -> (tokens, hidden)

    def forward(self, x: Tensor, context: Tensor, rate: Rate) -> Tensor:
        """Projects the result of `context`, adds it to the residual stream `x`, and normalizes the sum."""
        return self.output["LayerNorm"](x + dropout(project(self.output["dense"], context), rate))


class GatedMlp(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.gated_layers = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.wo = nn.Linear(config.intermediate_size, config.hidden_size)
        self.layernorm = LowPrecisionLayerNorm(config)

    def forward(self, x: Tensor, rate: Rate) -> Tensor:
        gate, value = project_halves(self.gated_layers, x)
        return self.layernorm(x + project(self.wo, gated_unit(gate, value, rate)))


Tail = Callable[["Block", Tensor, Tensor, Rate], Tensor]


def _tail(block: "Block", x: Tensor, context: Tensor, rate: Rate) -> Tensor:
    """Runs the part of a block after attention. It treats each token alone, so one compiled graph serves any batch."""
    return block.mlp(block.attention(x, context, rate), rate)


def _compile_tail() -> Tail:
    compiled = torch.compile(_tail, fullgraph=True)
    return lambda block, x, context, rate: compiled(block, with_any_rows(x), with_any_rows(context), rate)


class Block(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.mlp = GatedMlp(config)

    def forward(self, x: Tensor, attend: Attend, positions: Tensor | None, tail: Tail, rate: Rate) -> Tensor:
        """With `positions`, attention still sees all tokens, but only those rows are computed further and returned."""
        context = self.attention.context(x, attend)
        if positions is not None:
            x = x.index_select(0, positions)
            context = context.index_select(0, positions)
        return tail(self, x, context, rate)


class Encoder(nn.Module):
    _gradient_checkpointing_func: Callable[..., Tensor]  # `gradient_checkpointing_enable` sets it.

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        self.layer = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.gradient_checkpointing = False
        self.compiled_tail: Tail | None = None  # One compiled function serves all blocks.

    def _backend(self, x: Tensor) -> str:
        config = self.config
        heads = config.num_attention_heads
        rate = config.attention_probs_dropout_prob if self.training else 0.0
        work = Workload(x.device, product_dtype(x), heads, config.hidden_size // heads, rate)
        return usable_backend(config.attention_backend, work)

    def _dropout_rate(self, x: Tensor) -> Rate:
        """Returns the rate of hidden dropout, as a tensor where the compiled training graph is to run.

        Gradients in evaluation mode then come from that same graph with a rate of 0, which lets it be checked.
        """
        rate = self.config.hidden_dropout_prob if self.training else 0.0
        if self.compiled_tail and self.config.hidden_dropout_prob and (self.training or torch.is_grad_enabled()):
            return torch.full((), rate, dtype=torch.float32, device=x.device)
        return rate

    def forward(
        self, x: Tensor, lengths: Rows, positions: Tensor | None = None, keep_all: bool = False
    ) -> list[Tensor]:
        """Returns a list that ends with the last block's output, at `positions` if they are given.

        With `keep_all`, the input and the output of every earlier block come before it.
        """
        token_count = x.shape[0]
        output_count = token_count if positions is None else positions.shape[0]
        slopes = alibi_slopes(self.config.num_attention_heads, x.device)
        has_filler = False
        if isinstance(lengths, Tensor):
            attend = on_grid(lengths, slopes)
        else:
            backend = self._backend(x)
            has_filler = bool(self.compiled_tail) or (backend == "flex" and x.is_cuda)
            if has_filler:
                x, lengths, positions = _bucketed(x, lengths, positions)
            attend = BACKENDS[backend](lengths, slopes)
        tail = self.compiled_tail or _tail
        rate = self._dropout_rate(x)
        earlier_states = []
        for number, block in enumerate(self.layer, 1):
            if keep_all:
                earlier_states.append(x[:token_count] if has_filler else x)
            is_last = number == len(self.layer)
            arguments = (x, attend, positions if is_last else None, tail, rate)
            if self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(block.__call__, *arguments)
            else:
                x = block(*arguments)
        return [*earlier_states, x[:output_count] if has_filler else x]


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
    _no_split_modules: ClassVar = ["Block"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def _compile_blocks(self, enabled: bool) -> None:
        """Turns compilation of the blocks' tails on or off. Parameters and their names stay as they are."""
        self.base_model.encoder.compiled_tail = _compile_tail() if enabled else None

    def _states_at(self, input_ids: Tensor, rows: Rows, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """Returns the final hidden states at `positions`. It serves the trainer, whose tokens are flat already."""
        embeddings = self.base_model.embeddings
        return self.base_model.encoder(embeddings(embeddings.word_embeddings(input_ids), types), rows, positions)[-1]

    def _result(self, output: Any, return_dict: bool | None) -> Any:
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return output if as_dict else output.to_tuple()


class MosaicBertModel(MosaicBertPreTrainedModel):
    """The encoder. Hidden states are zero at padding, and padding takes up no distance wherever it stands."""

    def __init__(self, config: MosaicBertConfig, add_pooling_layer: bool = False) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        width = config.hidden_size
        self.pooler: Any = nn.ModuleDict({"dense": nn.Linear(width, width)}) if add_pooling_layer else None
        self.post_init()

    def _pool(self, first_states: Tensor) -> Tensor:
        return torch.tanh(self.pooler["dense"](first_states))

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
        pooled = self._pool(flat[-1][layout.first_tokens()])
        return self._result(BaseModelOutputWithPooling(pooler_output=pooled, **fields), return_dict)


def wants_hidden_states(config: MosaicBertConfig, attentions: bool | None, hidden_states: bool | None) -> bool:
    """Returns whether a call asks for every block's output. It raises if the call asks for attention weights."""
    if attentions:
        raise ValueError("output_attentions is not available: MosaicBERT's kernels never form the attention matrix.")
    return config.output_hidden_states if hidden_states is None else hidden_states


class MaskedLMHead(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.transform = nn.ModuleDict({"dense": dense, "LayerNorm": LowPrecisionLayerNorm(config)})
        self.activation = ACT2FN[config.hidden_act]
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)

    def _dense(self, states: Tensor) -> Tensor:
        layer = self.transform["dense"]
        return project(layer, states) if product_dtype(states) == torch.bfloat16 else layer(states)

    def _decoder_inputs(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = self.transform["LayerNorm"](self.activation(self._dense(states)))
        return states, self.decoder.weight, self.decoder.bias

    @property
    def _real_vocab_size(self) -> int:
        return self.config.real_vocab_size or self.config.vocab_size

    def forward(self, states: Tensor) -> Tensor:
        return decoder_logits(*self._decoder_inputs(states), self._real_vocab_size)

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Returns the mean cross-entropy, or 0 when there is no target."""
        return decoder_loss(*self._decoder_inputs(states), targets, self._real_vocab_size) / max(len(targets), 1)


class MosaicBertForMaskedLM(MosaicBertPreTrainedModel):
    """In training mode, a call with `labels` returns the loss and no logits, which is where the speed comes from."""

    # transformers 5 reads this as a mapping, and transformers 4 as the list of its keys.
    _tied_weights_keys: ClassVar = {"cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight"}

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.bert = MosaicBertModel(config)
        self.cls = nn.ModuleDict({"predictions": MaskedLMHead(config)})
        self.post_init()

    @property
    def _head(self) -> MaskedLMHead:
        return self.cls["predictions"]

    def get_output_embeddings(self) -> nn.Linear:
        return self._head.decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self._head.decoder = value

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        table = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if new_num_tokens is not None:  # Added tokens must not be mistaken for the table's padding.
            self.config.real_vocab_size = new_num_tokens
        return table

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> MaskedLMOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self.bert._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        if labels is not None:
            labels = layout.flatten(labels)
            positions = (labels != IGNORED_LABEL).nonzero().squeeze(1)
            if self.training and not keep_all:
                masked = self.bert.encoder(x, layout.rows, positions)[-1]
                return self._result(MaskedLMOutput(loss=self._head.loss(masked, labels[positions])), return_dict)
        states = self.bert.encoder(x, layout.rows, keep_all=keep_all)
        output = MaskedLMOutput(
            loss=None if labels is None else self._head.loss(states[-1][positions], labels[positions]),
            logits=None if labels is not None and self.training else self._head(layout.restore(states[-1])),
            hidden_states=tuple(layout.restore(flat) for flat in states) if keep_all else None,
        )
        return self._result(output, return_dict)
