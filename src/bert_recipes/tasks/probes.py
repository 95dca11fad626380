"""Turns a recipe's `probes` into scorers, each with its interval."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from bert_recipes import distributed
from bert_recipes.config.schema import Probes
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Request, Samples
from bert_recipes.data.order import even_sample
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.linear_probe import LinearProbe, read_probe_data
from bert_recipes.evaluation.minimal_pairs import MinimalPairs, read_pairs
from bert_recipes.evaluation.passages import Stream
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import Scorer
from bert_recipes.evaluation.text_files import files_of, is_corpus, read_corpus, read_files
from bert_recipes.evaluation.text_loss import TextLoss
from bert_recipes.evaluation.word_order import WordOrder
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.options import Duration, as_list
from bert_recipes.readers.options import ReadOptions, without_settings
from bert_recipes.tokenization.tokenizer import Ids
from bert_recipes.training.plan import Plan, ScheduledProbe

_USUAL_LIMIT = 1000
# Word order may pass this share of a rank's training tokens through the model, forward only and in fp32.
_WORD_ORDER_SHARE = 0.015
_TOKENS_A_SENTENCE = 30
_FEWEST_SENTENCES = 32
_USEFUL_SENTENCES = 200  # With fewer, the interval is wider than 7 points each way.
_MOST_SENTENCES = 2000
_MOST_TIMES = 50
# Under a time budget, each other probe may pass this share of a rank's training tokens. That is some 10% of the time.
_BUDGET_SHARE = 0.3
_PASSES_OVER_TEXT = 4  # One is for the loss, and about three are for the bits a character.


def _flat_scores(scorer: Scorer, encoder: Encoder) -> dict[str, float]:
    """Returns each score, and the ends of its interval as `NAME/low` and `NAME/high`."""
    return {
        name + suffix: number
        for name, estimate in scorer.score(encoder).scores.items()
        for suffix, number in (("", estimate.value), ("/low", estimate.low), ("/high", estimate.high))
    }


def _refuse(probes: Probes, reason: str, *keys: str) -> None:
    if stated := [key for key in keys if getattr(probes, key)]:
        raise UserError(f"probes.{stated[0]} {reason}. Leave it out.")


def _held_out(data: Samples, count: int) -> list[Ids]:
    """Returns the unmasked sequences of an even sample of the evaluation data."""
    count = min(count, data.mix.size)
    ids = even_sample(data.mix, count).take(0, 0, count)
    batch = data.batch(Request(ids.tolist(), epoch=0, step=0))
    tokens = np.where(batch.labels == IGNORED_LABEL, batch.input_ids, batch.labels)
    return np.split(tokens, np.cumsum(batch.lengths)[:-1])


def _limit(plan: Plan, probes: Probes, key: str, tokens_an_item: Callable[[], float]) -> int:
    """Returns the most items of a probe. Under a time budget, the default is what a run of this size can afford.

    Like word order's, it follows from the steps and not from a clock, so that a resume measures the same.
    """
    if probes.limit or not plan.time_budget:
        return probes.limit or _USUAL_LIMIT
    timeline = plan.timeline
    whole, interval = timeline.at(timeline.total_steps), timeline.absolute(probes.interval or plan.recipe.eval_interval)
    length = Fraction(plan.time_budget.value) if interval.unit == "sec" else whole.value(interval.unit)
    times = min(math.ceil(length / interval.value), whole.step) if interval.value else 1
    tokens = whole.samples * _usual_length(plan) / distributed.world_size()
    limit = min(max(int(_BUDGET_SHARE * tokens / times / tokens_an_item()), _FEWEST_SENTENCES), _USUAL_LIMIT)
    if limit < _USUAL_LIMIT:
        notice(f"To fit max_duration, probes.{key} scores at most {limit} items. For more, set probes.limit.")
    return limit


def _usual_length(plan: Plan) -> float:
    """Returns the tokens in a sequence. Short documents leave their rows partly empty."""
    length = float(plan.recipe.training_length)
    if not (loader := plan.eval_loader):
        return length
    count = min(_FEWEST_SENTENCES, loader.dataset.mix.size)
    return min(sum(map(len, _held_out(loader.dataset, count))) / count, length)


def _mean_tokens(plan: Plan, texts: Sequence[str], power: int = 1) -> float:
    """Returns the mean of a power of the texts' lengths in tokens, from a small sample."""
    sample = plan.tokenizer.encode([texts[number] for number in spread_numbers(len(texts), _FEWEST_SENTENCES)])
    return float(np.mean([min(len(plan.tokenizer.frame(ids)), plan.recipe.training_length) ** power for ids in sample]))


