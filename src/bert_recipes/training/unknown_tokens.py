"""Measures how much of a run's evaluation data its tokenizer cannot spell, since scores on such data mean little."""

import numpy as np

from bert_recipes.data.batch import Request
from bert_recipes.data.order import even_sample
from bert_recipes.training.plan import Plan

_SAMPLES = 128


def unknown_share(plan: Plan) -> float | None:
    """Returns the share of unknown tokens in an even sample of the evaluation data, or None if there is none."""
    if plan.eval_loader is None:
        return None
    data, tokenizer = plan.eval_loader.dataset, plan.tokenizer
    count = min(_SAMPLES, data.mix.size)
    ids = even_sample(data.mix, count).take(0, 0, count)
    tokens = data.batch(Request(ids.tolist(), epoch=0, step=0)).input_ids
    markers = [number for number in tokenizer.special_ids if number not in (tokenizer.unknown_id, tokenizer.mask_id)]
    return float(np.count_nonzero(tokens == tokenizer.unknown_id) / max(np.count_nonzero(~np.isin(tokens, markers)), 1))
