"""MosaicBERT with each of its heads. Their inputs and outputs are those of BERT's heads.

The masked-LM loss works through the logits in chunks, since they would otherwise be the largest tensor of a step.
"""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.modeling_outputs import (
    MaskedLMOutput,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)

from .blocks import LowPrecisionLayerNorm
from .configuration import MosaicBertConfig
from .cpu import LayerGradient, has_cpu_form, is_plain_linear, is_traced, linear, product, product_dtype, project
from .modeling import IGNORED_LABEL, MosaicBertModel, MosaicBertPreTrainedModel, wants_hidden_states

ROWS_PER_CHUNK = 384  # The rows of logits that a CPU computes at once in fp32. In bf16 it takes twice as many.
LOGITS_PER_GPU_CHUNK = 1 << 27
_FEWEST_GPU_ROWS = 2048  # Each chunk adds to the whole table's gradient, which fewer rows would not repay.


def rows_per_chunk(states: Tensor, vocab: int) -> int:
    """Returns how many rows of logits the decoder's loss computes at once."""
    if has_cpu_form(states):
        return ROWS_PER_CHUNK * 4 // states.element_size()
    return max(LOGITS_PER_GPU_CHUNK // vocab, _FEWEST_GPU_ROWS)


def _loss_and_probabilities(logits: Tensor, targets: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the summed cross-entropy, and the softmax. On a CPU the softmax overwrites the logits."""
    out = logits if logits.is_cpu else torch.empty_like(logits)
    # The kernel works in fp32 and rounds once. In 16 bits, a probability keeps more digits than its logarithm would.
    smallest = 2**-24 if logits.dtype == torch.float16 else 2**-126  # It keeps the logarithm finite.
    return -torch.softmax(logits, 1, out=out)[targets].float().clamp(min=smallest).log().sum(), out


class _DecoderLoss(torch.autograd.Function):
    """Works through the rows in chunks and takes the gradients on the way, so the logits never exist whole."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        weight = weight.to(states.dtype)
        bias = bias.to(states.dtype)
        loss = states.new_zeros((), dtype=torch.float32)
        grad_states = []
        grad_layer = LayerGradient()
        chunks = max(-(-len(states) // rows_per_chunk(states, len(weight))), 1)
        for chunk, ids in zip(states.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            # The targets are reached by indexing, since a CPU's `scatter_` would copy bf16 to fp32.
            target = (torch.arange(len(ids), device=ids.device), ids)
            chunk_loss, grad = _loss_and_probabilities(product(chunk, weight, bias), target)
            loss += chunk_loss
            grad[target] -= 1  # The gradient of the logits is the softmax minus the one-hot target.
            grad_states.append(product(grad, weight.T))
            grad_layer.add(chunk, grad)
            del grad  # This frees it before the next chunk's logits are made.
        ctx.save_for_backward(torch.cat(grad_states), *grad_layer.sums)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The product is taken in fp32, since `grad` carries fp16's loss scale, which may be too large for fp16.
        scaled = (torch.mul(saved.float(), grad, out=grad.new_empty(saved.shape)) for saved in ctx.saved_tensors)
        return *scaled, None


def without_padding_ids(scores: Tensor, vocab: int) -> Tensor:
    """Makes the ids from `vocab` on impossible, in a bias or in logits. Products are faster with them left in."""
    if vocab < scores.shape[-1]:  # The value is finite in fp16, and its exp() is 0.
        scores = F.pad(scores[..., :vocab], (0, scores.shape[-1] - vocab), value=-1e4)
    return scores


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """Returns the summed cross-entropy of `states @ weight.T + bias` over the first `vocab` ids."""
    dtype = product_dtype(states)
    has_fast_form = states.device.type in ("cpu", "cuda") and dtype != torch.float64 and not is_traced()
    if not (has_fast_form and torch.is_grad_enabled()):
        return F.cross_entropy(decoder_logits(states, weight, bias, vocab).float(), targets, reduction="sum")
    with torch.autocast(states.device.type, enabled=False):  # Autocast would make fp32 copies of the logits.
        return _DecoderLoss.apply(states.to(dtype), weight, without_padding_ids(bias, vocab), targets)


def decoder_logits(states: Tensor, weight: Tensor, bias: Tensor, vocab: int) -> Tensor:
    return linear(states, weight, without_padding_ids(bias, vocab))


class HeadTransform(nn.Module):
    """The layer between the encoder and the decoder. With `classifier_transform`, fine-tuning keeps it."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, config.use_bias)
        self.activation = ACT2FN[config.hidden_act]
        self.LayerNorm = LowPrecisionLayerNorm(config)

    def forward(self, states: Tensor) -> Tensor:
        is_flat_bf16 = states.ndim == 2 and product_dtype(states) == torch.bfloat16
        return self.LayerNorm(self.activation(project(self.dense, states) if is_flat_bf16 else self.dense(states)))


class MaskedLMHead(nn.Module):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__()
        self.config = config
        self.transform = HeadTransform(config)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)

    def _decoder_inputs(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.transform(states), self.decoder.weight, self.decoder.bias

    @property
    def _real_vocab_size(self) -> int:
        return self.config.real_vocab_size or self.config.vocab_size

    def forward(self, states: Tensor) -> Tensor:
        if is_plain_linear(self.decoder):
            return decoder_logits(*self._decoder_inputs(states), self._real_vocab_size)
        return without_padding_ids(self.decoder(self.transform(states)), self._real_vocab_size)

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Returns the mean cross-entropy, or 0 when there is no target."""
        if is_plain_linear(self.decoder):
            total = decoder_loss(*self._decoder_inputs(states), targets, self._real_vocab_size)
        else:
            total = F.cross_entropy(self(states).float(), targets, reduction="sum")
        return total / max(len(targets), 1)

    def sampled_loss(self, states: Tensor, places: Tensor, ids: Tensor, log_weights: Tensor) -> Tensor:
        """Returns the mean cross-entropy among the tokens `ids` alone. `places` says where each target is in them."""
        if is_plain_linear(self.decoder):
            weight, bias = self.decoder.weight.index_select(0, ids), self.decoder.bias.index_select(0, ids)
            total = decoder_loss(self.transform(states), weight, bias + log_weights, places, len(ids))
        else:
            total = F.cross_entropy(self(states).float()[:, ids] + log_weights, places, reduction="sum")
        return total / max(len(places), 1)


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
        return cast(MaskedLMHead, self.cls["predictions"])

    def get_output_embeddings(self) -> nn.Linear:
        return self._head.decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self._head.decoder = value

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


def _dropout(config: MosaicBertConfig) -> nn.Dropout:
    rate = getattr(config, "classifier_dropout", None)
    return nn.Dropout(config.hidden_dropout_prob if rate is None else rate)


class _WithTaskHead(MosaicBertPreTrainedModel):
    def _add_transform(self) -> None:
        """Gives the transform the name that it has in the masked-LM head, so that its weights load from there."""
        if self.config.classifier_transform:
            self.cls = nn.ModuleDict({"predictions": nn.ModuleDict({"transform": HeadTransform(self.config)})})

    def _transformed(self, states: Tensor) -> Tensor:
        return self.get_submodule("cls.predictions.transform")(states) if self.config.classifier_transform else states


def sequence_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """Returns the mean loss over rows. A missing `problem_type` is inferred from the labels, as transformers does."""
    if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
        return F.mse_loss(logits.float(), labels.float().view_as(logits))
    if problem_type == "multi_label_classification" or (problem_type is None and labels.is_floating_point()):
        return F.binary_cross_entropy_with_logits(logits.float(), labels.float())
    return F.cross_entropy(logits.float(), labels.view(-1))


class MosaicBertForSequenceClassification(_WithTaskHead):
    """Where a row is classified by its first token, the last block's tail runs on that token alone."""

    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = MosaicBertModel(config, add_pooling_layer=not config.classifier_transform)
        self._add_transform()
        self.dropout = _dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(self._transformed(self.bert._pool(states))))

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
    ) -> SequenceClassifierOutput:
        keep_all = wants_hidden_states(self.config, output_attentions, output_hidden_states)
        x, layout = self.bert._embed(input_ids, attention_mask, token_type_ids, inputs_embeds)
        needs_all_tokens = keep_all or self.config.classifier_pooling == "mean"
        states = self.bert.encoder(x, layout.rows, None if needs_all_tokens else layout.first_tokens(), keep_all)
        logits = self._head(self.bert._summaries(states[-1], layout) if needs_all_tokens else states[-1])
        output = SequenceClassifierOutput(
            loss=None if labels is None else sequence_loss(logits, labels, self.config.problem_type),
            logits=logits,
            hidden_states=tuple(map(layout.restore, states)) if keep_all else None,
        )
        return self._result(output, return_dict)


class MosaicBertForTokenClassification(_WithTaskHead):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = MosaicBertModel(config)
        self._add_transform()
        self.dropout = _dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(self._transformed(states)))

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
    ) -> TokenClassifierOutput:
        inputs = (input_ids, attention_mask, token_type_ids, inputs_embeds, output_attentions, output_hidden_states)
        encoded = self.bert(*inputs, return_dict=True)
        logits = self._head(encoded.last_hidden_state)
        loss = None
        if labels is not None:  # (batch, length, classes) -> (batch * length, classes)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return self._result(TokenClassifierOutput(loss, logits, encoded.hidden_states), return_dict)


def _position_loss(logits: Tensor, positions: Tensor) -> Tensor:
    """Returns the cross-entropy of an answer's start or end. A position beyond this window does not count."""
    length = logits.shape[1]
    return F.cross_entropy(logits.float(), positions.view(-1).clamp(0, length), ignore_index=length)


class MosaicBertForQuestionAnswering(_WithTaskHead):
    def __init__(self, config: MosaicBertConfig) -> None:
        super().__init__(config)
        self.bert = MosaicBertModel(config)
        self._add_transform()
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def _head(self, states: Tensor) -> Tensor:
        return self.qa_outputs(self._transformed(states))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> QuestionAnsweringModelOutput:
        inputs = (input_ids, attention_mask, token_type_ids, inputs_embeds, output_attentions, output_hidden_states)
        encoded = self.bert(*inputs, return_dict=True)
        both = self._head(encoded.last_hidden_state)
        starts, ends = (logits.contiguous() for logits in both.unbind(2))  # (batch, length, 2) -> 2 x (batch, length)
        loss = None
        if start_positions is not None and end_positions is not None:
            loss = _position_loss(starts, start_positions) / 2 + _position_loss(ends, end_positions) / 2
        return self._result(QuestionAnsweringModelOutput(loss, starts, ends, encoded.hidden_states), return_dict)
