"""`adapt --trim`."""

from pathlib import Path

import pytest
import torch
import transformers
from adapting.models import ARCHITECTURES, KINDS, published
from helpers import command, finetune, make_tokenizer, predictions, refusal, write_csv, write_lines
from hypothesis import given
from hypothesis import strategies as st

from bert_recipes.adapting.trim import trimmed_tokenizer
from bert_recipes.encoders.loading import restore
from bert_recipes.tokenization.files import save_tokenizer
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.train import Folding, train_tokenizer

NORWEGIAN = ["blåbær", "bringebær", "syltetøy", "på", "brødskiva", "jordbær", "og", "fløte", "12", "(Ære)", "quiz!"]
RUSSIAN = ["черника", "малина", "варенье", "на", "хлебе", "и", "сливки"]
JAPANESE = ["いちご", "ジャム", "東京の", "果物屋"]
TEXTS = ["walking the house", "The, mouse"]


@pytest.fixture(scope="module", params=KINDS)
def multilingual(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("multilingual")
    words = [*NORWEGIAN, *RUSSIAN, *JAPANESE]
    lines = [" ".join(words[(step * place) % len(words)] for place in range(30)) for step in range(1, 60)]
    save_tokenizer(train_tokenizer(request.param, lines, 500, Folding()), folder)
    return Tokenizer(str(folder))


def tokens(tokenizer, text):
    return tokenizer.pretrained.convert_ids_to_tokens(tokenizer.pretrained(text, text).input_ids)


def unknown(tokenizer, text):
    return (tokenizer.encode([text])[0] == tokenizer.unknown_id).sum()


def test_the_text_keeps_its_tokens_and_any_word_in_its_script_is_known(multilingual):
    letters = sorted({*"".join(NORWEGIAN)})
    words = st.sampled_from(NORWEGIAN) | st.text([*letters, "ÿ", "😀"], min_size=1, max_size=8)

    @given(st.lists(st.lists(words, min_size=1, max_size=4).map(" ".join), min_size=1, max_size=3), st.text(letters))
    def check(texts, other):
        trimmed, old_ids = trimmed_tokenizer(multilingual, texts)
        assert trimmed.size == len(old_ids) < multilingual.size
        for text in texts:
            assert tokens(trimmed, text) == tokens(multilingual, text)
        assert unknown(trimmed, other) <= unknown(multilingual, other)

    check()


@pytest.mark.parametrize(("text", "kept", "gone"), [("малина", RUSSIAN, JAPANESE), ("いちご", JAPANESE, RUSSIAN)])
def test_other_scripts_go(multilingual, text, kept, gone):
    trimmed, _ = trimmed_tokenizer(multilingual, [text])
    assert unknown(trimmed, " ".join([*kept, *NORWEGIAN])) == 0
    words = {trimmed.pretrained.decode([number]) for number in range(trimmed.size)}
    assert not {*"".join(gone)} & {*"".join(words)}


def test_wordpiece_gives_up_the_same_words_and_keeps_a_letter_that_only_a_longer_token_has():
    old = Tokenizer(str(make_tokenizer(Path("old"), ["a", "ab", "##b", "##bc", "b", "bb"])))
    trimmed, _ = trimmed_tokenizer(old, ["abc"])
    assert tokens(trimmed, "abc") == tokens(old, "abc")
    assert unknown(trimmed, "abc") == 1
    assert tokens(trimmed, "bbc")[1:3] == ["b", "##bc"]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_outputs_on_the_text_do_not_change(tokenizers, kind, capsys):
    published(tokenizers, kind)
    write_lines(Path("text/train.txt"), TEXTS[:1])
    write_csv("text/dev.csv", [(TEXTS[1], "a")])
    command("adapt", "old", "new", "--trim", "--dataset", "text")
    old, new = restore("old"), restore("new")
    assert new.tokenizer.size < old.tokenizer.size
    assert f"only {new.tokenizer.size} of its tokens" in Path("new/README.md").read_text()
    old_ids = old.tokenizer.pretrained.convert_tokens_to_ids(
        new.tokenizer.pretrained.convert_ids_to_tokens(range(new.tokenizer.size))
    )
    inputs = transformers.AutoTokenizer.from_pretrained("new")(TEXTS, padding=True, return_tensors="pt")
    model = transformers.AutoModelForMaskedLM.from_pretrained("new", trust_remote_code=True)
    with torch.no_grad():
        old_inputs = old.tokenizer.pretrained(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
        before = old.model(**old_inputs).logits[..., old_ids]
        is_real = inputs.attention_mask.bool()
        torch.testing.assert_close(model(**inputs).logits[is_real], before[is_real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recipe", ["classification", "embedding"])
def test_a_fine_tuned_model_predicts_as_before(tokenizers, capsys, recipe):
    published(tokenizers, "xlm-roberta")
    rows = [(f"{first} {second}", first) for first in ("walk", "talk") for second in ("a", "the", "ring", "over")]
    write_csv("a.csv", rows, ("text", "label") if recipe == "classification" else ("query", "positive"))
    keys = ["train_file=a.csv", "eval_file=a.csv", "max_seq_len=16", "max_duration=1ba", "save_folder=run"]
    finetune("old", *keys, recipe=recipe)
    command("adapt", "run", "new", "--trim", "--dataset", write_lines(Path("a.txt"), TEXTS))
    assert predictions(capsys, "new", *TEXTS) == predictions(capsys, "run", *TEXTS)
    assert restore("new").tokenizer.size < restore("run").tokenizer.size


def test_it_needs_text(trained, capsys):
    assert "--trim takes its words" in refusal(capsys, command, "adapt", trained / "pretrained", "new", "--trim")
