"""Recommends a model, a duration, a vocabulary and dropout for a corpus and a number of hours."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_recipes.config.load import load_recipe
from bert_recipes.config.mixing import training_data
from bert_recipes.config.schema import PretrainingRecipe
from bert_recipes.console import collected_messages
from bert_recipes.data.locate import Corpus
from bert_recipes.planning.estimate import MANY_PASSES, estimate
from bert_recipes.training.hardware.gpus import Gpu

_TOKENS_A_PARAMETER = 20  # The fewest that justify a size. They are counted for the blocks, without the embeddings.
_PARAMETERS_A_CORPUS_TOKEN = 1  # The most. A larger model only learns its corpus by heart.
_DROPOUT = 0.1
_CORPUS_TOKENS_A_VOCABULARY_ENTRY = 1000  # The fewest. With less, rare tokens are hardly seen.
_SMALLEST_VOCABULARY = 2048
_ASSUMPTIONS = (
    f"A size needs {_TOKENS_A_PARAMETER} training tokens for each parameter of its blocks, and a corpus with as many "
    "tokens as those parameters.",
    f"Dropout helps beyond {MANY_PASSES} passes over the corpus.",
    f"The vocabulary grows with the model, as far as the corpus has {_CORPUS_TOKENS_A_VOCABULARY_ENTRY:,} tokens "
    "for each entry.",
    "These are rules of thumb from published work. No comparison of sizes here has checked them.",
)


@dataclass(frozen=True)
class _Size:
    recipe: str
    vocabulary: int


_SIZES = (
    _Size("encoder-tiny", 8192),
    _Size("encoder-small", 16384),
    _Size("encoder-base", 32768),
    _Size("encoder-large", 32768),
)


def _block_parameters(recipe: PretrainingRecipe) -> int:
    config = recipe.model.model_config
    assert config.num_hidden_layers and config.hidden_size and config.intermediate_size
    return config.num_hidden_layers * config.hidden_size * (4 * config.hidden_size + 3 * config.intermediate_size)


def _load(size: _Size, overrides: Sequence[str]) -> PretrainingRecipe:
    recipe = load_recipe(size.recipe, overrides)
    assert isinstance(recipe, PretrainingRecipe)
    return recipe


def _vocabulary(size: _Size, corpus_tokens: float) -> int:
    supported = max(int(corpus_tokens / _CORPUS_TOKENS_A_VOCABULARY_ENTRY), _SMALLEST_VOCABULARY)
    return min(size.vocabulary, 1 << (supported.bit_length() - 1))


def _clock_time(hours: float) -> str:
    whole_hours, seconds = divmod(max(round(hours * 3600), 1), 3600)
    parts = zip((whole_hours, *divmod(seconds, 60)), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def recommend(
    overrides: Sequence[str], hours: float, gpu: Gpu | None, ranks: int, price: float | None
) -> dict[str, Any]:
    """Returns the plan of the largest size that the time and the corpus justify, with its `recommendation`."""
    words = [*overrides, f"max_duration={_clock_time(hours)}"]
    size = _SIZES[0]
    recipe = _load(size, words)
    corpora = [Corpus(source) for source in training_data(recipe).sources]  # It refuses one that is absent.
    with collected_messages():
        plan = estimate(recipe, gpu, ranks, price)
    corpus_tokens = plan["tokens"] / plan["passes"]
    for larger in _SIZES[1:]:
        candidate = _load(larger, words)
        needed = _TOKENS_A_PARAMETER * _block_parameters(candidate)
        # A larger model sees no more tokens than a smaller one, so most need not be built to be ruled out.
        if plan["tokens"] < needed or _block_parameters(candidate) > _PARAMETERS_A_CORPUS_TOKEN * corpus_tokens:
            break
        with collected_messages():
            larger_plan = estimate(candidate, gpu, ranks, price)
        if larger_plan["tokens"] < needed:
            break
        size, plan = larger, larger_plan
    dropout = _DROPOUT if plan["passes"] > MANY_PASSES else 0.0
    words += [f"model.model_config.hidden_dropout_prob={dropout}"] if dropout else []
    tokenizer = corpora[0].tokenizer()
    recommendation = {
        "recipe": size.recipe,
        "max_duration": _clock_time(hours),
        "dropout": dropout,
        "vocab_size": _vocabulary(size, corpus_tokens),
        "corpus_vocab_size": tokenizer.size if tokenizer else None,
        "command": shlex.join(["bert-recipes", "train", size.recipe, *words]),
    }
    return {**plan, "recommendation": recommendation, "assumptions": [*plan["assumptions"], *_ASSUMPTIONS]}
