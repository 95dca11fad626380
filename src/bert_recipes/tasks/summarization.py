"""`task: summarization`: an encoder-decoder such as T5 or BART writes a summary of a text.

A sequence in a batch is the text and then its summary, as segment 1. The summary's tokens are the targets.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PretrainedConfig, PreTrainedModel

from bert_recipes.checkpoints.sources import FORCED_TOKENS
from bert_recipes.config.schema import Count, Length
from bert_recipes.console import notice
from bert_recipes.data.batch import Batch, Request
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded, encode_texts
from bert_recipes.encoders.huggingface_config import longest_input
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate, proportion
from bert_recipes.evaluation.overlap import ROUGE, rouge_scores
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.labelled.cells import text_of
from bert_recipes.labelled.columns import Usual
from bert_recipes.labelled.load import load_sheets
from bert_recipes.labelled.rows import Sheet
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tasks.tables import FromTables
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start
from bert_recipes.training.task import Feed, check_best_metric

if TYPE_CHECKING:
    from torchmetrics import Metric

    from bert_recipes.training.setup import Setup

SUMMARIES = Usual(
    texts=("text", "article", "document", "dialogue", "content", "source", "input"),
    labels=("summary", "highlights", "abstract", "target", "output", "headline", "title"),
)
_USUAL_LENGTH = 128


def _settings(config: PretrainedConfig) -> dict[str, Any]:
    """Returns the prefix and the settings of generation, from where the pipeline of transformers reads them."""
    stated = (getattr(config, "task_specific_params", None) or {}).get("summarization", {})
    return {"prefix": getattr(config, "prefix", None) or "", "max_length": _USUAL_LENGTH, **stated}


def _padded(rows: Sequence[NDArray[Any]], padding: int, device: torch.device) -> Tensor:
    return pad_sequence([*map(torch.from_numpy, rows)], batch_first=True, padding_value=padding).long().to(device)


def _inputs(encoder: Encoder, texts: Sequence[NDArray[Any]]) -> dict[str, Tensor]:
    masks = [np.ones_like(ids) for ids in texts]
    return {
        "input_ids": _padded(texts, encoder.pad_id, encoder.device),
        "attention_mask": _padded(masks, 0, encoder.device),
    }


def _generated(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    settings = {name: value for name, value in _settings(model.config).items() if name != "prefix"}
    return model.generate(**inputs, generation_config=copy.deepcopy(model.generation_config), **settings)


def _written(tokenizer: Tokenizer, ids: Tensor) -> str:
    known = [token for token in ids.tolist() if token < tokenizer.size]  # T5's table has rows beyond its tokens.
    return tokenizer.pretrained.decode(known, skip_special_tokens=True).strip()


def _sides(batch: Batch) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Returns each sequence's text, and its summary."""
    ends = np.cumsum(batch.lengths)[:-1]
    pairs = [*zip(np.split(batch.input_ids, ends), np.split(batch.labels != IGNORED_LABEL, ends), strict=True)]
    return [ids[~is_summary] for ids, is_summary in pairs], [ids[is_summary] for ids, is_summary in pairs]


class _TextsAndSummaries(Examples):
    def worst_case(self, rows: int) -> Batch:
        """Texts and summaries are padded apart, so the longest of each may meet in one microbatch."""
        text = max((own.ids[: own.second_from] for own in self._sequences), key=len)
        summary = max((own.ids[own.second_from :] for own in self._sequences), key=len)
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
        metrics: "dict[str, Metric]",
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
        labels = _padded(summaries, IGNORED_LABEL, self.encoder.device)
        shifted = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        logits = self.model(**_inputs(self.encoder, texts), decoder_input_ids=shifted, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()) * bool(batch.lengths)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        rows = [*dict.fromkeys(self._owners[batch.targets].tolist())]
        written = _generated(self.model, _inputs(self.encoder, _sides(batch)[0])) if rows else torch.empty(0)
        scores = [
            rouge_scores(_written(self._tokenizer, ids), self._references[row])
            for ids, row in zip(written, rows, strict=True)
        ]
        loss = self.loss(batch) * batch.target_count
        return {"loss": loss, "predictions": torch.tensor(scores), "targets": torch.tensor(rows)}

    def metrics(self) -> "dict[str, Metric]":
        return self._metrics


class Summarizer(Predictor):
    """Gives each text its `summary_text`."""

    task = "summarize"
    headers = ("summary",)
    columns = SUMMARIES
    allows_fp16 = False

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return _generated(self.trained.model, inputs)

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        prefix = _settings(self.trained.model.config)["prefix"]
        sequences = self.encode([(prefix + text,) for (text,) in texts])
        return self.run(sequences, lambda ids, row: {"summary_text": _written(self.tokenizer, ids)})

    def rows(self, result: Any) -> list[list[Any]]:
        return [[result["summary_text"]]]


