"""MosaicBERT with the heads for fine-tuning. Their inputs and outputs are those of BERT's heads."""

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import QuestionAnsweringModelOutput, SequenceClassifierOutput, TokenClassifierOutput

from .configuration import MosaicBertConfig
from .modeling import HeadTransform, MosaicBertModel, MosaicBertPreTrainedModel, wants_hidden_states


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
