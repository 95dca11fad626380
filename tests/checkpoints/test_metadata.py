import json

from transformers import BertConfig

from bert_recipes.checkpoints.metadata import read_metadata, write_metadata


def test_metadata_keeps_its_json_also_where_a_key_is_null_or_unknown():
    stored = {"pairs": False, "vocabulary": None, "of_a_later_release": [1]}
    config, settings = BertConfig(), {}
    assert read_metadata(config) == read_metadata(settings) == read_metadata(None) == {}
    for target in (config, settings):
        write_metadata(target, read_metadata({"bert_recipes": stored}))
        read_metadata(target)["pairs"] = True  # That is a copy.
    assert json.loads(config.to_json_string())["bert_recipes"] == settings["bert_recipes"] == stored
