"""Rough estimates of how long a route will take here, from this machine's speed at multiplying matrices.

They only choose routes and their sizes. A run that may not fit is given a time as `max_duration`, and times itself.
"""

from dataclasses import dataclass

import torch
from transformers import AutoConfig

from bert_recipes.encoders.huggingface_config import longest_input
from bert_recipes.encoders.loading import restore
from bert_recipes.errors import UserError, first_line
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.paths import hub_id
from bert_recipes.routes.rows import Rows
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.hardware.cards import prediction_device
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.flops import peak_flops

_EFFICIENCY = 0.55  # The share of the peak that fine-tuning reaches on a CPU.
_SECONDS_A_STEP = 0.04  # What a step takes however small it is. For a tiny model or on a GPU, that is most of it.
_ROWS_COUNTED = 500
_TRIMMED_VOCABULARY = 30_000
_SECONDS_A_ROUTE, _SECONDS_A_PARAMETER = 10, 4e-7  # To load, save, export and time a model.


@dataclass(frozen=True)
class Size:
    """What decides a model's time."""

    parameters: float  # Those of its blocks.
    tokens_a_character: float
    embeddings: float = 0  # They take no arithmetic, but are loaded and saved.

    @property
    def overhead(self) -> float:
        return _SECONDS_A_ROUTE + _SECONDS_A_PARAMETER * (self.parameters + self.embeddings / 2)


TINY = Size(1e6, 0.3)  # `encoder-tiny` has fewer parameters, but uses a CPU less well.


def token_count(tokenizer: Tokenizer, rows: Rows) -> int:
    """Returns that of a sample of the rows."""
    texts = [text for number in spread_numbers(len(rows), _ROWS_COUNTED) for text in rows.texts[number]]
    return sum(len(ids) + 2 for ids in tokenizer.encode(texts))


@dataclass(frozen=True)
class Published:
    location: str
    name: str
    size: Size
    longest_input: int | None
    validation_tokens: int  # By `token_count`.

    @classmethod
    def look_up(cls, location: str, name: str, validation: Rows, is_trimmed: bool) -> "Published":
        """Of a model on the hub, it downloads only the config and the tokenizer."""
        if on_hub := hub_id(location):
            try:
                config = AutoConfig.from_pretrained(on_hub, trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise UserError(f"The hub does not give {location}: {first_line(error)[:200]}") from None
            tokenizer: Tokenizer | None = Tokenizer(location)
            limit = longest_input(config)
        else:
            trained = restore(location)
            config, tokenizer, limit = trained.model.config, trained.tokenizer, trained.longest_input
        if tokenizer is None or getattr(config, "is_encoder_decoder", False):
            raise UserError(f"{location} is no encoder with a tokenizer. Name another in --models.")
        width, tokens = config.hidden_size, token_count(tokenizer, validation)
        parameters = (
            config.num_hidden_layers * width * (4 * width + 2 * getattr(config, "intermediate_size", 4 * width))
        )
        characters = validation.only(spread_numbers(len(validation), _ROWS_COUNTED)).characters
        embeddings = width * (min(tokenizer.size, _TRIMMED_VOCABULARY) if is_trimmed else tokenizer.size)
        return cls(location, name, Size(parameters, tokens / max(characters, 1), embeddings), limit, tokens)


@dataclass(frozen=True)
class Machine:
    device: str  # As a recipe names it.
    flops: float
    cpu_flops: float  # An export is scored on the CPU.

    @classmethod
    def measured(cls, wanted: str | None) -> "Machine":
        device, cpu = torch.device(prediction_device(wanted)), torch.device("cpu")
        flops = {own: _EFFICIENCY * peak_flops(Hardware(own, "fp32", "")) for own in {device, cpu}}
        return cls("cpu" if device == cpu else "gpu", flops[device], flops[cpu])

    def serving(self, size: Size, characters: float) -> float:
        """Returns the most seconds that an int8 export takes for so much text."""
        return self.reading(size, characters) * self.flops / self.cpu_flops

    def reading(self, size: Size, characters: float) -> float:
        """Returns the seconds of a forward pass over so much text."""
        return 2 * size.parameters * size.tokens_a_character * characters / self.flops

    def training(self, size: Size, characters: float, steps: float) -> float:
        return 3 * self.reading(size, characters) + steps * _SECONDS_A_STEP
