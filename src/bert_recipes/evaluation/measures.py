"""What each flag of `evaluate` does with a model: it checks the model, runs scorers, and adds to its result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.evaluation.models import Subject, with_random_weights
from bert_recipes.evaluation.pairs import MinimalPairs, Pair
from bert_recipes.evaluation.probe import Probe, ProbeData
from bert_recipes.evaluation.progress_bar import ProgressBar
from bert_recipes.evaluation.results import Result
from bert_recipes.evaluation.running import Scorer
from bert_recipes.evaluation.streams import Stream
from bert_recipes.evaluation.text_files import USUAL_LENGTH
from bert_recipes.evaluation.text_loss import TextLoss
from bert_recipes.evaluation.word_order import WordOrder

_MANY_UNKNOWN = 0.05


class Measure(ABC):
    def check(self, subject: Subject) -> None:  # noqa: B027 - Some measures suit every model.
        """Raises a `UserError` if the model cannot be scored. All models are checked before any is scored."""

    @abstractmethod
    def add_scores(self, subject: Subject, result: Result) -> None: ...


def run_scorer(scorer: Scorer, title: str, subject: Subject, result: Result) -> None:
    result.scores |= scorer.score(subject.trained.encoder, ProgressBar(f"{subject.name}: {title}"))
    result.counts |= scorer.counts


def _require_masked_lm(subject: Subject, flag: str) -> None:
    if subject.trained.head.name != "fill-mask":
        raise UserError(
            f"{subject.name} has no masked-LM head, which {flag} needs. Give a pre-trained model, or use --probe alone."
        )


@dataclass
class TextMeasure(Measure):
    streams: Sequence[Stream]  # They are samples already.
    max_seq_len: int | None

    def check(self, subject: Subject) -> None:
        _require_masked_lm(subject, "--text")

    def add_scores(self, subject: Subject, result: Result) -> None:
        for stream in self.streams:
            if stream.needs_decoding(subject.tokenizer):
                notice(
                    f"{stream.name} was made with another tokenizer than that of {subject.name}, so it is decoded and "
                    "encoded again. Case, accents and spaces that its tokenizer dropped stay lost. For an exact "
                    "comparison, give text files."
                )
        length = subject.length(self.max_seq_len, USUAL_LENGTH)
        loss = TextLoss(self.streams, subject.tokenizer, length)
        if (unknown := loss.counts["unknown_tokens"] / loss.counts["tokens"]) > _MANY_UNKNOWN:
            notice(
                f"{unknown:.0%} of the tokens are unknown to {subject.name}. They are not scored, which flatters it."
            )
        run_scorer(loss, "loss", subject, result)
        try:
            order = WordOrder(self.streams, subject.tokenizer, length)
        except UserError as error:  # A list of names or titles still has a loss.
            notice(f"Word order is not scored. {error}")
        else:
            run_scorer(order, "word order", subject, result)


@dataclass
class PairsMeasure(Measure):
    pairs: Sequence[Pair]
    max_seq_len: int | None
    limit: int | None

    def check(self, subject: Subject) -> None:
        _require_masked_lm(subject, "--pairs")

    def add_scores(self, subject: Subject, result: Result) -> None:
        length = subject.length(self.max_seq_len)
        scorer = MinimalPairs(self.pairs, subject.tokenizer, length, self.limit)
        if left_out := scorer.counts["pairs_left_out"]:
            notice(
                f"{left_out:,} pair(s) are left out for {subject.name}: a sentence has over {length} tokens, or none."
            )
        run_scorer(scorer, "pairs", subject, result)


@dataclass
class ProbeMeasure(Measure):
    data: ProbeData
    max_seq_len: int | None
    limit: int | None

    def add_scores(self, subject: Subject, result: Result) -> None:
        length = subject.length(self.max_seq_len)
        probe = Probe(self.data, subject.tokenizer, length, self.limit)
        if cut := probe.counts["probe_rows_cut"]:
            notice(f"{cut:,} of the probe's rows are cut to {length} tokens for {subject.name}. See --max_seq_len.")
        run_scorer(probe, "probe", subject, result)
        baseline = result.scores
        if not subject.is_random:
            encoder = with_random_weights(subject.trained).encoder
            baseline = probe.score(encoder, ProgressBar(f"{subject.name}: probe on random weights"))
        result.scores |= {f"{key}_random": baseline[key] for key in ("probe_accuracy", "probe_f1") if key in baseline}
