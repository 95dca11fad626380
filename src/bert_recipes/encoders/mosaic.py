"""MosaicBERT as an `Encoder`. Tokens stay flat, and the last block's tail and the head run on the targets alone.

This is the only module outside `model/` that uses the model's private methods.
"""

import contextlib
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from bert_recipes import model as mosaic
from bert_recipes.console import notice
from bert_recipes.data.batch import Batch
from bert_recipes.encoders import modernbert
from bert_recipes.encoders.interface import HEADS, ROWS_OF_LOGITS, Choice, Encoder, Head, Settings, gather_in_rows
from bert_recipes.encoders.options import ModelRecipe
from bert_recipes.errors import UserError
from bert_recipes.model import MosaicBertConfig
from bert_recipes.model.attention import QKV
from bert_recipes.model.backends import Workload, verified_backend
from bert_recipes.model.blocks import PLAIN_PARTS
from bert_recipes.model.configuration import padded_vocab_size
from bert_recipes.tokenization.files import class_name
from bert_recipes.tokenization.tokenizer import Tokenizer

CONFIGURATION = "configuration_mosaic_bert"
MODELING = "modeling_mosaic_bert"
# The modules of `model/`. Each needs only earlier ones.
_MODULES = ("attention", "cpu", "backends", "positions", "blocks", "modeling", "heads")

# These describe where a config was stored, or a setting that the recipe has a key of its own for.
_NOT_OF_THE_MODEL = ("auto_map", "_name_or_path", "attention_backend", "gradient_checkpointing", "tokenizer_class")
_SHAPING_OPTIONS = ("pre_norm", "use_bias", "input_mixing", "neighbour_mixing", "classifier_transform")


def model_code() -> dict[str, str]:
    """Returns the source of `bert_recipes.model` as the two files that an export carries.

    The modules are joined, since transformers copies only what the main file imports directly.
    """
    folder = Path(mosaic.__file__).parent
    parts = [(folder / f"{name}.py").read_text("utf-8") for name in _MODULES]
    joined = "\n\n".join(re.sub(r"^from \.\w+ import (\([^)]*\)|.*)\n", "", part, flags=re.MULTILINE) for part in parts)
    opening = '"""MosaicBERT: the modules of bert_recipes.model, joined."""\n\n'
    return {
        f"{CONFIGURATION}.py": (folder / "configuration.py").read_text("utf-8"),
        f"{MODELING}.py": f"{opening}from .{CONFIGURATION} import MosaicBertConfig\n\n{joined}",
    }


def _class_for(head: Head) -> type[PreTrainedModel]:
    return getattr(mosaic, f"MosaicBert{head.suffix or 'Model'}")


