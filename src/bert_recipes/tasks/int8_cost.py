"""Tells what int8 costs a model on the user's own rows, by running the graph beside the weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.console import collected_messages, notice, say
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.sentence import SentenceHead
from bert_recipes.errors import UserError
from bert_recipes.evaluation.evaluate import prepare_for_scoring
from bert_recipes.evaluation.paired import difference, verdict
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.evaluation.scorer import TaskScorer
from bert_recipes.inference.batching import MOST_LOGITS
from bert_recipes.inference.graph_encoder import GraphEncoder
from bert_recipes.inference.running import ProgressBar, Runner, evaluating
from bert_recipes.labelled.load import read_texts
from bert_recipes.labelled.options import LabelledOptions, check_encoding
from bert_recipes.options import as_list
from bert_recipes.readers.files import check_table_settings
from bert_recipes.readers.options import TABLE_SETTINGS
from bert_recipes.tasks.classification.metrics import LabelScorer
from bert_recipes.tasks.embedding.loss import vectors_of
from bert_recipes.tasks.file_scoring import FileScorers
from bert_recipes.tasks.search.beir import is_beir
from bert_recipes.verdicts import IN_WORDS

_MOST_TEXTS = 1000
_MASKED = slice(1, -1, 7)


def _report_scores(scorer: TaskScorer, encoder: Encoder, graph: Path) -> None:
    metric, is_seen = scorer.metric_names[0], np.ones(scorer.prediction_count, bool)
    forms = {"fp32": encoder, "int8": GraphEncoder(encoder, graph)}
    predictions = [scorer.predict(form, ProgressBar(name)) for name, form in forms.items()]
    exact, rounded = (scorer.compare(own, is_seen).estimates([metric])[metric] for own in predictions)
    change = difference(exact, rounded)
    judged = verdict(metric, change) if change else "within_noise"
    rows = f"on {scorer.counts['samples']:,} rows, " if "samples" in scorer.counts else ""
    say(f"int8: {rows}{metric} is {rounded.value:.4f}, against {exact.value:.4f} in fp32: {IN_WORDS[judged]}")
    if isinstance(scorer, LabelScorer) and scorer.labels.problem != "regression":
        is_same = np.equal(*predictions).reshape(len(is_seen), -1).all(1)
        say(f"int8: {np.count_nonzero(~is_same):,} of the {len(is_same):,} answers change")
    if judged == "worse":
        notice("int8 makes this model measurably worse. To keep its score, export it without --int8.")


def _outputs(encoder: Encoder, sequences: Sequence[Encoded]) -> NDArray[Any]:
    """Returns each text's vector, or the likeliest token at each of its places."""
    head = encoder.find_sentence_head() or SentenceHead()

    def likeliest(batch: Any) -> Any:
        return encoder.logits(batch).argmax(1)

    forward = partial(vectors_of, encoder, head) if encoder.head.name == "embed" else likeliest
    most_tokens = None if encoder.head.name == "embed" else MOST_LOGITS // encoder.config.vocab_size
    with evaluating(encoder):
        return np.concatenate([*Runner(encoder, most_tokens=most_tokens).outputs(sequences, forward)])


def _report_outputs(sequences: Sequence[Encoded], encoder: Encoder, graph: Path) -> None:
    exact, rounded = (_outputs(form, sequences) for form in (encoder, GraphEncoder(encoder, graph)))
    if encoder.head.name != "embed":
        return say(f"int8: the likeliest token changes at {np.sum(exact != rounded):,} of {len(exact):,} masks")
    cosines = (exact * rounded).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rounded, axis=1)
    say(f"int8: on {len(exact):,} texts, the cosine to fp32 is {cosines.mean():.4f}, and at least {cosines.min():.4f}")


def _unlabelled(trained: Trained, file: str, keys: dict[str, Any]) -> list[Encoded]:
    """Returns a sample of a file's texts, for a model with no labels. A masked-LM gets every seventh token masked."""
    assert trained.tokenizer
    options = LabelledOptions(**keys)
    options.refuse("on plain texts", "text_pair_column", "label_column", "tag_kind", "span_offsets")
    if not (rows := read_texts(file, options.read_options, options.text_column, None)):
        raise UserError(f"{file} has no text. Give a file with a text on each line.")
    prepared = (trained.encoder.find_sentence_head() or SentenceHead()).prepared
    texts = [[prepared(rows[number][0])] for number in spread_numbers(len(rows), _MOST_TEXTS)]
    sequences = [*encode_texts(trained.tokenizer, texts, trained.finetuned_length or trained.default_length)]
    if trained.head.name == "embed":
        return sequences
    for sequence in sequences:
        sequence.ids[_MASKED] = trained.tokenizer.mask_id
    return [replace(sequence, places=range(len(sequence.ids))[_MASKED]) for sequence in sequences]


def _scorer(trained: Trained, file: str, keys: dict[str, Any]) -> TaskScorer:
    name = trained.source.path
    (scorer,) = FileScorers(file, keys, [name])(prepare_for_scoring(name, trained)).values()
    assert isinstance(scorer, TaskScorer)
    return scorer


def _validation_scorer(trained: Trained) -> TaskScorer | None:
    """Rows that a run has held out of its training file are those that are left to score in it."""
    record = trained.source.record
    if not (record and record.is_finetuning):
        return None
    keys = {key: record.recipe[key] for key in ("encoding", *TABLE_SETTINGS) if record.recipe.get(key) is not None}
    file = next(iter(as_list(record.recipe.get("eval_file"))), record.seen_rows.get("file"))
    try:
        with collected_messages():
            return _scorer(trained, file, keys) if file else None
    except UserError:  # It has moved, or changed.
        return None


def cost_reporter(trained: Trained, file: str | None, keys: dict[str, Any]) -> Callable[[Path], None]:
    """Reads the rows, so that a mistake shows before the export. The result takes the path of the int8 graph.

    `keys` are the fields of `LabelledOptions` that the user has set for `file`.
    """
    if file:
        options = LabelledOptions(**keys).read_options
        check_encoding(options.encoding)
        check_table_settings([Path(file)], options)
    if file and trained.head.name in ("embed", "fill-mask") and not is_beir(file):
        return partial(_report_outputs, _unlabelled(trained, file, keys), trained.encoder)
    if scorer := _scorer(trained, file, keys) if file else _validation_scorer(trained):
        return partial(_report_scores, scorer, trained.encoder)
    return lambda graph: notice("The cost of int8 is not measured, as no rows are at hand. Name some with --file.")
