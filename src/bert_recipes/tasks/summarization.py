"""`task: summarization`: an encoder-decoder such as T5 or BART writes a summary of a text.

A sequence in a batch is the text and then its summary, as segment 1. The summary's tokens are the targets.
"""

import copy
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import PretrainedConfig, PreTrainedModel

from bert_recipes.checkpoints.sources import FORCED_TOKENS
from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.console import notice
from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.huggingface_config import longest_input
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.lexical import leads
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.passages import UNSPACED
from bert_recipes.evaluation.scorer import Comparison, Means, TaskScorer, overlap_f1
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.inference.running import Progress, padded, padded_inputs, scoring, token_count
from bert_recipes.inference.task_settings import SUMMARY_LENGTH, generation_settings, summary_settings
from bert_recipes.inference.torch_runtime import TorchRuntime
from bert_recipes.labelled.columns import DefaultColumns
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Sheet, text_of
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.options import Count, Length
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan
from bert_recipes.training.start import Start

if TYPE_CHECKING:
    from torchmetrics import Metric


SUMMARIES = DefaultColumns(
    texts=("text", "article", "document", "dialogue", "content", "source", "input"),
    labels=("summary", "highlights", "abstract", "target", "output", "headline", "title"),
    joins_lists=True,
)
ROUGE = ("rouge1", "rouge2", "rougeL")


