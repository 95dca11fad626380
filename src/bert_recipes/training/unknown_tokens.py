"""Measures how much of a run's data its tokenizer cannot spell. It cannot learn that, and its scores mean little."""

import numpy as np

from bert_recipes.console import notice
from bert_recipes.data.batch import Request, Samples
from bert_recipes.data.examples import Examples
from bert_recipes.data.order import even_sample
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer, is_much_unknown
from bert_recipes.training.plan import Feed, Plan

_SAMPLES, _SAMPLES_CHECKED = 128, 2000
_NOTEWORTHY = 0.01


def _counts(data: Samples, tokenizer: Tokenizer, most: int) -> list[tuple[int, int]]:
    """Returns the unknown and all tokens in an even sample: of the first texts, and of the second ones."""
    count = min(most, data.mix.size)
    batch = data.batch(Request(even_sample(data.mix, count).take(0, 0, count).tolist(), epoch=0, step=0))
    markers = [number for number in tokenizer.special_ids if number not in (tokenizer.unknown_id, tokenizer.mask_id)]
    is_second = data.second_texts(batch) if isinstance(data, Examples) else np.zeros(len(batch.input_ids), bool)
    sides = (batch.input_ids[(is_second == side) & ~np.isin(batch.input_ids, markers)] for side in (False, True))
    return [(int(np.count_nonzero(ids == tokenizer.unknown_id)), len(ids)) for ids in sides]


def unknown_share(plan: Plan) -> float | None:
    """Returns the share of unknown tokens in an even sample of the evaluation data, or None if there is none."""
    if plan.eval_loader is None:
        return None
    unknown, tokens = map(sum, zip(*_counts(plan.eval_loader.dataset, plan.tokenizer, _SAMPLES), strict=True))
    return unknown / max(tokens, 1)


def check_unknown_tokens(train: Feed, evaluation: Feed | None, tokenizer: Tokenizer, is_allowed: bool) -> None:
    """Stops a fine-tuning run whose training texts, or their second texts or summaries, have many unknown tokens."""
    for feed, role in ((train, "training"), (evaluation, "evaluation")):
        sides = _counts(feed.samples, tokenizer, _SAMPLES_CHECKED) if feed else [(0, 0)]
        unknown, tokens = max(sides, key=lambda side: (is_much_unknown(*side), side[0] / max(side[1], 1)))
        finding = f"In the {role} data, {unknown:,} of {tokens:,} tokens checked are unknown to the tokenizer"
        if feed is train and is_much_unknown(unknown, tokens) and not is_allowed:
            raise UserError(
                f"{finding}, so the model is not made for this text. Start from one that knows its script, or see "
                "`bert-recipes adapt --help`. To go on with it, pass allow_unknown=true."
            )
        if unknown > _NOTEWORTHY * tokens:
            notice(f"{finding}.")
