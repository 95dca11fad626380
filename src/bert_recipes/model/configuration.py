"""MosaicBERT's configuration."""

from typing import Any

from transformers import PretrainedConfig

VOCAB_MULTIPLE = 64  # Tensor cores are fastest on matrices whose sides are multiples of this.


def padded_vocab_size(tokens: int) -> int:
    return -(-tokens // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


class MosaicBertConfig(PretrainedConfig):
    """BERT's settings, with base size as the default and no position table.

    Args:
        vocab_size: Rows of the embedding table, padding included.
        real_vocab_size: How many of those rows are tokens. The rest are never predicted. `None` means all.
        hidden_act: The activation of the masked-LM head. The blocks always gate with exact GELU.
        attention_backend: `auto`, `flash`, `flex` or `sdpa`.
    """

    model_type = "mosaic_bert"

    def __init__(
        self,
        vocab_size: int = 30528,
        real_vocab_size: int | None = None,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        intermediate_size: int = 3072,
        hidden_act: str = "gelu",
        hidden_dropout_prob: float = 0.1,
        attention_probs_dropout_prob: float = 0.0,
        type_vocab_size: int = 2,
        initializer_range: float = 0.02,
        layer_norm_eps: float = 1e-12,
        pad_token_id: int | None = 0,
        attention_backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        # Published MosaicBERT configs are BERT configs, and carry these although none is true of the model.
        for stale in ("model_type", "position_embedding_type", "max_position_embeddings", "alibi_starting_size"):
            kwargs.pop(stale, None)
        kwargs.setdefault("tie_word_embeddings", True)  # transformers 5 no longer assumes it.
        super().__init__(pad_token_id=pad_token_id, **kwargs)
        if hidden_size % num_attention_heads:
            raise ValueError(f"hidden_size {hidden_size} is no multiple of num_attention_heads {num_attention_heads}.")
        if real_vocab_size is not None and real_vocab_size > vocab_size:
            raise ValueError(f"real_vocab_size {real_vocab_size} is larger than vocab_size {vocab_size}.")
        self.vocab_size = vocab_size
        self.real_vocab_size = real_vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.intermediate_size = intermediate_size
        self.hidden_act = hidden_act
        self.hidden_dropout_prob = hidden_dropout_prob
        self.attention_probs_dropout_prob = attention_probs_dropout_prob
        self.type_vocab_size = type_vocab_size
        self.initializer_range = initializer_range
        self.layer_norm_eps = layer_norm_eps
        self.attention_backend = attention_backend

    @classmethod
    def for_vocabulary(cls, tokens: int, **kwargs: Any) -> "MosaicBertConfig":
        """Returns a config for a tokenizer with `tokens` entries, with the table padded to a multiple of 64."""
        return cls(vocab_size=padded_vocab_size(tokens), real_vocab_size=tokens, **kwargs)
