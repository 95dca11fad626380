"""Any encoder of `transformers` as an `Encoder`. It is fine-tuned unpadded, or with as little padding as pays.

Composer's algorithms can change the layers of a stock BERT. Composer takes seconds to import, so it is put off.
"""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import CONFIG_MAPPING, PretrainedConfig, PreTrainedModel

from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.encoders import huggingface_config
from bert_recipes.encoders.interface import (
    ROWS_OF_LOGITS,
    Choice,
    Encoder,
    Head,
    Settings,
    adapt_to_cpu_bf16,
    gather_in_rows,
)
from bert_recipes.encoders.options import ModelRecipe
from bert_recipes.encoders.unpadded import can_run_unpadded, unpadded
from bert_recipes.encoders.versions import IN_FP32, IS_VERSION_5, LOCKED_STACK, for_this_release, in_common_keys
from bert_recipes.errors import UserError, first_line
from bert_recipes.options import to_plain
from bert_recipes.paths import path_or_hub_id
from bert_recipes.tokenization.tokenizer import Tokenizer

NEW_WEIGHTS = "_new_weights"  # A model from `model.use_pretrained` lists here the weights that its source lacks.
_TOKENS_A_PASS_COSTS = 64  # On a CPU, apart from its tokens: it reads all weights and writes all gradients.
_FEWEST_SLOTS_TO_UNPAD = 128  # A smaller batch has too little padding to repay more calls of the attention kernel.


def _check_positions(model: PreTrainedModel, has_alibi: bool) -> None:
    """Refuses the two kinds of position that transformers 5 no longer serves. It would ignore the second."""
    fix = f"It needs {LOCKED_STACK}. Or use model.name=mosaic_bert, which has ALiBi built in."
    if has_alibi:
        raise UserError(f"Composer's algorithms.alibi does not work under transformers 5. {fix}")
    kind = str(getattr(model.config, "position_embedding_type", None))
    if kind.startswith("relative_key") and not any("distance_embedding" in name for name in model.state_dict()):
        raise UserError(f"This model has position_embedding_type={kind}, which transformers 5 has dropped. {fix}")


def _apply_surgery(model: PreTrainedModel, algorithms: dict[str, Any]) -> None:
    """Applies `alibi` and `gated_linear_units`, where `algorithms` has their options."""
    alibi = algorithms.get("alibi")
    gated = algorithms.get("gated_linear_units")
    if IS_VERSION_5:
        _check_positions(model, bool(alibi))
    if alibi or gated:
        from composer import functional

        if alibi:
            functional.apply_alibi(model, alibi["max_sequence_length"])
        if gated:
            functional.apply_gated_linear_units(model, None, **gated)


def _apply_low_precision_layernorm(model: PreTrainedModel, precision: str) -> None:
    from composer import functional
    from composer.core import Precision

    functional.apply_low_precision_layernorm(model, Precision(precision))


def split_by_length(batch: Batch) -> list[Batch]:
    """Splits a batch wherever that saves a CPU more padding than another pass costs."""
    lengths = batch.lengths
    saved = [(lengths[0] - length) * (len(lengths) - row) for row, length in enumerate(lengths)]
    if max(saved) <= _TOKENS_A_PASS_COSTS:
        return [batch]
    row = saved.index(max(saved))
    return [*split_by_length(batch.rows(0, row)), *split_by_length(batch.rows(row, len(lengths)))]


def _gather_flat(states: Tensor, places: Tensor) -> Tensor:
    return rearrange(states, "rows length width -> (rows length) width").index_select(0, places)


