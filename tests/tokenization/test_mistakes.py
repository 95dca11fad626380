"""Tokenizers that do not suit their text, and places that they cannot be written to."""

import itertools
from pathlib import Path

import pytest
from helpers import SPECIAL, command, convert, finetune, full_disk, predictions, refusal, results, train, write_lines

from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

THAI = [
    (who, "ไป", place, when)
    for who, place, when in itertools.product(["แมว", "หมา"], ["เชียงใหม่", "ภูเก็ต", "ลำปาง"], ["วันนี้", "เมื่อวาน"])
]


def test_a_cased_vocabulary_without_settings_keeps_case(capsys):
    write_lines(Path("own/vocab.txt"), [*SPECIAL, "The", "the", "Río", "rio", "a"])
    with pytest.raises(UserError, match=r"--import_file own/vocab\.txt"):
        Tokenizer("own")
    write_lines(Path("own/config.json"), ['{"model_type": "bert"}'])
    tokenizer = Tokenizer("own")
    assert "case is kept" in capsys.readouterr().err
    for own in (tokenizer, Tokenizer.from_files("stored", tokenizer.to_files())):
        assert own.encode(["The Río"])[0].tolist() == [5, 7]
    write_lines(Path("own/tokenizer_config.json"), ['{"do_lower_case": true}'])
    assert Tokenizer("own").encode(["The Río"])[0].tolist() == [6, 8]


def test_training_stops_if_the_text_is_unknown_to_the_tokenizer(tokenizer_dir, capsys):
    convert(write_lines(Path("thai.txt"), map(" ".join, THAI)), "corpus")
    said = refusal(capsys, train, "data_local=corpus", f"tokenizer_name={tokenizer_dir}")
    assert "100% of the tokens of corpus/train are unknown" in said


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_a_tagger_finds_entities_in_a_script_without_spaces(kind, capsys):
    write_lines(Path("raw.txt"), [*map("".join, THAI)] * 5)
    command("tokenizer", "--dataset", "raw.txt", "--out", "thai", "--type", kind, "--vocab_size", 300)
    write_lines(Path("a.conll"), ["{}\tO\n{}\tO\n{}\tB-LOC\n{}\tO\n".format(*words) for words in THAI] * 4)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"pre_norm": True, "input_mixing": True}
    model = ["tokenizer_name=thai", *(f"model.model_config.{key}={size}" for key, size in sizes.items())]
    files = ["train_file=a.conll", "eval_file=a.conll", "max_duration=15ep"]
    finetune("null", *files, *model, "random_init=true", "optimizer.lr=1e-2", recipe="token-classification")
    assert "-> O O B-LOC O" in capsys.readouterr().out
    assert results("runs/token-classification")["f1"] == 1
    (entities,) = predictions(capsys, "runs/token-classification", "แมวไปภูเก็ตวันนี้")
    assert [(own["word"], own["start"], own["entity_group"]) for own in entities] == [("ภูเก็ต", 5, "LOC")]


def test_a_tagger_remembers_that_its_tags_are_no_entities(trained, capsys):
    write_lines(Path("a.conll"), ["w1\tis\nw2\tis\nw3\tO\nw4\tad\n"] * 8)
    finetune(trained / "pretrained", "train_file=a.conll", "eval_file=a.conll", recipe="token-classification")
    assert "macro_f1" in results("runs/token-classification")
    command("export", "runs/token-classification", "out")
    assert [own["word"] for own in predictions(capsys, "out", "w1 w2 w3")[0]] == ["w1", "w2", "w3"]


def test_a_tokenizer_goes_into_the_folder_that_exists_and_a_full_disk_is_named(capsys):
    arguments = ["tokenizer", "--dataset", write_lines(Path("raw.txt"), [*map("".join, THAI)] * 5), "--out", "mount"]
    Path("mount/lost+found").mkdir(parents=True)
    folder = Path("mount").stat().st_ino
    with full_disk(2000):
        said = refusal(capsys, command, *arguments)
    assert "mount cannot be written: File too large" in said
    command(*arguments)
    assert Path("mount").stat().st_ino == folder  # A mount point cannot be replaced by another folder.
    assert len(Tokenizer("mount").encode(["แมว"])[0]) > 0
