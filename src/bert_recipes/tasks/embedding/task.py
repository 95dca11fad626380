"""The embedding task: the steps from sheets to examples."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from transformers import PretrainedConfig

from bert_recipes.config.overrides import insists_on_length
from bert_recipes.console import notice, say
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Role
from bert_recipes.encoders import sentence
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.errors import UserError
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.options import Count, Positive
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.collapse import collapse_warning
from bert_recipes.tasks.embedding.loss import InBatchNegatives
from bert_recipes.tasks.embedding.metrics import EmbeddingScorer, RetrievalScorer, SimilarityScorer
from bert_recipes.tasks.embedding.predictor import Embedder
from bert_recipes.tasks.search.data import Example, Retrieval
from bert_recipes.tasks.search.documents import inverse_cloze
from bert_recipes.tasks.search.task import Evaluation, Groups, SearchTask
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan, Scores
from bert_recipes.training.start import Start


def _with_roles(example: Example) -> list[tuple[str, Role | None]]:
    return [(example.query, "query"), *((text, "document") for text in (example.positive, *example.negatives))]


@dataclass(eq=False)
class Embedding(SearchTask):
    pooling: Literal["mean", "cls", "max"] | None = None  # Unset, it is that of the source's folder, or else `mean`.
    scale: Positive = 20.0  # The factor on the cosines, which is 1 over the temperature.
    query_prompt: str | None = None  # Unset, each is that of the source's folder.
    document_prompt: str | None = None
    matryoshka_dims: list[Count] | None = None  # The vectors' starts of these lengths are trained to work alone.

    head = "embed"
    predictor = Embedder

    def made_pair(self, passage: str, rng: random.Random) -> Example:
        return inverse_cloze(passage, rng)

    def _with_prompts(self, settings: sentence.Settings) -> sentence.Settings:
        """A source that has only a default prompt is trained with that in both roles."""
        own = SentenceHead(replace(settings, layers=[])).prepared
        of_source = (own.query, own.document) if own.query or own.document else (own.prompt, own.prompt)
        stated = self.query_prompt, self.document_prompt
        query, document = (usual if prompt is None else prompt for prompt, usual in zip(stated, of_source, strict=True))
        if query or document:
            say(f"prompts: {query!r} for queries, and {document!r} for documents")
        return settings if (query, document) == (own.query, own.document) else settings.with_prompts(query, document)

    def _new_head(self, start: Start) -> SentenceHead:
        """Returns the pooling and the dense layers. Those are random here, and are filled from the checkpoint later."""
        source = sentence_head_of(start.checkpoint) if start.checkpoint else None
        settings = replace(source.settings) if source else sentence.Settings(layers=[{}])
        if source and start.checkpoint:
            start.checkpoint.extras |= {f"{sentence.KEY}.{key}": value for key, value in source.state_dict().items()}
        if self.pooling and [self.pooling] != settings.pooling:
            if start.restarted or any(settings.layers):
                pooling = " and ".join(settings.pooling)
                raise UserError(f"The model's later layers were trained on {pooling} pooling. Leave out task.pooling.")
            settings.pooling = [self.pooling]
        settings.prompts = {**settings.prompts, "similarity_fn_name": "cosine"}
        return SentenceHead(self._with_prompts(settings))

    def _scorer(self, data: Evaluation, tokenizer: Tokenizer, length: int) -> EmbeddingScorer:
        if isinstance(data, Retrieval):
            return RetrievalScorer(data, tokenizer, length, self.scale)
        return SimilarityScorer(data, tokenizer, length)

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> EmbeddingScorer:
        scorer = self._scorer(self.data_to_score(file, options), tokenizer, length)
        scorer.reported_as = file
        return scorer

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        recipe = self.recipe
        examples, evaluations = self.read_data()
        if recipe.global_train_batch_size == 1 and not any(example.negatives for example in examples):
            raise UserError("With global_train_batch_size=1, a pair has no negatives. Raise it.")
        self._head = self._new_head(start)
        source_length = sentence.stated_length(start.checkpoint) if start.checkpoint else None
        if source_length not in (None, recipe.max_seq_len) and not insists_on_length(recipe):
            notice(
                f"The source takes {source_length} tokens, and this model will take max_seq_len={recipe.max_seq_len}."
            )
        self.describe_model(config, {"sentence": self._head.stored()})
        width = self._head.width(config.hidden_size)
        if max(self.matryoshka_dims or [0]) > width:
            raise UserError(f"task.matryoshka_dims goes beyond the vectors' {width} dimensions. Give smaller ones.")
        self._widths = sorted({*(self.matryoshka_dims or ()), width})
        groups = [*map(_with_roles, examples)]
        texts = [*itertools.chain(*groups, *(data.with_roles for data in evaluations))]
        distinct = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        encoded = self._head.prepared.encode(tokenizer, [*distinct], recipe.max_seq_len)
        if cut := sum(sequence.is_cut for sequence in encoded):
            notice(f"{cut:,} of the {len(encoded):,} texts are cut to max_seq_len={recipe.max_seq_len} tokens.")
        sequences = [encoded[distinct[text]] for text in texts]

        # Texts that the model cannot tell apart are copies, also if they differ in case or beyond the cut.
        by_tokens: dict[bytes, int] = {}
        self._copies = np.array([by_tokens.setdefault(text.ids.tobytes(), len(by_tokens)) for text in sequences])
        *starts, count = itertools.accumulate(map(len, groups), initial=0)
        self._is_query = np.isin(np.arange(len(texts)), starts)
        show_first(tokenizer, sequences[0].ids)
        train = Groups(sequences[:count], [*map(len, groups)], recipe.seed)
        judged = [data.gains if isinstance(data, Retrieval) else data.scores for data in evaluations]
        evaluation = Examples(sequences[count:], self._copies, count, meaning=(judged,))
        scorers = [self._scorer(data, tokenizer, recipe.max_seq_len) for data in evaluations]
        scorers[0].training_only = ("loss", COLLAPSED)
        return self.feeds(start, train, evaluation, scorers, count, (width,))

    def warnings(self, best: Scores) -> Sequence[str]:
        return [*([collapse_warning("gives one vector")] if best.get(COLLAPSED) else ()), *super().warnings(best)]

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        head = SentenceHead(self._head.settings)  # It is built again here, where the run's seed has been set.
        self.rankings.write(plan)
        return InBatchNegatives(encoder, head, self._is_query, self._copies, self.scale, self.metrics, self._widths)
