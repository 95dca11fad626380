"""Logs the largest attention logit with each evaluation. Its steady growth is the usual warning of a divergence."""

from composer import Callback, Logger, State

from bert_recipes import distributed
from bert_recipes.encoders.interface import Encoder

_MOST_TOKENS = 512


class AttentionLogits(Callback):
    """Measures it on the first sequence of the evaluation."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        if distributed.rank() or state.eval_timestamp.batch > 0 or not state.batch.lengths:
            return
        ids = state.batch.input_ids[: min(state.batch.lengths[0], _MOST_TOKENS)]
        if (largest := self._encoder.largest_attention_logit(ids)) is not None:
            logger.log_metrics({"max_attention_logit": largest})
