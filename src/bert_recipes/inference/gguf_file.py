"""A ModernBERT embedder as one GGUF file, for llama.cpp."""

from pathlib import Path

import gguf

from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.modernbert import ITS_OPTIONS
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.encoders.versions import MODERNBERT, in_common_keys, needs_version_5
from bert_recipes.errors import UserError
from bert_recipes.inference.gguf_tokenizer import add_tokenizer, tokenizer_obstacle

_POOLING = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}
_ARCHITECTURE = gguf.MODEL_ARCH.MODERN_BERT


def _model_obstacle(trained: Trained) -> str | None:
    config = in_common_keys(trained.model.config.to_dict())
    head = sentence_head_of(trained.source) or SentenceHead()
    if config["model_type"] != MODERNBERT:
        return "it is no ModernBERT, as the models of today's encoder recipes are"
    if trained.head.name not in ("embed", "fill-mask"):
        return f"it has a head for --task {trained.head.name}, and the file is for embedders"
    in_blocks = ("hidden_activation", "norm_bias", "attention_bias", "mlp_bias")
    if name := needs_version_5(config) or next((name for name in in_blocks if config[name] != ITS_OPTIONS[name]), None):
        return f"llama.cpp has nothing for its {name}"
    if any(head.settings.layers):
        return "llama.cpp would leave out the dense layer after its pooling"
    if len(head.settings.pooling) > 1 or head.settings.pooling[0] not in _POOLING:
        return f"it pools by {' and '.join(head.settings.pooling)}, and llama.cpp by one of {', '.join(_POOLING)}"
    if head.prepared("A") != "A":
        return "llama.cpp would not apply its folder's default prompt or its lower case"
    return None if trained.tokenizer else "it has no tokenizer, which --tokenizer can add"


def check_gguf(trained: Trained) -> None:
    """Refuses a model whose vectors would be other ones in llama.cpp."""
    path = trained.source.path
    if reason := _model_obstacle(trained):
        raise UserError(f"{path} has no GGUF export: {reason}. Leave out --gguf.")
    assert trained.tokenizer
    if reason := tokenizer_obstacle(trained.tokenizer):
        raise UserError(
            f"llama.cpp would tokenize text for {path} differently: {reason}. Leave out --gguf. Or make a tokenizer "
            "with `bert-recipes tokenizer --type unigram`, move the model to it with `adapt`, and train it again."
        )


def write_gguf(trained: Trained, path: Path) -> None:
    """Writes the weights in fp32. The model must have passed `check_gguf`."""
    assert trained.tokenizer
    config = in_common_keys(trained.model.config.to_dict())
    head = sentence_head_of(trained.source) or SentenceHead()
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(trained.finetuned_length or trained.usual_limit)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(_POOLING[head.settings.pooling[0]])
    writer.add_rope_freq_base(config["global_rope_theta"])
    if (period := config["global_attn_every_n_layers"]) > 1:
        writer.add_sliding_window(config["local_attention"])
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(config["local_rope_theta"])
    add_tokenizer(writer, trained.tokenizer)
    names = gguf.get_tensor_name_map(_ARCHITECTURE, config["num_hidden_layers"])
    for key, weight in trained.model.base_model.state_dict().items():
        rows = weight[: trained.tokenizer.size] if "tok_embeddings" in key else weight
        writer.add_tensor(str(names.get_name(key, try_suffixes=(".weight",))), rows.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
