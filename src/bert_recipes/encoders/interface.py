"""All that training, export and prediction know of a model: its head, its blocks, its precision and its outputs."""

import contextlib
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from bert_recipes.data.batch import Batch
from bert_recipes.encoders.options import ModelRecipe
from bert_recipes.encoders.sentence import SentenceHead
from bert_recipes.model import cpu
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.tokenizer import Tokenizer

Settings = dict[str, Any]  # A config, as config.json has it.
Choice = tuple[str, str]  # What was chosen, and why.

ROWS_OF_LOGITS = 256  # In an evaluation, the logits of a whole vocabulary are made for this many targets at a time.

# `encoder.layer.3.` in BERT and its kin, `transformer.layer.3.` in DistilBERT, and `layers.3.` in ModernBERT.
_BLOCK = re.compile(r"(?:^|\.)layers?\.(\d+)\.")


HeadName = Literal["embed", "fill-mask", "classify", "tag", "answer", "summarize"]


@dataclass(frozen=True)
class Head:
    """A head that a model can have, with its names in `transformers`."""

    name: HeadName
    suffix: str  # Of its classes' names.
    pipeline: str
    is_per_sequence: bool = False  # It gives one prediction for each sequence, and not one for each token.

    @property
    def generates(self) -> bool:
        """Whether it is an encoder-decoder's, which writes text."""
        return self.name == "summarize"

    def further_inputs(self, input_ids: Any) -> dict[str, Any]:
        """Returns what a trial of the model needs beside an encoder's inputs."""
        return {"decoder_input_ids": input_ids} if self.generates else {}

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, f"AutoModel{self.suffix}")


HEADS: dict[str, Head] = {
    head.name: head
    for head in (
        Head("embed", "", "feature-extraction"),
        Head("fill-mask", "ForMaskedLM", "fill-mask"),
        Head("classify", "ForSequenceClassification", "text-classification", is_per_sequence=True),
        Head("tag", "ForTokenClassification", "token-classification"),
        Head("answer", "ForQuestionAnswering", "question-answering"),
        Head("summarize", "ForSeq2SeqLM", "summarization"),
    )
}


