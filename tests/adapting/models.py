"""Tiny models of each architecture."""

import shutil

import torch
import transformers

from bert_recipes.encoders.huggingface_config import follow_tokenizer
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.tokenization.tokenizer import Tokenizer

KINDS = ("wordpiece", "bpe", "unigram")
SIZES = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
OPTIONS = {"pre_norm": True, "rope_theta": 1e4, "input_mixing": True, "layer_windows": [0, 4]}
ARCHITECTURES = {
    "mosaic": "wordpiece",
    "encoder": "unigram",
    "bert": "wordpiece",
    "distilbert": "wordpiece",
    "roberta": "bpe",
    "xlm-roberta": "unigram",
    "modernbert": "bpe",
}


def published(tokenizers, kind, tokenizer_kind=None, **changes):
    """Writes a model folder as someone else would have, and returns its model."""
    shutil.copytree(tokenizers / f"old-{tokenizer_kind or ARCHITECTURES[kind]}", "old")
    tokenizer = Tokenizer("old")
    torch.manual_seed(0)
    if kind in ("mosaic", "encoder"):
        options = OPTIONS if kind == "encoder" else {}
        model = MosaicBertForMaskedLM(MosaicBertConfig.for_vocabulary(tokenizer.size, **SIZES, **options))
    else:
        settings = {"model_type": kind, "max_position_embeddings": 34 if "roberta" in kind else 32}
        follow_tokenizer(settings, tokenizer)
        settings |= {"dim": 16, "n_layers": 4, "n_heads": 2, "hidden_dim": 16} if kind == "distilbert" else SIZES
        settings |= {"local_attention": 4, "global_attn_every_n_layers": 2} if kind == "modernbert" else {}
        settings |= {"vocab_size": tokenizer.size, "pad_token_id": tokenizer.pad_id, **changes}
        model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained("old")
    return model.eval()
