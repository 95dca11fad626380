"""`bert-recipes adapt`, on tiny models of each architecture."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from adapting.models import ARCHITECTURES, KINDS, published
from helpers import command, convert, finetune, labelled_rows, make_tokenizer, metrics, refusal, train, write_csv

from bert_recipes.adapting import sample
from bert_recipes.adapting.resizing import spread
from bert_recipes.adapting.vocabulary import match_tokens
from bert_recipes.encoders.loading import restore
from bert_recipes.tokenization.tokenizer import Tokenizer


def logits_of(folder, ids):
    with torch.no_grad():
        return restore(folder).model(input_ids=torch.tensor([ids])).logits[0]


def rows_of(folder):
    model = restore(folder).model
    return model.get_input_embeddings().weight.detach(), model.get_output_embeddings().bias.detach()


@pytest.mark.parametrize(("old_kind", "new_kind"), itertools.product(KINDS, KINDS))
def test_tokens_are_matched_by_their_text_and_their_place_in_a_word(tokenizers, old_kind, new_kind):
    old, new = Tokenizer(str(tokenizers / f"old-{old_kind}")), Tokenizer(str(tokenizers / f"new-{new_kind}"))
    matches = match_tokens(old, new)

    def sources(text):
        return [source for token in new.encode([text])[0] for source in matches.sources[token]]

    (the,) = new.encode([" the"])[0]
    assert matches.is_shared[the]
    assert matches.sources[the] == old.encode([" the"])[0].tolist()
    for word in (" walkover", " underhouse", " talking mousetalk"):
        assert old.pretrained.decode(sources(word)).strip() == word.strip()
    assert sources(" the,")[-1] == old.encode([" the,"])[0][-1]
    for role in ("cls", "sep", "mask", "pad", "unk"):
        own, earlier = (getattr(tokenizer.pretrained, f"{role}_token_id") for tokenizer in (new, old))
        assert matches.sources[own] == [earlier]


def test_the_same_spelling_at_another_place_in_a_word_is_another_token(tokenizers):
    old = Tokenizer(str(tokenizers / "old-bpe"))
    new = Tokenizer(str(make_tokenizer(Path("new"), ["a", "##a"], lowercase=False)))
    assert [old.pretrained.convert_ids_to_tokens(ids) for ids in match_tokens(old, new).sources[5:]] == [["Ġa"], ["a"]]


def test_tokens_that_the_old_tokenizer_never_made_are_passed_over(tokenizers):
    """BERT's vocabulary has `##,`, although it cuts every comma off. SentencePiece's may have a byte for it."""
    new = Tokenizer(str(tokenizers / "new-bpe"))
    comma = new.pretrained.convert_tokens_to_ids(",")
    assert match_tokens(Tokenizer(str(make_tokenizer(Path("bert"), ["##,", ","]))), new).sources[comma] == [6]
    shutil.copytree(tokenizers / "old-unigram", "bytes")
    stored = json.loads(Path("bytes/tokenizer.json").read_text())
    stored["model"]["vocab"].insert(5, ["<0x2C>", 0.0])
    Path("bytes/tokenizer.json").write_text(json.dumps(stored))
    old = Tokenizer("bytes")
    assert old.pretrained.convert_ids_to_tokens(match_tokens(old, new).sources[comma]) == [","]


def test_an_uncased_model_gives_a_cased_word_its_row():
    old = Tokenizer(str(make_tokenizer(Path("old"), ["bla", "##bær", "##s"])))
    new = Tokenizer(str(make_tokenizer(Path("new"), ["Blå", "blåbær", "##S", "中"], lowercase=False)))
    assert match_tokens(old, new).sources[5:] == [[5], [5, 6], [7], []]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_moved_model_computes_what_it_did_on_shared_tokens_and_trains_and_exports(tokenizers, kind, capsys):
    """Each new tokenizer has another padding id, which RoBERTa counts its positions from."""
    published(tokenizers, kind)
    new = tokenizers / ("new-wordpiece" if ARCHITECTURES[kind] == "bpe" else "new-bpe")
    command("adapt", "old", "moved", "--tokenizer", new)
    before, after = Tokenizer("old"), Tokenizer("moved")
    assert after.fingerprint == Tokenizer(str(new)).fingerprint
    matches = match_tokens(before, after)
    ids = after.frame(after.encode([" the talking the"])[0]).tolist()
    ids = [token for token in ids if matches.is_shared[token]] + [after.mask_id]
    expected = logits_of("old", [matches.sources[token][0] for token in ids])
    known = [token for token, sources in enumerate(matches.sources) if sources]
    # A logit is linear in its row and its bias, so a new token's is the mean of its pieces'.
    means = torch.stack([expected[:, matches.sources[token]].mean(1) for token in known], 1)
    torch.testing.assert_close(logits_of("moved", ids)[:, known], means, atol=1e-4, rtol=1e-4)

    convert(tokenizers / "new.txt", "shards", "--tokenizer", "moved", "--max_seq_len", 32, "--val_fraction", 0.1)
    run = ["load_path=moved", "data_local=shards", "max_seq_len=32", "max_duration=2ba", "global_train_batch_size=4"]
    train(*run, "device=cpu", "probes=null", recipe="language-transfer")
    assert re.search(r"frozen: [\d,]+ parameters, up to step 1\n", capsys.readouterr().out)
    command("export", "runs/language-transfer", "out")
    phases = json.loads(Path("out/config.json").read_text())["bert_recipes"]["history"]
    assert [phase["kind"] for phase in phases] == ["source", "adapted", "pre-trained"]


def test_an_untied_decoder_moves_too_and_the_result_is_fine_tuned(tokenizers):
    model = published(tokenizers, "bert", tie_word_embeddings=False)
    command("adapt", "old", "moved", "--tokenizer", tokenizers / "new-unigram")
    moved = restore("moved")
    row = moved.model.get_output_embeddings().weight[moved.tokenizer.mask_id]
    assert torch.equal(row, model.get_output_embeddings().weight[Tokenizer("old").mask_id])
    write_csv("train.csv", labelled_rows(20))
    finetune("moved", "train_file=train.csv", "max_duration=1ba", "max_seq_len=32", "allow_unknown=true")
    command("adapt", "runs/classification", "again", "--tokenizer", tokenizers / "new-bpe", "--layers", 1)
    assert restore("again").model.config.id2label == {0: "high", 1: "low"}


def figures(output, when):
    (line,) = (line for line in output.splitlines() if line.startswith(f"{when}: "))
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_the_text_fits_the_new_tokens_bias_alone_and_the_figures_are_printed(tokenizers, capsys):
    published(tokenizers, "bert")
    command("adapt", "old", "plain", "--tokenizer", tokenizers / "new-wordpiece")
    command("adapt", "old", "fitted", "--tokenizer", tokenizers / "new-wordpiece", "--dataset", tokenizers / "new.txt")
    output = capsys.readouterr().out
    plain_loss, fitted_loss = figures(output, "output bias")
    assert fitted_loss < plain_loss
    assert figures(output, "after")[-1] == fitted_loss
    assert figures(output, "after")[0] < figures(output, "before")[0]
    assert output.count("bits per character") == 2
    (plain_rows, plain_bias), (rows, bias) = rows_of("plain"), rows_of("fitted")
    assert torch.equal(rows, plain_rows)
    assert (bias == plain_bias).tolist() == match_tokens(Tokenizer("old"), Tokenizer("plain")).is_shared


def test_a_fit_that_measures_worse_is_dropped(tokenizers, capsys, monkeypatch):
    fit = sample.fitted_correction
    monkeypatch.setattr(sample, "fitted_correction", lambda *arguments: -fit(*arguments))
    published(tokenizers, "bert")
    command("adapt", "old", "plain", "--tokenizer", tokenizers / "new-wordpiece")
    command("adapt", "old", "tried", "--tokenizer", tokenizers / "new-wordpiece", "--dataset", tokenizers / "new.txt")
    assert "the plain mean is kept" in capsys.readouterr().out
    torch.testing.assert_close(rows_of("tried"), rows_of("plain"), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["mosaic", "roberta", "xlm-roberta"])
def test_added_words_save_the_most_tokens_and_all_else_stays(tokenizers, kind):
    published(tokenizers, kind)
    old = Tokenizer("old")
    if kind == "mosaic":  # Its table has spare rows, for a token that is outside the tokenizer's own vocabulary.
        old.pretrained.add_tokens(["<extra>"])
        old.pretrained.save_pretrained("old")
        old = Tokenizer("old")
    lines = [f"the mousetalkmouse, the mousetalkmouse underwalkunder housewalk the {'a ' * n}" for n in range(60)]
    Path("domain.txt").write_text("\n".join(lines))
    command("adapt", "old", "new", "--add_tokens", 2, "--dataset", "domain.txt")
    new = Tokenizer("new")
    assert new.size == old.size + 2
    assert old.pretrained.get_vocab().items() <= new.pretrained.get_vocab().items()
    text = "the mousetalkmouse, underwalkunder"
    ids = transformers.AutoTokenizer.from_pretrained("new")(text, add_special_tokens=False).input_ids
    assert [token for token in ids if token >= old.size] == [old.size, old.size + 1]
    assert new.pretrained.decode(ids).replace(" ,", ",") == text
    usual = ["The walking mouse (here) is over a house."]
    assert new.encode(usual)[0].tolist() == old.encode(usual)[0].tolist()
    for before, after in zip(rows_of("old"), rows_of("new"), strict=True):
        assert torch.equal(after[: old.size], before[: old.size])
    pieces = old.encode([" mousetalkmouse"])[0].tolist()
    torch.testing.assert_close(rows_of("new")[0][old.size], rows_of("old")[0][pieces].mean(0))


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"])
def test_more_positions_leave_the_old_lengths_as_they_were(tokenizers, kind):
    published(tokenizers, kind)
    longest = restore("old").longest_input
    command("adapt", "old", "long", "--max_positions", 100)
    ids = torch.randint(5, 30, (100,), generator=torch.Generator().manual_seed(0)).tolist()
    assert torch.equal(logits_of("long", ids[:longest]), logits_of("old", ids[:longest]))
    assert logits_of("long", ids).isfinite().all()
    assert restore("long").longest_input == transformers.AutoTokenizer.from_pretrained("long").model_max_length == 100


def test_a_run_beyond_the_position_table_names_the_command_that_lets_it_train(tokenizers, capsys):
    published(tokenizers, "roberta")
    convert(tokenizers / "old.txt", "shards", "--tokenizer", "old", "--max_seq_len", 64, "--val_fraction", 0.1)
    run = ["data_local=shards", "max_seq_len=64", "device=cpu", "max_duration=1ba", "global_train_batch_size=4"]
    message = refusal(capsys, train, *run, "model.pretrained_model_name=old", recipe="domain-adaptation")
    assert "adapt MODEL OUT --max_positions 64" in message
    command("adapt", "old", "long", "--max_positions", 64)
    train(*run, "model.pretrained_model_name=long", recipe="domain-adaptation")
    assert len(metrics("runs/domain-adaptation")) == 1


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_student_computes_what_its_teacher_would_with_those_layers_alone(tokenizers, kind):
    model = published(tokenizers, kind)
    command("adapt", "old", "student", "--layers", 2)
    (layers,) = (part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == 4)
    del layers[1:3]
    ids = [*range(5, 25)]
    expected = model(input_ids=torch.tensor([ids])).logits[0]
    tokens = getattr(model.config, "real_vocab_size", None)  # An export has no padding rows.
    torch.testing.assert_close(logits_of("student", ids), expected[:, :tokens], atol=1e-5, rtol=1e-5)


def test_a_new_phase_may_change_modernberts_window(tokenizers, capsys):
    published(tokenizers, "modernbert")
    convert(tokenizers / "old.txt", "shards", "--tokenizer", "old", "--max_seq_len", 32, "--val_fraction", 0.1)
    run = ["load_path=old", "data_local=shards", "max_seq_len=32", "max_duration=1ba", "global_train_batch_size=4"]
    for window in (4, 16):
        changes = [f"model.model_config.local_attention={window}", f"save_folder={window}-tokens"]
        train(*run, *changes, "device=cpu", recipe="language-transfer")
    assert restore("16-tokens").model.config.local_attention == 16
    assert metrics("16-tokens", "eval_loss")[0]["eval_loss"] != metrics("4-tokens", "eval_loss")[0]["eval_loss"]


def test_layers_are_spread_evenly_and_keep_their_kind():
    assert spread([0] * 12, 4) == [0, 4, 7, 11]
    assert spread([0] * 6, 1) == [0]
    kinds = [layer % 3 == 0 for layer in range(22)]
    for count in range(1, 22):
        kept = spread(kinds, count)
        assert kept == sorted({*kept})
        assert [kinds[layer] for layer in kept] == kinds[:count]
    assert spread(kinds, 7) == [0, 4, 7, 9, 14, 17, 21]


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("bert", [], "nothing to change"),
        ("bert", ["--add_tokens", 5], "Name that with --dataset"),
        ("bert", ["--layers", 4], "has 4 layer(s)"),
        ("bert", ["--layers", 0], "above 0"),
        ("bert", ["--layers", 2, "--encoding", "cp1252"], "no effect without --dataset"),
        ("bert", ["--max_positions", 32], "already takes 32"),
        ("bert", ["--tokenizer", "old"], "already has the tokenizer"),
        ("mosaic", ["--max_positions", 4096], "no position table"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tokenizers, capsys, kind, flags, message):
    published(tokenizers, kind)
    assert message in refusal(capsys, command, "adapt", "old", "new", *flags)
    assert not Path("new").exists()
