"""What all tasks that train on masked shards share: their tokenizer, their data and their stages."""

from typing import TYPE_CHECKING, ClassVar

from transformers import PretrainedConfig

from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.config.mixing import evaluation_data, training_data, weighting
from bert_recipes.config.overrides import insists_on_causal_stage
from bert_recipes.config.schema import PretrainingRecipe
from bert_recipes.console import notice, say
from bert_recipes.data.batch import AssumedCorpus, Curriculum
from bert_recipes.data.options import Dataset, Weighting
from bert_recipes.encoders.huggingface import NEW_WEIGHTS
from bert_recipes.encoders.interface import Encoder, HeadName
from bert_recipes.encoders.loading import head_of
from bert_recipes.errors import UserError
from bert_recipes.options import DEFAULT_TOKENIZER
from bert_recipes.paths import DataAbsent
from bert_recipes.tasks.counted_start import embedding_seconds, start_decoder_bias, start_embeddings, start_new_head
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.model_config import stated_tokenizer
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan, ScheduledProbe, Task
from bert_recipes.training.start import Start, changed_keys
from bert_recipes.training.timeline import Timeline

if TYPE_CHECKING:
    from bert_recipes.data.dataset import MaskedDataset

_EVAL_MASK_SEED = 0  # It is not the recipe's seed, so that all runs are scored on the same masks.


