"""A `data_local` that holds the user's own shards is not treated as a cache."""

import shutil
from pathlib import Path

from helpers import convert, make_documents, refusal, train, tree, write_lines

RUN = ("data_local=mine", "device=cpu", "max_duration=1ba")


def test_a_corpus_keeps_its_shards_beside_a_remote_copy(tokenizer_dir, capsys):
    text = write_lines(Path("a.txt"), make_documents(40))
    convert(text, "mine", "--tokenizer", tokenizer_dir, "--compression", "zstd", "--val_fraction", 0.3)
    before = tree(shutil.copytree("mine", "uploaded"))
    limit = "train_loader.dataset.cache_limit=1gb"
    assert "shards of the corpus mine" in refusal(capsys, train, *RUN, "data_remote=uploaded", limit)
    train(*RUN, "data_remote=uploaded")
    assert tree("mine").items() >= before.items()


def test_shards_without_an_index_are_not_replaced(corpus, capsys):
    shard = write_lines(Path("mine/train/128/shard.00000.mds"), ["another converter's"])
    assert "holds shards with no index" in refusal(capsys, train, *RUN, f"data_remote={corpus}")
    assert shard.read_text() == "another converter's\n"