def _load_pretrained(name: str, config: PretrainedConfig, head: Head, options: dict[str, Any]) -> PreTrainedModel:
    place = path_or_hub_id(name)
    try:
        model, report = head.auto_class.from_pretrained(place, config=config, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise UserError(f"The weights of {name} cannot be loaded: {first_line(error)}. Check the name.") from None
    missing = sorted(report["missing_keys"])
    if any(key.startswith(model.base_model_prefix + ".") for key in missing):
        raise UserError(f"{name} lacks encoder weights, such as {missing[0]}. For MosaicBERT, use load_path.")
    vars(model)[NEW_WEIGHTS] = missing
    return model


class HuggingFaceEncoder(Encoder):
    kind = "hf_bert"
    # These are ModernBERT's. transformers 5 keeps both thetas in `rope_parameters`.
    shapeless_settings = ("global_rope_theta", "local_rope_theta", "rope_parameters", "local_attention")

    sparse_head = False  # Whether the masked-LM head sees the targets alone.
    _training_width: int | None = None  # Under Composer's ALiBi, rows are cut into pieces of this length.

    @classmethod
    def completed(cls, settings: Settings) -> Settings:
        return {**settings, **in_common_keys(settings)}

    @classmethod
    def adapt_to_tokenizer(cls, settings: Settings, tokenizer: Tokenizer) -> None:
        huggingface_config.follow_tokenizer(settings, tokenizer)
        super().adapt_to_tokenizer(settings, tokenizer)

    @classmethod
    def training_config(
        cls, recipe: ModelRecipe, settings: Settings, stated: Settings, tokenizer: Tokenizer
    ) -> PretrainedConfig:
        return huggingface_config.checked_config(recipe, settings, stated)

    @classmethod
    def stored_config(cls, settings: Settings, tokenizer: Tokenizer | None) -> PretrainedConfig:
        settings = for_this_release(settings)
        if (kind := settings.pop("model_type", "bert")) not in CONFIG_MAPPING:
            raise ValueError(f"it is of type '{kind}', which transformers does not have built in")
        return CONFIG_MAPPING[kind](**settings)

    @classmethod
    def choose_attention(
        cls, recipe: ModelRecipe, config: PretrainedConfig, device: torch.device, dtype: torch.dtype
    ) -> Choice:
        return huggingface_config.attention_for(recipe, config)

    @classmethod
    def choose_plain_attention(cls, recipe: ModelRecipe, config: PretrainedConfig) -> Choice:
        return huggingface_config.attention_for(recipe, config)

    @classmethod
    def new_model(
        cls, recipe: ModelRecipe, config: PretrainedConfig, head: Head, pretrained: bool, precision: str
    ) -> PreTrainedModel:
        attention, _ = huggingface_config.attention_for(recipe, config)
        options = {"attn_implementation": attention, "trust_remote_code": False, **IN_FP32}
        if pretrained:
            model = _load_pretrained(str(recipe.model.pretrained_model_name), config, head, options)
        else:
            try:
                model = head.auto_class.from_config(config, **options)
            except (ValueError, KeyError, TypeError, ImportError, ZeroDivisionError, RuntimeError) as error:
                raise UserError(f"The model cannot be built: {first_line(error)}. Check model.model_config.") from None
        # Composer would apply these after the optimizer is built and the checkpoint is read, which is too late here.
        _apply_surgery(model, to_plain(recipe.algorithms))
        if recipe.algorithms.low_precision_layernorm and precision == "fp32":
            notice("algorithms.low_precision_layernorm has no effect: LayerNorm runs in fp32 on a CPU, and under fp32.")
        elif recipe.algorithms.low_precision_layernorm:
            _apply_low_precision_layernorm(model, precision)
        return model

    @classmethod
    def model_to_fill(cls, config: PretrainedConfig, head: Head, surgery: dict[str, Any]) -> PreTrainedModel:
        model = head.auto_class.from_config(config, attn_implementation="eager" if surgery else None, **IN_FP32)
        _apply_surgery(model, surgery)
        return model

    @property
    def pads_batches(self) -> bool:
        return self.head.name == "fill-mask" or not can_run_unpadded(self.model)

    @property
    def longest_input(self) -> int | None:
        return huggingface_config.longest_input(self.config)

    @property
    def layer_kinds(self) -> list[Hashable]:
        period = getattr(self.config, "global_attn_every_n_layers", 1)
        is_global = [layer % period == 0 for layer in range(self.config.num_hidden_layers)]
        return [*(getattr(self.config, "layer_types", None) or is_global)]

    def prepare_cpu_bf16(self) -> None:
        adapt_to_cpu_bf16(self.model)

    def prepare_masked_lm(self, recipe: ModelRecipe, tokenizer: Tokenizer) -> None:
        if alibi := recipe.algorithms.alibi:
            self._training_width = max(round(recipe.training_length * alibi.train_sequence_length_scaling), 1)
        if recipe.model.sparse_head:
            self.try_sparse_head(tokenizer)
        say(f"head: on {'masked positions only' if self.sparse_head else 'all positions'}")

    def try_sparse_head(self, tokenizer: Tokenizer) -> None:
        ids = tokenizer.frame(np.full(6, tokenizer.mask_id)).tolist()
        with self.dry_run(), torch.no_grad():
            self.model.eval()
            self.sparse_head = self._sparse_head_agrees(ids)
            self.model.train()

    def _sparse_head_agrees(self, token_ids: list[int]) -> bool:
        """Returns whether the head gives the same logits when it sees the targets alone."""
        ids = torch.tensor([token_ids, token_ids[::-1]])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        places = torch.tensor([1, len(token_ids) + 2])
        try:
            sparse, whole = (self._logits_at(inputs, places, is_sparse) for is_sparse in (True, False))
            torch.testing.assert_close(sparse, whole, rtol=1e-3, atol=1e-3)
        except Exception:  # Each architecture that cannot has its own way to fail.
            notice(
                f"The head of {self.config.model_type} models cannot run on masked positions alone, so it runs on all."
            )
            return False
        return True

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Restores the attention type. BigBird drops its sparse attention for good when it meets a short input."""
        base = self.model.base_model
        attention_type = getattr(base, "attention_type", None)
        yield
        if attention_type and hasattr(base, "set_attention_type"):
            base.set_attention_type(attention_type)

    def _padded(self, batch: Batch, width: int | None = None) -> tuple[dict[str, Tensor], NDArray[np.int64]]:
        """Returns the model's inputs, and the targets' places in them. With `width`, rows are cut into pieces."""
        longest = max(batch.lengths)
        width = min(width or longest, longest)
        real = np.arange(-(-longest // width) * width) < np.array(batch.lengths)[:, None]
        real = rearrange(real, "rows (pieces width) -> (rows pieces) width", width=width)
        real = real[real[:, 0]]
        grid = np.full(real.shape, self.pad_id)
        grid[real] = batch.input_ids
        inputs = {"input_ids": self.to_device(grid), "attention_mask": self.to_device(real.astype(np.int64))}
        # Under Composer's ALiBi, the model's own zeros would end with its original position table.
        if batch.segments is not None or self.config.model_type == "bert":
            types = np.zeros_like(grid)
            types[real] = 0 if batch.segments is None else batch.segments
            inputs["token_type_ids"] = self.to_device(types)
        return inputs, np.flatnonzero(real)[batch.positions]

    def _in_parts(
        self, batch: Batch, run: Callable[[dict[str, Tensor], NDArray[np.int64]], Tensor], reads_firsts: bool = False
    ) -> Tensor:
        """`run` reads the final states of the targets, or with `reads_firsts` those of the sequences' first tokens."""
        batch = self.usable(batch)
        is_real = np.arange(max(batch.lengths)) < np.array(batch.lengths)[:, None]
        if is_real.size >= _FEWEST_SLOTS_TO_UNPAD and self.device.type != "xla" and can_run_unpadded(self.model):
            real, read = map(
                self.to_device, (np.flatnonzero(is_real), batch.starts if reads_firsts else batch.positions)
            )
            with unpadded(self.model, batch.lengths, real, read):
                return run(*self._padded(batch))
        parts = split_by_length(batch) if self.device.type == "cpu" else [batch]
        return torch.cat([run(*self._padded(part)) for part in parts])

    def states(self, batch: Batch) -> Tensor:
        def run(inputs: dict[str, Tensor], places: NDArray[np.int64]) -> Tensor:
            return _gather_flat(self.model.base_model(**inputs)[0], self.to_device(places))

        return self._in_parts(batch, run)

    def layer_states(self, batch: Batch) -> list[Tensor]:
        batch = self.usable(batch)
        inputs, _ = self._padded(batch)
        states = self.model.base_model(**inputs, output_hidden_states=True).get("hidden_states", ())[1:]
        length = max(batch.lengths)  # Some architectures pad their inner states further.
        if len(states) != self.config.num_hidden_layers or any(layer.shape[1] < length for layer in states):
            kind = self.config.model_type
            raise UserError(f"A {kind} model has no state for each layer and token. Use the recipe distillation.")
        real = self.to_device(np.flatnonzero(np.arange(length) < np.array(batch.lengths)[:, None]))
        return [_gather_flat(layer[:, :length], real) for layer in states]

    def logits(self, batch: Batch) -> Tensor:
        def run(inputs: dict[str, Tensor], places: NDArray[np.int64]) -> Tensor:
            if self.head.is_per_sequence:
                return self.model(**inputs).logits[: len(places)]
            return self._logits_at(inputs, self.to_device(places), self.sparse_head)

        return self._in_parts(batch, run, self.head.is_per_sequence)

    def _logits_at(self, inputs: dict[str, Tensor], places: Tensor, is_sparse: bool) -> Tensor:
        """`places` are either (targets,) in the flattened batch, or (rows, targets) within each row."""
        is_flat = places.ndim == 1
        gather = _gather_flat if is_flat else gather_in_rows
        if not is_sparse:
            output = self.model(**inputs)
            is_span = self.head.name == "answer"
            return gather(
                torch.stack([output.start_logits, output.end_logits], 2) if is_span else output.logits, places
            )

        def keep_places(module: torch.nn.Module, arguments: object, output: dict[str, Tensor]) -> None:
            states = gather(output["last_hidden_state"], places)
            output["last_hidden_state"] = states[None] if is_flat else states

        with self.model.base_model.register_forward_hook(keep_places):
            logits = self.model(**inputs, return_dict=True).logits
        return logits[0] if is_flat else logits

    def _all_masked_lm_logits(self, batch: Batch) -> Tensor:
        inputs, places = self._padded(self.usable(batch), self._training_width if self.model.training else None)
        return self._logits_at(inputs, self.to_device(places), self.sparse_head)

    def masked_lm_loss(self, batch: Batch) -> Tensor:
        targets = self.to_device(batch.targets)
        logits = self._all_masked_lm_logits(batch)
        return F.cross_entropy(logits.float(), targets, reduction="sum") / max(len(targets), 1)

    def masked_lm_loss_and_first_states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        firsts = []
        with self.model.base_model.register_forward_hook(lambda _, __, output: firsts.append(output[0][:, 0])):
            return self.masked_lm_loss(batch), firsts[0]

    def masked_lm_logits(self, batch: Batch) -> Iterator[Tensor]:
        return iter(self._all_masked_lm_logits(batch).split(ROWS_OF_LOGITS))

    def grid_logits(self, inputs: dict[str, Tensor], places: Tensor, is_causal: bool = False) -> Tensor:
        return self._logits_at(inputs, places, self.sparse_head)
