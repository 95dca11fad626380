"""A tokenizer that is not the model's own is refused, with the command that moves the model to it."""

import itertools
import random
import shutil
import string
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL_ENCODER,
    WORDS,
    command,
    convert,
    finetune,
    make_documents,
    make_tokenizer,
    refusal,
    train,
    write_lines,
)
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM

from bert_recipes.encoders.loading import restore

SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SHORT = ["device=cpu", "max_duration=1ba", "global_train_batch_size=4", "probes=null"]


def shards_of(tokenizer, lines):
    write_lines(Path("text.txt"), lines)
    convert("text.txt", "shards", "--tokenizer", tokenizer, "--max_seq_len", 128, "--val_fraction", 0.2)
    return "data_local=shards"


def test_load_path_with_another_tokenizer_names_the_command_that_works(trained, capsys):
    make_tokenizer(Path("mine"), WORDS[::-1])
    run = [*SHORT, shards_of("mine", make_documents(30))]
    source = f"load_path={trained}/pretrained"
    assert "adapt MODEL OUT --tokenizer shards/tokenizer`" in refusal(capsys, train, *run, source)
    message = refusal(capsys, train, *run, source, "tokenizer_name=mine")
    _, *words = message.split("`")[1].split()
    command(*words)
    train(*run, "load_path=OUT", "tokenizer_name=mine")


def test_an_export_with_a_swapped_tokenizer_of_the_same_size_is_refused_everywhere(trained, capsys):
    command("export", trained / "pretrained", "model")
    make_tokenizer(Path("model"), WORDS[::-1])
    messages = [
        refusal(capsys, train, *SHORT, shards_of("model", make_documents(30)), "load_path=model"),
        refusal(capsys, finetune, "model", f"train_file={trained}/train.csv"),
        refusal(capsys, command, "predict", "model", "w1 [MASK]"),
        refusal(capsys, command, "adapt", "model", "out", "--layers", 1),
    ]
    assert all("bert-recipes adapt model OUT --tokenizer" in message for message in messages)


def test_tokens_that_transformers_has_added_to_an_export_are_no_swap(trained):
    command("export", trained / "pretrained", "model")
    tokenizer = AutoTokenizer.from_pretrained("model")
    tokenizer.add_tokens(["novel"])
    model = AutoModelForMaskedLM.from_pretrained("model", trust_remote_code=True)
    model.resize_token_embeddings(len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained("grown")
    assert restore("grown").tokenizer.size == 101


@pytest.mark.parametrize("start", ["load_path", "model.pretrained_model_name"])
def test_a_smaller_tokenizer_in_a_published_folder_is_refused_unless_the_rows_are_stated(
    data, tokenizer_dir, capsys, start
):
    shutil.copytree(tokenizer_dir, "published")
    BertForMaskedLM(BertConfig(vocab_size=300, **SIZES)).save_pretrained("published")
    recipe = "language-transfer" if start == "load_path" else "domain-adaptation"
    run = [*data, *SHORT, f"{start}=published"]
    message = refusal(capsys, train, *run, recipe=recipe)
    assert "300 embeddings, and the tokenizer has 100 tokens" in message
    assert "adapt published OUT" in message
    teaching = [*data, *SHORT, "task.teacher=published", *SMALL_ENCODER]
    assert "300 embeddings" in refusal(capsys, train, *teaching, recipe="distillation")
    train(*run, message.removesuffix(".").split()[-1], recipe=recipe)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_swap_of_the_same_size_shows_in_trained_embeddings(capsys, is_trained):
    """Here, "trained" embeddings are alike for the forms of one word. Untrained ones tell nothing."""
    stems = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:11], repeat=3)]
    words = [stem + ending for stem in stems for ending in ("ing", "ed")]
    torch.manual_seed(0)
    model = BertForMaskedLM(BertConfig(vocab_size=5 + len(words), **SIZES))
    table = model.get_input_embeddings().weight.data
    table[6::2] += 3 * is_trained * table[5::2]
    model.save_pretrained("published")
    make_tokenizer(Path("published"), words)
    command("adapt", "published", "fine", "--max_positions", 600)
    make_tokenizer(Path("published"), random.Random(0).sample(words, len(words)))
    run = [*SHORT, shards_of("published", [" ".join(words[n : n + 9]) for n in range(30)]), "load_path=published"]
    if not is_trained:
        return train(*run, recipe="language-transfer")
    assert "do not have similar embeddings" in refusal(capsys, train, *run, recipe="language-transfer")
    assert "similar embeddings" in refusal(capsys, command, "adapt", "published", "out", "--max_positions", 600)
    command("export", "published", "out")
    assert "notice: The tokenizer does not seem to be the one that published" in capsys.readouterr().err
