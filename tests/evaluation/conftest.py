import pytest
import torch
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.interface import HEADS
from bert_recipes.encoders.mosaic import MosaicEncoder
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.tokenization.tokenizer import Tokenizer

# Large weights make the outputs depend on the context, so that a token at a wrong place shows.
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
SIZES |= {"initializer_range": 0.3}


@pytest.fixture(scope="session")
def tokenizer(tokenizer_dir):
    return Tokenizer(str(tokenizer_dir))


@pytest.fixture(params=["mosaic", "transformers"])
def encoder(request):
    """It is in training mode, has dropout, and has more rows in its table than the tokenizer has tokens."""
    torch.manual_seed(0)
    if request.param == "mosaic":
        return MosaicEncoder(MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=104, **SIZES)), HEADS["fill-mask"])
    return HuggingFaceEncoder(BertForMaskedLM(BertConfig(vocab_size=104, **SIZES)), HEADS["fill-mask"])