class MosaicEncoder(Encoder):
    kind = "mosaic_bert"
    pads_batches = False
    can_compile = True
    shapeless_settings = ("rope_theta", "local_rope_theta", "alibi_slopes", "layer_windows", "classifier_pooling")

    @classmethod
    def completed(cls, settings: Settings) -> Settings:
        """Another architecture's config gives its sizes alone, even where one of its keys is named like an option."""
        defaults = {name: getattr(MosaicBertConfig(), name) for name in (*_SHAPING_OPTIONS, *cls.shapeless_settings)}
        return {**defaults, **settings} if settings.get("model_type") == cls.kind else {**settings, **defaults}

    @classmethod
    def training_config(
        cls, recipe: ModelRecipe, settings: Settings, stated: Settings, tokenizer: Tokenizer
    ) -> PretrainedConfig:
        if settings.get("hidden_act", "gelu") != "gelu":
            notice("hidden_act applies to the masked-LM head only: as in the original, the blocks gate with GELU.")
        kept = {name: value for name, value in settings.items() if name not in _NOT_OF_THE_MODEL}
        try:
            return cls.stored_config({**kept, "vocab_size": padded_vocab_size(kept["vocab_size"])}, tokenizer)
        except ValueError as error:
            raise UserError(f"{error} Change model.model_config.") from None

    @classmethod
    def stored_config(cls, settings: Settings, tokenizer: Tokenizer | None) -> PretrainedConfig:
        return MosaicBertConfig(**{**settings, **({"real_vocab_size": tokenizer.size} if tokenizer else {})})

    @classmethod
    def choose_attention(
        cls, recipe: ModelRecipe, config: PretrainedConfig, device: torch.device, dtype: torch.dtype
    ) -> Choice:
        work = Workload.of(config, device, dtype, training=True)
        try:
            backend, reason = verified_backend(recipe.model.attention_backend, work, notice)
        except ValueError as error:
            raise UserError(f"{error} Try another model.attention_backend, or auto.") from None
        if backend == "flex" and device.type == "cpu" and recipe.device_train_microbatch_size == "auto":
            raise UserError(
                "On a CPU, flex serves only for tests, and its memory use cannot be foreseen. "
                "Pass model.attention_backend=auto, or a small device_train_microbatch_size."
            )
        config.attention_backend = backend
        return backend, reason

    @classmethod
    def choose_plain_attention(cls, recipe: ModelRecipe, config: PretrainedConfig) -> Choice:
        config.attention_backend = "sdpa"
        return "sdpa", "on the padded grid, whose shape is fixed"

    @classmethod
    def check_attention_elsewhere(
        cls, recipe: ModelRecipe, config: PretrainedConfig, has_bf16: bool, dtype: torch.dtype
    ) -> None:
        backend = recipe.model.attention_backend
        if backend in ("varlen", "flash", "flex") and not has_bf16:
            raise UserError(f"model.attention_backend={backend} needs an Ampere or newer GPU. Use auto.")
        if backend in ("varlen", "flash") and dtype == torch.float32:
            raise UserError(f"model.attention_backend={backend} needs fp16 or bf16. Use auto, or another precision.")
        if backend in ("varlen", "flex") and config.attention_probs_dropout_prob:
            raise UserError(f"model.attention_backend={backend} has no attention dropout. Use auto.")
        if backend == "varlen" and config.has_alibi:
            raise UserError("model.attention_backend=varlen has no ALiBi, which this model has. Use auto.")

    @classmethod
    def new_model(
        cls, recipe: ModelRecipe, config: PretrainedConfig, head: Head, pretrained: bool, precision: str
    ) -> PreTrainedModel:
        return _class_for(head)(config)

    @classmethod
    def model_to_fill(cls, config: PretrainedConfig, head: Head, surgery: dict[str, Any]) -> PreTrainedModel:
        return _class_for(head)(config)

    @property
    def layer_kinds(self) -> list[Hashable]:
        return [self.config.window_of(layer) for layer in range(self.config.num_hidden_layers)]

    def set_compiled(self, enabled: bool) -> None:
        self.model._compile_blocks(enabled)

    def block_parameters(self) -> list[nn.Parameter]:
        return [*self.model.base_model.encoder.parameters()]

    @torch.no_grad()
    def largest_attention_logit(self, ids: NDArray[Any]) -> float:
        encoder = self.model.base_model.encoder
        places = torch.arange(len(ids), device=self.device)
        distances = (places - places[:, None]).abs()
        by_layer: list[Tensor] = []

        def opening(*arguments: Any) -> QKV:
            qkv = PLAIN_PARTS.opening(*arguments)
            q, k = (part[: len(ids)].transpose(0, 1) for part in qkv[:2])  # Each is (heads, tokens, size).
            is_hidden = distances > (self.config.window_of(len(by_layer)) or len(ids))
            by_layer.append((q @ k.mT).masked_fill(is_hidden, -torch.inf).max() / q.shape[2] ** 0.5)
            return qkv

        saved_parts, encoder.compiled_parts = encoder.compiled_parts, PLAIN_PARTS._replace(opening=opening)
        try:
            with self.dry_run(), torch.autocast(self.device.type, enabled=False):
                self.model._states_at(self.to_device(ids), [len(ids)], places[:1])
        finally:
            encoder.compiled_parts = saved_parts
        return float(torch.stack(by_layer).max())

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Switches to SDPA, since the run's attention kernel may need a GPU."""
        chosen = self.config.attention_backend
        self.config.attention_backend = "sdpa"
        try:
            yield
        finally:
            self.config.attention_backend = chosen

    def stock_model(self, tokenizer: Tokenizer | None) -> PreTrainedModel | None:
        return modernbert.stock_model(self.model, self.head, tokenizer)

    def drop_padding_rows(self) -> None:
        if (self.config.real_vocab_size or self.config.vocab_size) < self.config.vocab_size:
            with torch.random.fork_rng(devices=[]):
                self.model.resize_token_embeddings(self.config.real_vocab_size)

    def remote_code(self) -> dict[str, str]:
        return model_code()

    def export_settings(self, tokenizer: Tokenizer | None) -> Settings:
        classes = {"AutoConfig": f"{CONFIGURATION}.MosaicBertConfig"}
        for head in (head for head in HEADS.values() if head.name != "summarize"):
            classes[f"AutoModel{head.suffix}"] = f"{MODELING}.{_class_for(head).__name__}"
        settings: Settings = {"auto_map": classes}
        if tokenizer:  # Without this, `pipeline` loads no tokenizer for a type of model that it does not know.
            settings["tokenizer_class"] = class_name(tokenizer.pretrained)
        return settings

    def _states_at(self, batch: Batch, positions: NDArray[np.int64]) -> Tensor:
        ids = self.to_device(batch.input_ids)
        segments = None if batch.segments is None else self.to_device(batch.segments)
        return self.model._states_at(ids, batch.lengths, self.to_device(positions), segments, batch.is_causal)

    def states(self, batch: Batch) -> Tensor:
        batch = self.usable(batch)
        return self._states_at(batch, batch.positions)

    def _mean_states(self, batch: Batch) -> Tensor:
        """Returns the mean state of each sequence. The stand-in for an empty batch has no target, and gives no row."""
        batch = self.usable(batch)
        states = self._states_at(batch, np.arange(len(batch.input_ids))).float()
        # The sum goes over a padded grid, since `index_add_` on a GPU would sum in no fixed order.
        means = self.padded(states, batch.lengths).sum(1) / self.to_device(np.array(batch.lengths))[:, None]
        return means[: batch.target_count]

    def logits(self, batch: Batch) -> Tensor:
        is_averaged = self.head.is_per_sequence and self.config.classifier_pooling == "mean"
        return self.model._head(self._mean_states(batch) if is_averaged else self.states(batch))

    def _loss_of(self, states: Tensor, batch: Batch) -> Tensor:
        if batch.candidates is None:
            return self.model._head.loss(states, self.to_device(batch.targets))
        places = self.to_device(batch.candidates.places_of(batch.targets))
        ids, log_weights = self.to_device(batch.candidates.ids), self.to_device(batch.candidates.log_weights)
        return self.model._head.sampled_loss(states, places, ids, log_weights)

    def masked_lm_loss(self, batch: Batch) -> Tensor:
        return self._loss_of(self.states(batch), batch)

    def masked_lm_loss_and_first_states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        batch = self.usable(batch)
        states = self._states_at(batch, np.concatenate([batch.positions, batch.starts]))
        masked, firsts = states.split([batch.target_count, len(batch.lengths)])
        return self._loss_of(masked, batch), firsts

    def layer_states(self, batch: Batch) -> list[Tensor]:
        batch, base = self.usable(batch), self.model.base_model
        segments = None if batch.segments is None else self.to_device(batch.segments)
        x = base.embeddings(base.embeddings.word_embeddings(self.to_device(batch.input_ids)), segments)
        return base.encoder(x, batch.lengths, keep_all=True)[1:]

    def masked_lm_logits(self, batch: Batch) -> Iterator[Tensor]:
        return map(self.model._head, self.states(batch).split(ROWS_OF_LOGITS))

    def grid_logits(self, inputs: dict[str, Tensor], places: Tensor, is_causal: bool = False) -> Tensor:
        base = self.model.base_model
        x, layout = base._embed(inputs["input_ids"], inputs["attention_mask"], inputs.get("token_type_ids"), None)
        states = layout.restore(base.encoder(x, layout.rows, is_causal=is_causal)[-1])
        return self.model._head(gather_in_rows(states, places))