class Pretraining(Task):
    """A batch's targets are its masked positions, and their labels are the tokens that were there."""

    keys = PretrainingRecipe
    head: ClassVar[HeadName] = "fill-mask"
    evaluates_loaded_weights = True
    loss_level_keys = (
        "task",
        "causal_until",
        "max_duration",  # It moves the masking rate, and may raise the learning rate.
        "final_mlm_probability",
        "mlm_span_length",
        "sampled_softmax_until",
        "sentence_loss",
        "train_loader.dataset.mlm_probability",
        "train_loader.dataset.whole_word_masking",
    )

    recipe: PretrainingRecipe
    _is_data_assumed = False
    _training_data: "MaskedDataset | None" = None

    def tokenizer(self, start: Start) -> Tokenizer:
        from bert_recipes.data.locate import Corpus

        sources = [] if self._is_data_assumed else training_data(self.recipe).sources
        stored = filter(None, (Corpus(source).tokenizer() for source in sources))
        return stated_tokenizer(self.recipe, start) or next(stored, None) or Tokenizer(DEFAULT_TOKENIZER)

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        from bert_recipes.data.dataset import MaskedDataset
        from bert_recipes.data.locate import with_validation_splits

        recipe = self.recipe
        if self._is_data_assumed:
            return Feed(self._assumed_corpus(start, tokenizer), recipe.train_loader), None

        def opened(label: str, data: Dataset, mask_seed: int, span_length: float, mix: Weighting) -> MaskedDataset:
            retry_seconds = float(recipe.store_timeout.value)
            dataset = MaskedDataset(data, tokenizer, mask_seed, retry_seconds, span_length, mix)
            dataset.describe(label)
            if not start.resumed:
                dataset.check_unknown_tokens()
            if recipe.sentence_loss:
                dataset.add_sentence_labels(recipe.sentence_loss, mask_seed)
            if label == "train" and dataset.has_segments and getattr(config, "type_vocab_size", 0) < 2:
                kind = config.model_type
                notice(f"The shards have segment ids, which this {kind} model has no place for. They are unused.")
            return dataset

        span_length = recipe.mlm_span_length or 1
        self._training_data = opened("train", training_data(recipe), recipe.seed, span_length, weighting(recipe))
        train = Feed(self._training_data, recipe.train_loader)
        if not (recipe.eval_loader and (held_out := evaluation_data(recipe))):
            return train, None
        held_out = with_validation_splits(held_out, recipe.eval_loader.dataset)
        return train, Feed(opened("eval", held_out, _EVAL_MASK_SEED, 1, Weighting()), recipe.eval_loader)

    def _causal_steps(self, start: Start, timeline: Timeline) -> int:
        """A run that has left its causal stage does not go back to it when it is made longer."""
        recipe, resumed = self.recipe, start.resumed
        if not (recipe.causal_until and recipe.causal_until.value):
            return 0
        if resumed and resumed.record:
            if recipe.cooldown:
                return min(resumed.record.causal_steps, timeline.start.step)
            is_over = timeline.start.step >= resumed.record.causal_steps
            if is_over and "causal_until" not in changed_keys(recipe, resumed):
                return resumed.record.causal_steps
        if start.checkpoint and not resumed and not insists_on_causal_stage(recipe):
            say("causal stage: none, as the weights are trained already. To have one, pass causal_until yourself.")
            return 0
        steps = timeline.first_step_at(recipe.causal_until)
        if steps >= timeline.total_steps and recipe.causal_until.unit != "dur":
            raise UserError(f"causal_until={recipe.causal_until} leaves no step for masked-LM. Lower it.")
        return min(steps, timeline.total_steps - 1)

    def _sampled_softmax_steps(self, start: Start, timeline: Timeline) -> int:
        until = self.recipe.sampled_softmax_until
        if not (until and until.value):
            return 0
        if self.recipe.device == "tpu":
            notice("sampled_softmax_until has no effect on a TPU, whose shapes are fixed. All tokens are scored.")
            return 0
        from bert_recipes.training.rescheduling import cooldown_of

        steps = timeline.first_step_at(until)
        if cooldown := cooldown_of(self.recipe, start):  # Its second half scores all tokens.
            return min(steps, cooldown[len(cooldown) // 2] - 1)
        return steps

    def curriculum(self, start: Start, timeline: Timeline) -> Curriculum:
        recipe = self.recipe
        first_rate = recipe.train_loader.dataset.mlm_probability or recipe.mlm_probability
        rates = (first_rate, recipe.final_mlm_probability) if recipe.final_mlm_probability else None
        causal_steps = self._causal_steps(start, timeline)
        curriculum = Curriculum(timeline.total_steps, causal_steps, rates, self._sampled_softmax_steps(start, timeline))
        if data := self._training_data:  # The microbatch must suit the step with the most targets.
            data.mask_rate = max(rates or [first_rate])
            data.has_causal_stage = timeline.start.step < curriculum.causal_steps
        return curriculum

    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        if source := plan.start.checkpoint:
            may_lack_head = plan.start.mode == "weights" and head_of(source).name != self.head
            start_new_head(plan, encoder, load_weights(encoder.model, source, plan.tokenizer.size, may_lack_head))
        elif self.recipe.model.use_pretrained:
            start_new_head(plan, encoder, vars(encoder.model)[NEW_WEIGHTS])
        else:
            if self.recipe.unigram_bias:
                start_decoder_bias(plan, encoder)
            if self.recipe.cooccurrence_embeddings:
                start_embeddings(plan, encoder)
        encoder.pin_memory = self.recipe.train_loader.pin_memory
        encoder.prepare_masked_lm(self.recipe, plan.tokenizer)

    def start_seconds(self, plan: Plan, encoder: Encoder) -> float:
        is_random = not (plan.start.checkpoint or self.recipe.model.use_pretrained)
        return embedding_seconds(plan, encoder) if is_random and self.recipe.cooccurrence_embeddings else 0.0

    def check_objective(self, objective: Objective) -> None:
        if self.recipe.sentence_loss and not hasattr(objective, "sentence_head"):
            raise UserError(f"sentence_loss would have no effect on {type(objective).__name__}. Leave it out.")

    def probes(self, plan: Plan) -> list[ScheduledProbe]:
        from bert_recipes.tasks.probes import pretraining_probes

        return [] if self._is_data_assumed else pretraining_probes(plan)

    def assume_absent_data(self) -> None:
        from bert_recipes.data.locate import Corpus

        sources = training_data(self.recipe).sources
        absent = []
        for source in sources:
            try:
                Corpus(source)
            except DataAbsent as error:
                absent.append(error)
        if len(absent) < len(sources):  # Where only some are missing, that is more likely a slip.
            return
        if "ep" in self.recipe.duration_units:
            raise UserError(f"{absent[0]} A duration in ep cannot be planned without it.")
        notice(f"The data is not here, so it is NOT CHECKED. {absent[0]}")
        self._is_data_assumed = True

    def _assumed_corpus(self, start: Start, tokenizer: Tokenizer) -> AssumedCorpus:
        record = start.resumed.record if start.resumed else None
        rate = self.recipe.train_loader.dataset.mlm_probability or self.recipe.mlm_probability
        return AssumedCorpus(
            self.recipe.training_length, rate, tokenizer.mask_id, record.data_fingerprint if record else ""
        )