@dataclass
class SummaryFile:
    tokenizer: Tokenizer
    texts: Sequence[Encoded]
    references: Sequence[str]

    def __post_init__(self) -> None:
        self.counts = {"samples": len(self.texts)}

    def judge(self, encoder: Encoder, progress: Progress | None = None) -> tuple[dict[str, Estimate], dict[str, Any]]:
        def write(batch: Batch) -> Tensor:
            texts = np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1])
            return _generated(encoder.model, _inputs(encoder, texts))

        queries = [Query(text.ids, (0,)) for text in self.texts]
        with evaluating(encoder):
            outputs = Runner(encoder, token_count(queries), progress).outputs(queries, write)
            written = [_written(self.tokenizer, torch.from_numpy(ids[0]).long()) for ids in outputs]
        table = np.array([*map(rouge_scores, written, self.references)])
        return {name: proportion(table[:, n], 1, range(len(table))) for n, name in enumerate(ROUGE)}, {}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        return self.judge(encoder, progress)[0]


def _mean_rouge(table: NDArray[Any], seen: NDArray[Any]) -> dict[str, float]:
    return dict(zip(ROUGE, table[seen].mean(0, dtype=float).tolist(), strict=True))


@dataclass(eq=False)
class Summarization(FromTables):
    max_summary_len: Length = _USUAL_LENGTH  # In tokens.
    beams: Count = 1
    prefix: str | None = None  # It goes before each text. Unset, it is the model's own, such as T5's "summarize: ".

    head = "summarize"
    predictor = Summarizer
    columns = SUMMARIES

    def check_recipe(self) -> None:
        super().check_recipe()
        if self.recipe.text_pair_column or isinstance(self.recipe.label_column, list):
            raise UserError("Summarization reads two columns. Name them with text_column and label_column alone.")

    def tokenizer(self, start: Start) -> Tokenizer:
        if not (start.checkpoint and start.checkpoint.is_encoder_decoder):
            raise UserError("Summarization needs an encoder-decoder. Pass one, such as load_path=google-t5/t5-small.")
        return super().tokenizer(start)

    def _read(self, sheet: Sheet, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[list[Encoded], list[str]]:
        references = [text_of(row.labels[0], row.where) for row in sheet.rows]
        if "" in references:
            raise UserError(f"{sheet.rows[references.index('')].where} has no summary. Add it, or remove the row.")
        prefix, length = _settings(config)["prefix"], self.recipe.max_seq_len
        texts = [*encode_texts(tokenizer, [[prefix + text_of(row.texts[0], row.where)] for row in sheet.rows], length)]
        if cut := sum(text.is_cut for text in texts):
            notice(f"{cut:,} of the {len(texts):,} texts of {sheet.name} are cut to max_seq_len={length} tokens.")
        return texts, references

    def file_scorer(self, file: str, tokenizer: Tokenizer, config: PretrainedConfig) -> SummaryFile:
        return SummaryFile(tokenizer, *self._read(self.sheet_to_score(file), tokenizer, config))

    def _set_generation(self, config: PretrainedConfig) -> None:
        """A published model's own settings, such as a least length of 56 tokens, suit the data that it was made for."""
        if (limit := longest_input(config)) and self.max_summary_len >= limit:
            raise UserError(f"task.max_summary_len must be below {limit}, where the position table ends. Lower it.")
        own = _settings(config)
        settings = {
            **{name: own[name] for name in FORCED_TOKENS if name in own},
            "prefix": own["prefix"] if self.prefix is None else self.prefix,
            "max_length": self.max_summary_len + 1,  # The decoder's first token counts.
            "min_length": 0,
            "num_beams": self.beams,
            "length_penalty": 1.0,
            "no_repeat_ngram_size": 0,
            "repetition_penalty": 1.0,
            "early_stopping": False,
        }
        config.task_specific_params = {"summarization": settings}
        self.describe_in(config, {"summarizes": True})

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        from bert_recipes.evaluation.gathered import gathered_metrics

        self._set_generation(config)
        sheets = [self._read(sheet, tokenizer, config) for sheet in load_sheets(self.data_options, usual=SUMMARIES)]
        self._references = [reference for _, references in sheets for reference in references]
        summaries = [*encode_texts(tokenizer, [[text] for text in self._references], self.max_summary_len)]
        if cut := sum(summary.is_cut for summary in summaries):
            notice(f"{cut:,} summaries are cut to task.max_summary_len={self.max_summary_len} tokens.")
        texts = [text for own, _ in sheets for text in own]
        sequences = [_joined(text.ids, summary.ids) for text, summary in zip(texts, summaries, strict=True)]
        self._owners = np.repeat(np.arange(len(summaries)), [len(summary.ids) for summary in summaries])

        count = len(sheets[0][0])
        self._metrics = gathered_metrics([(len(own), ROUGE, _mean_rouge) for own, _ in sheets[1:]], count, len(ROUGE))
        check_best_metric(self.best_metric, ["loss", *self._metrics])
        show_first(tokenizer, sequences[0].ids)
        train = _TextsAndSummaries(sequences[:count], self._owners, 0, self.recipe.seed)
        return self.feeds(start, train, _TextsAndSummaries(sequences[count:], self._owners, train.end))

    @property
    def best_metric(self) -> str:
        return self.recipe.best_metric or "rougeL"

    def objective(self, setup: "Setup", encoder: Encoder) -> Objective:
        return SummaryObjective(encoder, setup.tokenizer, self._owners, self._references, self._metrics)
