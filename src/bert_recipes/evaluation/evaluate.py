"""Scores models for `evaluate`: loads each, builds its scorers for the user's data, and runs them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bert_recipes.console import held_notices, notice
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained, restore
from bert_recipes.errors import UserError
from bert_recipes.evaluation.linear_probe import LinearProbe, ProbeData
from bert_recipes.evaluation.minimal_pairs import MinimalPairs, Pair
from bert_recipes.evaluation.passages import Stream
from bert_recipes.evaluation.results import Result, unreliable
from bert_recipes.evaluation.scorer import Measurement, Scorer, TaskScorer
from bert_recipes.evaluation.text_files import DEFAULT_LENGTH
from bert_recipes.evaluation.text_loss import TextLoss
from bert_recipes.evaluation.word_order import WordOrder
from bert_recipes.inference.graph_encoder import GraphEncoder, as_served
from bert_recipes.inference.running import Progress, ProgressBar
from bert_recipes.tokenization.tokenizer import Tokenizer

RANDOM = "random:"  # Before any source, it stands for that architecture and tokenizer with random weights.


@dataclass
class ModelUnderTest:
    """A model that is ready to be scored, under the name that the user gave."""

    name: str
    trained: Trained
    tokenizer: Tokenizer
    max_seq_len: int | None = None  # The user's choice.

    @property
    def is_random(self) -> bool:
        return self.name.startswith(RANDOM)

    def length(self, default: int | None = None) -> int:
        """Returns the length to cut inputs at: the user's, or else the default as far as the model allows."""
        return self.max_seq_len or min(default or self.trained.default_length, self.trained.default_length)


# It returns a model's scorers by their titles, or raises a `UserError` if the model does not suit the data.
ScorerFactory = Callable[[ModelUnderTest], dict[str, Scorer]]


