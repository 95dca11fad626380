import json
import random

import pytest
from helpers import write_lines

from bert_recipes.tokenization.files import save_tokenizer
from bert_recipes.tokenization.train import Folding, train_tokenizer

OLD_WORDS = ["the", "walk", "walking", "talk", "talking", "singing", "ring", "house", "mouse", "over", "under", "a"]
OLD_WORDS += ["The,", "(here)", "blå."]
NEW_WORDS = [*OLD_WORDS[:6], "walkover", "underhouse", "blåbær", "mousetalk", "(ringing)", "sing,"]


def sentences(words):
    return [" ".join(random.Random(seed).choices(words, k=12)) for seed in range(120)]


def add_whole_words(path, words):
    """From so few words, the Unigram trainer keeps only their parts."""
    stored = json.loads(path.read_text())
    known = dict(stored["model"]["vocab"])
    stored["model"]["vocab"] += [[f"▁{word}", -2.0] for word in words if f"▁{word}" not in known]
    path.write_text(json.dumps(stored))


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """Holds `old-KIND` and `new-KIND` for each kind of tokenizer, and new.txt, on which the new ones were trained."""
    folder = tmp_path_factory.mktemp("tokenizers")
    for age, words in (("old", OLD_WORDS), ("new", NEW_WORDS)):
        write_lines(folder / f"{age}.txt", sentences(words))
        for kind in ("wordpiece", "bpe", "unigram"):
            save_tokenizer(train_tokenizer(kind, sentences(words), 400, Folding()), folder / f"{age}-{kind}")
        add_whole_words(folder / f"{age}-unigram/tokenizer.json", filter(str.isalpha, words))
    return folder