def _word_order_schedule(plan: Plan, probes: Probes) -> tuple[Duration, int]:
    """Returns the interval and the number of sentences that keep word order under 2% of the training time.

    Both follow from the whole run's size and not from a clock, so a resumed run measures what an unbroken one does.
    """
    timeline, length = plan.timeline, _usual_length(plan)
    whole = timeline.at(timeline.total_steps)
    affordable = int(_WORD_ORDER_SHARE * whole.samples * length / distributed.world_size() / _TOKENS_A_SENTENCE)
    if probes.interval is None:
        times = min(max(affordable // (probes.limit or _USEFUL_SENTENCES), 1), _MOST_TIMES)
        sentences = min(max(affordable // times, _FEWEST_SENTENCES), _MOST_SENTENCES)
        return Duration(Fraction(1, times), "dur"), probes.limit or sentences
    interval = timeline.absolute(probes.interval)
    is_countable = interval.value and interval.unit != "sec"
    sentences = int(affordable * interval.value / whole.value(interval.unit)) if is_countable else 0
    return probes.interval, probes.limit or min(max(sentences, _USEFUL_SENTENCES), _MOST_SENTENCES)


def _word_order(plan: Plan, probes: Probes, texts: list[Stream]) -> list[ScheduledProbe]:
    """Scores the evaluation data, or else the text of `probes.text`."""
    if probes.word_order is False or (probes.word_order is None and not (plan.eval_loader or texts)):
        return []
    if not (plan.eval_loader or texts):
        raise UserError("probes.word_order needs held-out text. Add evaluation data or probes.text, or leave it out.")
    interval, sentences = _word_order_schedule(plan, probes)
    streams = (
        [Stream("The evaluation data", _held_out(plan.eval_loader.dataset, sentences))] if plan.eval_loader else texts
    )
    try:
        scorer = WordOrder(streams, plan.tokenizer, plan.recipe.training_length, sentences)
    except UserError as error:
        if probes.word_order:
            raise
        notice(f"Word order is not probed. {error} To say so yourself, pass probes.word_order=false.")
        return []
    say(f"probes: word order on {scorer.counts['word_order_sentences']:,} sentences, {_how_often(interval)}")
    return [ScheduledProbe(interval, partial(_flat_scores, scorer))]


def _how_often(interval: Duration) -> str:
    return f"{round(1 / interval.value)} time(s)" if interval.unit == "dur" and interval.value else f"every {interval}"


def _texts(plan: Plan, probes: Probes) -> list[Stream]:
    length, names = plan.recipe.training_length, as_list(probes.text)
    if not names:
        return []
    limit = _limit(plan, probes, "text", lambda: _PASSES_OVER_TEXT * len(names) * _usual_length(plan))

    def read(name: str) -> Stream:
        if is_corpus(name):
            return read_corpus(name, None, length, limit, plan.tokenizer)
        files = files_of(name, None)
        with without_settings("probes.text"):
            return read_files(name, files, ReadOptions(), length, limit)

    return [*map(read, names)]


def _linear_probe(plan: Plan, probes: Probes) -> list[Scorer]:
    if not probes.probe:
        _refuse(probes, "has no effect without probes.probe", "probe_task", "text_column", "label_column")
        return []
    tagging = None if probes.probe_task is None else probes.probe_task == "tag"
    data = read_probe_data(
        *probes.probe,
        tagging,
        text_column=probes.text_column,
        label_column=probes.label_column,
        task_setting="probes.probe_task=",
    )
    limit = _limit(plan, probes, "probe", lambda: 2 * _mean_tokens(plan, [" ".join(row.texts) for row in data.train]))
    return [LinearProbe(data, plan.tokenizer, plan.recipe.training_length, limit)]


def _scheduled(plan: Plan, probes: Probes, scorers: list[Scorer], others: list[ScheduledProbe]) -> list[ScheduledProbe]:
    if not (scorers or others):
        _refuse(probes, "has no effect, since this run has no probe", "interval", "limit")
    interval = probes.interval or plan.recipe.eval_interval
    return [*others, *(ScheduledProbe(interval, partial(_flat_scores, scorer)) for scorer in scorers)]


def pretraining_probes(plan: Plan) -> list[ScheduledProbe]:
    probes = plan.recipe.probes
    if probes is None:
        return []
    _refuse(probes, "is for fine-tuning", "file")
    if plan.hardware.xla_cores:
        _refuse(probes, "does not run on a TPU, which would compile a program for each batch", *vars(probes))
        say("probes: none on a TPU")
        return []
    length = plan.recipe.training_length
    texts = _texts(plan, probes)
    scorers = _linear_probe(plan, probes)
    if texts:
        scorers.append(TextLoss(texts, plan.tokenizer, length))
    if probes.pairs:
        with without_settings("probes.pairs", "`sentence_good` and `sentence_bad`"):
            read = read_pairs(probes.pairs)
        # Each of a pair's sentences passes the model once for each of its tokens.
        limit = _limit(plan, probes, "pairs", lambda: 2 * _mean_tokens(plan, [pair.good for pair in read], power=2))
        pairs = MinimalPairs(read, plan.tokenizer, length, limit)
        if left_out := pairs.counts["pairs_left_out"]:
            notice(
                f"{left_out:,} pair(s) of {probes.pairs} are left out: a sentence has over {length} tokens, or none."
            )
        scorers.append(pairs)
    return _scheduled(plan, probes, scorers, _word_order(plan, probes, texts))


def finetuning_probes(plan: Plan, file_scorer: Callable[[str], Scorer]) -> list[ScheduledProbe]:
    probes = plan.recipe.probes
    if probes is None:
        return []
    _refuse(probes, "needs a masked-LM head, which a fine-tuned model lacks", "word_order", "text", "pairs")
    scorers = _linear_probe(plan, probes)
    if probes.file:
        scorers.append(file_scorer(probes.file))
    return _scheduled(plan, probes, scorers, [])