def _generated(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    own = copy.deepcopy(model.generation_config)
    return model.generate(**inputs, generation_config=own, **generation_settings(model.config))


def _written(tokenizer: Tokenizer, ids: Tensor) -> str:
    known = [token for token in ids.tolist() if token < tokenizer.size]  # T5's table has rows beyond its tokens.
    return tokenizer.pretrained.decode(known, skip_special_tokens=True).strip()


def _rouge_words(text: str) -> list[str]:
    """Splits a text of any script, where the usual ROUGE keeps only ASCII. One without spaces goes letter by letter."""
    kept = (
        f" {letter} " if UNSPACED.match(letter) else letter if unicodedata.category(letter)[0] in "LMN" else " "
        for letter in unicodedata.normalize("NFC", text).lower()
    )
    return "".join(kept).split()


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = lengths.copy()
        for place, other in enumerate(second):
            lengths[place + 1] = above[place] + 1 if word == other else max(above[place + 1], lengths[place])
    return lengths[-1]


def rouge_scores(predicted: str, reference: str) -> tuple[float, float, float]:
    """Returns the F1 of words, of pairs of words, and of the longest common subsequence, without stemming."""
    ours, right = _rouge_words(predicted), _rouge_words(reference)
    of_pairs = overlap_f1([*itertools.pairwise(ours)], [*itertools.pairwise(right)])
    common = _longest_common_subsequence(ours, right)
    return overlap_f1(ours, right), of_pairs, 2 * common / (len(ours) + len(right)) if common else 0.0


def _summaries(encoder: Encoder, tokenizer: Tokenizer, texts: Sequence[NDArray[Any]]) -> list[str]:
    """Writes a summary of each row of token ids."""
    return [_written(tokenizer, ids) for ids in _generated(encoder.model, padded_inputs(encoder, texts))]


@dataclass
class SummaryScorer(TaskScorer):
    """A prediction is the three ROUGE scores of the summary that the model writes."""

    tokenizer: Tokenizer
    texts: Sequence[Encoded]
    references: Sequence[str]

    def __post_init__(self) -> None:
        self.metric_names = ROUGE
        self.prediction_count = len(self.texts)
        self.counts = {"samples": len(self.texts)}

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        with scoring(encoder, token_count(self.texts), progress) as runner:
            written = runner.run(
                self.texts, lambda rows: _summaries(encoder, self.tokenizer, [row.ids for row in rows])
            )
            return np.array([*map(rouge_scores, written, self.references)])

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Means:
        return Means(dict(zip(ROUGE, predictions[seen].T, strict=True)), np.flatnonzero(seen))


def _sides(batch: Batch) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Returns each sequence's text, and its summary."""
    ends = np.cumsum(batch.lengths)[:-1]
    pairs = [*zip(np.split(batch.input_ids, ends), np.split(batch.labels != IGNORED_LABEL, ends), strict=True)]
    return [ids[~is_summary] for ids, is_summary in pairs], [ids[is_summary] for ids, is_summary in pairs]


class _TextsAndSummaries(Examples):
    def worst_case(self, rows: int) -> Batch:
        """Texts and summaries are padded apart, so the longest of each may meet in one microbatch."""
        text = max((row.ids[: row.second_from] for row in self._sequences), key=len)
        summary = max((row.ids[row.second_from :] for row in self._sequences), key=len)
        return Examples([_joined(text, summary)], self._answers).batch(Request([0] * rows, 0, 0))


def _joined(text: NDArray[Any], summary: NDArray[Any]) -> Encoded:
    return Encoded(np.concatenate([text, summary]), len(text), range(len(text), len(text) + len(summary)))


class SummaryObjective(Objective):
    """The cross-entropy of the summary's tokens. A target's label is an index into `owners`, which gives its row."""

    def __init__(
        self,
        encoder: Encoder,
        tokenizer: Tokenizer,
        owners: NDArray[np.int64],
        references: Sequence[str],
        metrics: "Mapping[str, Metric]",
    ) -> None:
        super().__init__(encoder)
        self._tokenizer = tokenizer
        self._owners = owners
        self._references = references
        self._metrics = metrics

    def probe_batch(self, length: int) -> Batch:
        labels = np.full(length, IGNORED_LABEL)
        labels[-1] = 0
        return Batch(np.full(length, 1), labels, [length])

    def loss(self, batch: Batch) -> Tensor:
        # A rank that the last batch did not reach must still join in the gradient sum.
        texts, summaries = _sides(batch if batch.lengths else self.probe_batch(2))
        labels = padded(summaries, IGNORED_LABEL).to(self.encoder.device)
        shifted = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        logits = self.model(**padded_inputs(self.encoder, texts), decoder_input_ids=shifted, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()) * bool(batch.lengths)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        rows = [*dict.fromkeys(self._owners[batch.targets].tolist())]
        written = _summaries(self.encoder, self._tokenizer, _sides(batch)[0]) if rows else []
        scores = [rouge_scores(text, self._references[row]) for text, row in zip(written, rows, strict=True)]
        loss = self.loss(batch) * batch.target_count
        return {"loss": loss, "predictions": torch.tensor(scores), "targets": torch.tensor(rows)}

    def metrics(self) -> "dict[str, Metric]":
        return {**self._metrics}


class Summarizer(Predictor):
    """Gives each text its `summary_text`."""

    task = "summarize"
    headers = ("summary",)
    columns = SUMMARIES

    runtime: TorchRuntime

    def forward(self, rows: Sequence[Encoded]) -> Tensor:
        """It runs in fp32, since an overflow of fp16 would not show in the ids."""
        with torch.inference_mode():
            return _generated(self.runtime.trained.model, self.runtime.inputs(rows))

    def _encoded(self, texts: Sequence[Text]) -> Iterable[Encoded]:
        prefix = summary_settings(self.runtime.trained.model.config)["prefix"]
        return super()._encoded([(prefix + text,) for (text,) in texts])

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        return self.run(self.encode(texts), lambda ids, row: {"summary_text": _written(self.tokenizer, ids)})

    def rows(self, result: Any) -> list[list[Any]]:
        return [[result["summary_text"]]]


@dataclass(eq=False)
class Summarization(Finetuning):
    max_summary_len: Length = SUMMARY_LENGTH  # In tokens.
    beams: Count = 1
    prefix: str | None = None  # It goes before each text. Unset, it is the model's own, such as T5's "summarize: ".

    keys = LabelledRecipe
    head = "summarize"
    predictor = Summarizer
    columns = SUMMARIES
    default_metric = "rougeL"

    def check_data_options(self, options: LabelledOptions) -> None:
        options.refuse_classes("summarization")
        if options.text_pair_column or isinstance(options.label_column, list):
            raise UserError("Summarization reads two columns. Name them with text_column and label_column alone.")

    def tokenizer(self, start: Start) -> Tokenizer:
        if not (start.checkpoint and start.checkpoint.is_encoder_decoder):
            raise UserError("Summarization needs an encoder-decoder. Pass one, such as load_path=google-t5/t5-small.")
        return super().tokenizer(start)

    def _read(self, sheet: Sheet, tokenizer: Tokenizer, length: int, config: PretrainedConfig) -> SummaryScorer:
        references = [text_of(row.labels[0], row.where) for row in sheet.rows]
        if "" in references:
            raise UserError(f"{sheet.rows[references.index('')].where} has no summary. Add it, or remove the row.")
        prefix = summary_settings(config)["prefix"]
        texts = [*encode_texts(tokenizer, [[prefix + text_of(row.texts[0], row.where)] for row in sheet.rows], length)]
        if cut := sum(text.is_cut for text in texts):
            notice(f"{cut:,} of the {len(texts):,} texts of {sheet.name} are cut to max_seq_len={length} tokens.")
        return SummaryScorer(tokenizer, texts, references)

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> SummaryScorer:
        return self._read(self.sheet_to_score(file, options), tokenizer, length, config)

    def _set_generation(self, config: PretrainedConfig) -> None:
        """A published model's own settings, such as a least length of 56 tokens, suit the data that it was made for."""
        if (limit := longest_input(config)) and self.max_summary_len >= limit:
            raise UserError(f"task.max_summary_len must be below {limit}, where the position table ends. Lower it.")
        published = summary_settings(config)
        settings = {
            **{name: published[name] for name in FORCED_TOKENS if name in published},
            "prefix": published["prefix"] if self.prefix is None else self.prefix,
            "max_length": self.max_summary_len + 1,  # The decoder's first token counts.
            "min_length": 0,
            "num_beams": self.beams,
            "length_penalty": 1.0,
            "no_repeat_ngram_size": 0,
            "repetition_penalty": 1.0,
            "early_stopping": False,
        }
        config.task_specific_params = {"summarization": settings}
        self.describe_model(config, {"summarizes": True})

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        self._set_generation(config)
        files = [self._read(sheet, tokenizer, self.recipe.max_seq_len, config) for sheet in self.load_sheets()]
        self._references = [reference for file in files for reference in file.references]
        summaries = [*encode_texts(tokenizer, [[text] for text in self._references], self.max_summary_len)]
        if cut := sum(summary.is_cut for summary in summaries):
            notice(f"{cut:,} summaries are cut to task.max_summary_len={self.max_summary_len} tokens.")
        texts = [text for file in files for text in file.texts]
        sequences = [_joined(text.ids, summary.ids) for text, summary in zip(texts, summaries, strict=True)]
        self._owners = np.repeat(np.arange(len(summaries)), [len(summary.ids) for summary in summaries])

        count = len(files[0].texts)
        show_first(tokenizer, sequences[0].ids)
        train = _TextsAndSummaries(sequences[:count], self._owners, 0, self.recipe.seed)
        evaluation = _TextsAndSummaries(sequences[count:], self._owners, train.end)
        return self.feeds(start, train, evaluation, files[1:], count, (len(ROUGE),))

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        if not isinstance(scorer, SummaryScorer):
            return {}
        starts = leads([text_of(cells[0], "") for cells in texts], scorer.references)
        return {
            "lead": scorer.compare(np.array([*map(rouge_scores, starts, scorer.references)]), np.ones(len(texts), bool))
        }

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        return SummaryObjective(encoder, plan.tokenizer, self._owners, self._references, self.metrics)
