"""What one stack stores means the same on the other, or is refused there."""

import json
from pathlib import Path

import pytest
from helpers import assert_same_weights, command, make_tokenizer, refusal, train
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.data.inputs import encode_texts
from bert_recipes.encoders.versions import IS_VERSION_5
from bert_recipes.tokenization.tokenizer import Tokenizer

latest_only = pytest.mark.skipif(not IS_VERSION_5, reason="only transformers 5 lacks it")


def segments_of_a_pair(tokenizer):
    (pair,) = encode_texts(tokenizer, [("w1", "w2")], 16)
    return pair.segments.tolist()


def test_a_tokenizer_from_transformers_4_that_states_no_inputs_gives_segments():
    path = Path(make_tokenizer("old"), "tokenizer_config.json")
    stated = json.loads(path.read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    path.write_text(json.dumps({key: stated[key] for key in stated.keys() - {"backend", "model_input_names"}}))
    tokenizer = Tokenizer("old")
    assert segments_of_a_pair(tokenizer) == [0, 0, 0, 1, 1]
    assert segments_of_a_pair(Tokenizer.from_files("stored", tokenizer.to_files())) == [0, 0, 0, 1, 1]


def test_every_stored_tokenizer_states_its_inputs_and_a_class_that_both_releases_have(corpus, trained):
    command("tokenizer", "--dataset", corpus.parent / "text", "--out", "made")
    command("export", trained / "classifier", "exported")
    for folder in ("made", corpus / "tokenizer", "exported"):
        stated = json.loads(Path(folder, "tokenizer_config.json").read_text())
        assert stated["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert stated["model_input_names"] == ["input_ids", "token_type_ids", "attention_mask"]
    assert json.loads(Path("exported/config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


@latest_only
def test_composers_alibi_is_refused_and_its_gated_units_resume(data, capsys):
    run = [*data, "model.name=hf_bert", "algorithms.gated_linear_units={}"]
    assert "STACK=locked" in refusal(capsys, train, *run, "algorithms.alibi.max_sequence_length=600")
    train(*run, "save_folder=whole")
    train(*run, "stop_at=4ba")
    train(*run)
    assert_same_weights("whole", "runs/test")


@latest_only
def test_a_model_with_relative_positions_is_refused(capsys):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertForMaskedLM(BertConfig(vocab_size=100, position_embedding_type="relative_key", **sizes)).save_pretrained("old")
    assert "transformers 5 has dropped" in refusal(capsys, command, "predict", make_tokenizer("old"), "w1 [MASK]")
