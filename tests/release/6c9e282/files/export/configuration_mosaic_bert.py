"""MosaicBERT's configuration."""

from collections.abc import Sequence
from typing import Any

from transformers import PretrainedConfig

VOCAB_MULTIPLE = 64  # Tensor cores are fastest on matrices whose sides are multiples of this.


def padded_vocab_size(tokens: int) -> int:
    return -(-tokens // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


class MosaicBertConfig(PretrainedConfig):
    """BERT's settings, without a position table. The defaults are the published MosaicBERT-base.

    Args:
        vocab_size: Rows of the embedding table, padding included.
        real_vocab_size: How many of those rows are tokens. The rest are never predicted. `None` means all.
        hidden_act: The activation of the masked-LM head. The blocks always gate with exact GELU.
        attention_backend: `auto`, `flash`, `flex` or `sdpa`.
        type_vocab_size: With 0, the model has no segment embeddings, and ignores `token_type_ids`.
        pre_norm: Normalize each layer's input and the last output, and leave the residual stream alone.
        use_bias: Whether linear layers and norms have biases. The decoder and the classifiers always have one.
        rope_theta: The base of rotary position embeddings. `None` means that there are none.
        local_rope_theta: Their base in the layers that have a window, if it differs.
        alibi_slopes: One for each head, or the first and the last of a geometric series. An empty list turns ALiBi
            off, and `None` gives the published slopes.
        layer_windows: How many tokens to each side a layer sees, or 0 for all. The list repeats over the layers.
        input_mixing: After the embeddings, each token adds a linear map of each of its two neighbours.
        neighbour_mixing: Before each attention, each token adds its two neighbours, with a weight for each channel.
        classifier_pooling: What stands for a sequence: its first token, `cls`, or the `mean` of its tokens.
        classifier_transform: The fine-tuning heads keep the masked-LM head's dense layer, in place of BERT's pooler.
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
        pre_norm: bool = False,
        use_bias: bool = True,
        rope_theta: float | None = None,
        local_rope_theta: float | None = None,
        alibi_slopes: Sequence[float] | None = None,
        layer_windows: Sequence[int] = (0,),
        input_mixing: bool = False,
        neighbour_mixing: bool = False,
        classifier_pooling: str = "cls",
        classifier_transform: bool = False,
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
        self.pre_norm = pre_norm
        self.use_bias = use_bias
        self.rope_theta = rope_theta
        self.local_rope_theta = local_rope_theta
        self.alibi_slopes = None if alibi_slopes is None else list(alibi_slopes)
        self.layer_windows = list(layer_windows)
        self.input_mixing = input_mixing
        self.neighbour_mixing = neighbour_mixing
        self.classifier_pooling = classifier_pooling
        self.classifier_transform = classifier_transform
        self._check_options()

    def _check_options(self) -> None:
        heads, slopes = self.num_attention_heads, self.alibi_slopes
        if self.rope_theta and (size := self.hidden_size // heads) % 2:
            raise ValueError(f"rope_theta turns channels in pairs, but a head has {size}.")
        if self.local_rope_theta and not (self.rope_theta and any(self.layer_windows)):
            raise ValueError("local_rope_theta has no effect without rope_theta and a window in layer_windows.")
        if slopes and len(slopes) != heads and not (len(slopes) == 2 and min(slopes) > 0):
            raise ValueError(f"alibi_slopes is {slopes}, but needs {heads} slopes, or a first and a last above 0.")
        if slopes is not None and not any(slopes) and not self.rope_theta:
            raise ValueError("With neither alibi_slopes nor rope_theta, attention knows no positions.")
        if not self.layer_windows or min(self.layer_windows) < 0:
            raise ValueError(f"layer_windows is {self.layer_windows}, but needs numbers from 0 up.")
        if self.classifier_pooling not in ("cls", "mean"):
            raise ValueError(f"classifier_pooling is {self.classifier_pooling!r}, but must be cls or mean.")

    def window_of(self, layer: int) -> int:
        return self.layer_windows[layer % len(self.layer_windows)]

    def rope_theta_of(self, layer: int) -> float | None:
        return (self.window_of(layer) and self.local_rope_theta) or self.rope_theta

    @classmethod
    def for_vocabulary(cls, tokens: int, **kwargs: Any) -> "MosaicBertConfig":
        """Returns a config for a tokenizer with `tokens` entries, with the table padded to a multiple of 64."""
        return cls(vocab_size=padded_vocab_size(tokens), real_vocab_size=tokens, **kwargs)