def _with_random_weights(encoder: Encoder, surgery: dict[str, Any]) -> Encoder:
    """Returns a new model on the same device, initialised as its config says, with the same weights each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = encoder.model_to_fill(copy.deepcopy(encoder.config), encoder.head, surgery)
    return type(encoder)(model, encoder.head, encoder.pad_id).to(encoder.device).eval()


def prepare_for_scoring(name: str, trained: Trained, max_seq_len: int | None = None) -> ModelUnderTest:
    if (tokenizer := trained.tokenizer) is None:
        raise UserError(f"{name} has no tokenizer. Name its own with --tokenizer.")
    if max_seq_len and (limit := trained.longest_input) and max_seq_len > limit:
        raise UserError(f"--max_seq_len is {max_seq_len}, but the position table of {name} ends at {limit}. Lower it.")
    if trained.head.name == "fill-mask":
        trained.encoder.try_sparse_head(tokenizer)
    trained.encoder.eval()
    return ModelUnderTest(name, trained, tokenizer, max_seq_len)


def load_for_scoring(name: str, tokenizer_name: str | None, max_seq_len: int | None = None) -> ModelUnderTest:
    """Returns the model on the CPU, in evaluation mode."""
    if name == RANDOM:
        raise UserError(f"{RANDOM} names no architecture. Put a model after it, as in {RANDOM}bert-base-uncased.")
    trained = restore(name.removeprefix(RANDOM), tokenizer_name)
    if name.startswith(RANDOM):
        trained = replace(trained, encoder=_with_random_weights(trained.encoder, trained.source.surgery))
    return prepare_for_scoring(name, trained, max_seq_len)


def _require_masked_lm(model: ModelUnderTest, flag: str) -> None:
    if model.trained.head.name != "fill-mask":
        raise UserError(
            f"{model.name} has no masked-LM head, which {flag} needs. Give a pre-trained model, or use --probe alone."
        )


def text_scorers(streams: Sequence[Stream], model: ModelUnderTest) -> dict[str, Scorer]:
    """Returns the scorers of `--text`. The streams are samples already."""
    _require_masked_lm(model, "--text")
    for stream in streams:
        if stream.needs_decoding(model.tokenizer):
            notice(
                f"{stream.name} was made with another tokenizer than that of {model.name}, so it is decoded and "
                "encoded again. Case, accents and spaces that its tokenizer dropped stay lost. For an exact "
                "comparison, give text files."
            )
    length = model.length(DEFAULT_LENGTH)
    loss = TextLoss(streams, model.tokenizer, length)
    if loss.doubt:
        notice(f"For {model.name}, {loss.doubt}. They are not scored, which flatters it.")
    scorers: dict[str, Scorer] = {"loss": loss}
    try:
        scorers["word order"] = WordOrder(streams, model.tokenizer, length)
    except UserError as error:  # A list of names or titles still has a loss.
        notice(f"Word order is not scored. {error}")
    if any(stream.is_training_split for stream in streams):
        for scorer in scorers.values():
            scorer.doubt = scorer.doubt or "the text is a training split"
    return scorers


def pair_scorers(pairs: Sequence[Pair], limit: int | None, model: ModelUnderTest) -> dict[str, Scorer]:
    """Returns the scorer of `--pairs`."""
    _require_masked_lm(model, "--pairs")
    length = model.length()
    scorer = MinimalPairs(pairs, model.tokenizer, length, limit)
    if left_out := scorer.counts["pairs_left_out"]:
        notice(f"{left_out:,} pair(s) are left out for {model.name}: a sentence has over {length} tokens, or none.")
    return {"pairs": scorer}


class _WithRandomBaseline(Scorer):
    """A linear probe, and beside its scores those of the same architecture with random weights."""

    def __init__(self, probe: LinearProbe, model: ModelUnderTest) -> None:
        self._probe = probe
        self._name, self._is_random, self._surgery = model.name, model.is_random, model.trained.source.surgery
        self.counts, self.doubt = probe.counts, probe.doubt

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        baseline = scores = self._probe.score(encoder, progress).scores
        if not self._is_random:
            progress = progress and ProgressBar(f"{self._name}: probe on random weights")
            baseline = self._probe.score(_with_random_weights(encoder, self._surgery), progress).scores
        of_random = {f"{key}_random": baseline[key] for key in ("probe_accuracy", "probe_f1") if key in baseline}
        return Measurement(scores | of_random)


def probe_scorers(data: ProbeData, limit: int | None, model: ModelUnderTest) -> dict[str, Scorer]:
    """Returns the scorer of `--probe`."""
    length = model.length()
    probe = LinearProbe(data, model.tokenizer, length, limit)
    if cut := probe.counts["probe_rows_cut"]:
        notice(f"{cut:,} of the probe's rows are cut to {length} tokens for {model.name}. See --max_seq_len.")
    return {"probe": _WithRandomBaseline(probe, model)}


def _result(model: ModelUnderTest, scorers: Sequence[tuple[str, Scorer]], uses_graph: bool) -> Result:
    source = model.trained.source
    result = Result(model.name, extras={"weights_id": None if model.is_random else source.identity})
    result.step = source.step if source.state and not model.is_random else None
    for title, scorer in scorers:
        encoder = as_served(model.trained) if uses_graph and isinstance(scorer, TaskScorer) else None
        if isinstance(encoder, GraphEncoder):
            title += ", by its int8 graph"
        measurement = scorer.score(encoder or model.trained.encoder, ProgressBar(f"{model.name}: {title}"))
        result.scores |= measurement.scores
        result.counts |= scorer.counts
        result.extras |= measurement.details | (scorer.judge(measurement.scores) if scorer.judge else {})
        result.premises |= scorer.premises
        result.unreliable |= unreliable(measurement.scores, scorer.doubt)
        result.is_finetuned |= isinstance(scorer, TaskScorer)
    return result


def evaluate_models(
    names: Sequence[str],
    read_data: Callable[[Tokenizer], Sequence[ScorerFactory]],
    device: str,
    tokenizer_name: str | None = None,
    max_seq_len: int | None = None,
    uses_graphs: bool = True,
) -> Iterator[Result]:
    """Yields each model's scores. With `uses_graphs`, a labelled file is scored through an int8 export's graph.

    All scorers are built first, so that a mistake does not show after an hour.
    `read_data` is called once. It gets the first model's tokenizer, for shards that do not come with their own.
    """
    factories: Sequence[ScorerFactory] = ()
    scorers = {}
    for name in names:
        model = load_for_scoring(name, tokenizer_name, max_seq_len)
        factories = factories or read_data(model.tokenizer)
        scorers[name] = [titled for factory in factories for titled in factory(model).items()]
    for name in names:
        if name != model.name:  # Models are loaded again and not kept, since they may not all fit in memory.
            with held_notices():
                model = load_for_scoring(name, tokenizer_name, max_seq_len)
        model.trained.encoder.to(device)
        yield _result(model, scorers[name], uses_graphs and not model.is_random)