class Encoder(nn.Module, ABC):
    """A `transformers` model with its head, which takes our flat batches.

    The class methods serve before there is a model. Each output has one row for each of the batch's targets.
    """

    kind: ClassVar[str]  # The recipe's `model.name`.
    can_compile: ClassVar[bool] = False
    shapeless_settings: ClassVar[tuple[str, ...]] = ()  # They shape no weight, so a new phase may change them.

    def __init__(self, model: PreTrainedModel, head: Head, pad_id: int = 0) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.pad_id = pad_id
        self.pin_memory = True
        # It returns the modules that turn this model's states into a vector, if it has any of its own.
        self.find_sentence_head: Callable[[], SentenceHead | None] = lambda: None

    # The config and the attention kernel.

    @classmethod
    def completed(cls, settings: Settings) -> Settings:
        """Returns a stored config with the settings that it leaves to their defaults, where a recipe may differ."""
        return settings

    @classmethod
    def adapt_to_tokenizer(cls, settings: Settings, tokenizer: Tokenizer) -> None:
        """Changes the settings of a model that starts from random weights."""
        settings.update(vocab_size=tokenizer.size, pad_token_id=tokenizer.pad_id)

    @classmethod
    @abstractmethod
    def training_config(
        cls, recipe: ModelRecipe, settings: Settings, stated: Settings, tokenizer: Tokenizer
    ) -> PretrainedConfig:
        """Checks `settings` against the recipe, and keeps them all. `stated` are those that the recipe itself set."""

    @classmethod
    @abstractmethod
    def stored_config(cls, settings: Settings, tokenizer: Tokenizer | None) -> PretrainedConfig:
        """Returns the config of a trained model. It raises `ValueError` if there can be none."""

    @classmethod
    @abstractmethod
    def choose_attention(
        cls, recipe: ModelRecipe, config: PretrainedConfig, device: torch.device, dtype: torch.dtype
    ) -> Choice:
        """Picks the kernel for this machine, and puts it into `config`."""

    @classmethod
    @abstractmethod
    def choose_plain_attention(cls, recipe: ModelRecipe, config: PretrainedConfig) -> Choice:
        """Picks a kernel that also runs on XLA and on fake tensors, and puts it into `config`."""

    @classmethod
    def check_attention_elsewhere(
        cls, recipe: ModelRecipe, config: PretrainedConfig, has_bf16: bool, dtype: torch.dtype
    ) -> None:
        """Refuses a kernel that a GPU in another machine is known not to run."""

    # The model.

    @classmethod
    @abstractmethod
    def new_model(
        cls, recipe: ModelRecipe, config: PretrainedConfig, head: Head, pretrained: bool, precision: str
    ) -> PreTrainedModel:
        """Builds a model on the CPU. With `pretrained`, it has the weights of `model.pretrained_model_name`."""

    @classmethod
    @abstractmethod
    def model_to_fill(cls, config: PretrainedConfig, head: Head, surgery: dict[str, Any]) -> PreTrainedModel:
        """Builds a model for a checkpoint's weights."""

    @property
    def config(self) -> PretrainedConfig:
        return self.model.config

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def pads_batches(self) -> bool:
        """Whether its blocks also compute on padding."""
        return False

    @property
    def longest_input(self) -> int | None:
        """The most tokens that the position table has rows for. It is None if there is no such table."""
        return None

    @property
    @abstractmethod
    def layer_kinds(self) -> list[Hashable]:
        """A value for each layer. It is the same for layers that attend alike, and can take each other's place."""

    def prepare_cpu_bf16(self) -> None:
        """Makes the model safe to run under a CPU's bf16 autocast."""

    def prepare_masked_lm(self, recipe: ModelRecipe, tokenizer: Tokenizer) -> None:
        """Settles how `masked_lm_loss` will run. The model is still on the CPU."""

    def try_sparse_head(self, tokenizer: Tokenizer) -> None:
        """Lets the masked-LM head run on the masked positions alone, if it gives the same logits there."""

    def set_compiled(self, enabled: bool) -> None:
        raise NotImplementedError(f"{self.kind} models are not compiled.")

    def block_parameters(self) -> list[nn.Parameter]:
        """Returns the parameters of the blocks that `set_compiled` compiles."""
        return []

    def largest_attention_logit(self, ids: NDArray[Any]) -> float | None:
        """Returns the largest scaled product of a query and a key that it sees in one sequence, if the model tells."""
        return None

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Lets the model run on a few tokens on the CPU, and leaves it as it was."""
        yield

    def stock_model(self, tokenizer: Tokenizer | None) -> PreTrainedModel | None:
        """Returns the same model as a class that `transformers` has built in, if it is not one and there is one."""
        return None

    def drop_padding_rows(self) -> None:
        """Shrinks the embedding table to the tokenizer's size, if training has padded it with ids that are masked."""
        return

    def remote_code(self) -> dict[str, str]:
        """Returns the Python files that an export needs, by name."""
        return {}

    def export_settings(self, tokenizer: Tokenizer | None) -> Settings:
        """Returns what an export's config.json needs beyond the config."""
        return {}

    # The forward pass.

    @abstractmethod
    def states(self, batch: Batch) -> Tensor:
        """Returns the final hidden states: (targets, hidden)."""

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """Returns the head's outputs: (targets, classes). A per-sequence head needs one target in each sequence."""

    @abstractmethod
    def masked_lm_loss(self, batch: Batch) -> Tensor:
        """Returns the mean cross-entropy of the targets, which are token ids. It is 0 if there are none."""

    @abstractmethod
    def masked_lm_loss_and_first_states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns from one pass `masked_lm_loss`, and the final state of each sequence's first token."""

    @abstractmethod
    def layer_states(self, batch: Batch) -> list[Tensor]:
        """Returns each layer's output for all tokens, and not only for the targets: (tokens, hidden)."""

    @abstractmethod
    def masked_lm_logits(self, batch: Batch) -> Iterator[Tensor]:
        """Yields the logits of `ROWS_OF_LOGITS` targets at a time."""

    @abstractmethod
    def grid_logits(self, inputs: dict[str, Tensor], places: Tensor, is_causal: bool = False) -> Tensor:
        """Returns the masked-LM logits of padded inputs at `places` of each row: (rows, places, vocabulary)."""

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copies an array to the model's device, without waiting for the device."""
        tensor = torch.from_numpy(array)
        if self.pin_memory and self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def padded(self, flat: Tensor, lengths: list[int], padding: float = 0.0) -> Tensor:
        """Pads (tokens, width) to (rows, longest, width). `pad_sequence` would have a quadratic backward pass."""
        is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        grid = flat.new_full((is_real.size, flat.shape[1]), padding)
        return grid.index_copy_(0, self.to_device(np.flatnonzero(is_real)), flat).unflatten(0, is_real.shape)

    def usable(self, batch: Batch) -> Batch:
        """Returns the batch with at least one token, and without segment ids that the model has no table for."""
        if not batch.lengths:  # A rank that the last batch did not reach must still join in the gradient sum.
            return Batch(np.array([self.pad_id]), np.array([IGNORED_LABEL]), [1], is_causal=batch.is_causal)
        return batch if getattr(self.config, "type_vocab_size", 0) > 1 else replace(batch, segments=None)


def gather_in_rows(states: Tensor, places: Tensor) -> Tensor:
    """Takes (rows, places) out of (rows, length, width). No row needs another, so each may be on its own TPU core."""
    return states.gather(1, places[:, :, None].expand(-1, -1, states.shape[2]))


def block_of(name: str) -> int | None:
    """Returns the block's number from 0, or None outside the blocks. ALBERT's one shared block has none."""
    found = _BLOCK.search(name)
    return int(found[1]) if found else None


def in_block(name: str, number: int) -> str:
    """Returns the name that a block's parameter has in another block."""
    found = _BLOCK.search(name)
    assert found
    return f"{name[: found.start(1)]}{number}{name[found.end(1) :]}"


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    """Runs a model in `dtype`. Composer does this on a GPU and a TPU, but refuses to on a CPU."""
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def _emulated_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return cpu.linear(x, layer.weight, layer.bias)


def _in_fp32(layer: nn.LayerNorm, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def adapt_to_cpu_bf16(model: nn.Module) -> None:
    """Gives a `transformers` model what MosaicBERT has built in: emulated products, and LayerNorm in fp32.

    A CPU's autocast would leave LayerNorm in bf16, where its kernel gives wrong gradients.
    """
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.register_forward_pre_hook(_in_fp32)
        elif type(layer) is nn.Linear and not cpu.NATIVE_BF16:
            layer.forward = types.MethodType(_emulated_forward, layer)  # type: ignore[method-assign]
