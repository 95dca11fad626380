"""A source's trained head is kept wherever its outputs fit. A run's first step has a rate of 0, and changes nothing."""

import pytest
import torch
from helpers import finetune, labelled_rows, make_tokenizer, state, tagged_sentences, write_conll, write_csv
from transformers import AutoConfig, AutoModelForSequenceClassification

import bert_recipes
from bert_recipes.labelled.labels import Labels
from bert_recipes.tasks.classification.heads import carry_head, output_layer

RUN = "runs/classification"
TEXTS = [text for text, _ in labelled_rows(12)]


def classifier(kind, names):
    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    own = {
        "xlm": {"pad_index": 0},
        "distilbert": {"hidden_dim": 16},
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "eos_token_id": 3},
    }.get(kind, {"intermediate_size": 16})
    config = AutoConfig.for_model(kind, **sizes, **own, id2label=dict(enumerate(names)), initializer_range=0.5)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


def published(kind, names):
    model = classifier(kind, names)
    model.save_pretrained(make_tokenizer("source"))
    return model


def tuned(source, labels, *overrides):
    write_csv("a.csv", zip(TEXTS, labels * 6, strict=False))
    finetune(source, "train_file=a.csv", "eval_file=a.csv", "max_duration=1ba", *overrides)
    return bert_recipes.load_model(RUN)


@torch.no_grad()
def logits(model):
    inputs = bert_recipes.load_tokenizer(RUN)(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    return model(**inputs).logits


@pytest.mark.parametrize(
    ("known", "problem", "names", "rows"),
    [
        ("a b c", "single_label", "c a b", [2, 0, 1]),
        ("a b c", "single_label", "a c", [0, 2]),
        ("a b c", "single_label", "a new c", [0, 1, 2]),  # The mean of 0 and 2.
        ("POSITIVE NEGATIVE", "single_label", "negative positive", [1, 0]),
        ("a A b", "single_label", "A b", [1, 2]),
        ("a b", "single_label", "b c", None),
        ("a b", "multi_label", "b c", [1, 1]),
        ("a b", "regression", "score", None),
        ("O B-PER I-PER", "tagging", "O per_i per_b", [0, 2, 1]),
        ("0 1", "single_label", "0 1", [0, 1]),
        ("0 1", "single_label", "0 1 2", None),
        ("LABEL_0 LABEL_1", "single_label", "0 1", None),
        ("LABEL_0 LABEL_1 LABEL_2", "single_label", "LABEL_0 LABEL_1", None),
        ("LABEL_0 LABEL_1 LABEL_2", "multi_label", "label_1 other", None),
        ("LABEL_0", "single_label", "1 0", [0.5, -0.5]),
        ("LABEL_0", "single_label", "irrelevant relevant", [-0.5, 0.5]),
        ("spam", "single_label", "ham spam", [-0.5, 0.5]),
        ("LABEL_0", "single_label", "LABEL_0 LABEL_1", None),
        ("LABEL_0", "single_label", "cat dog", None),
    ],
)
def test_which_outputs_fit(known, problem, names, rows):
    """Each of the source's outputs holds its own number, but a lone one holds 1."""
    known, names = known.split(), names.split()
    weights = {"classifier.bias": torch.arange(len(known)) + float(len(known) == 1)}
    is_kept = carry_head(weights, known, classifier("bert", names), Labels(problem, names, None))
    assert (weights["classifier.bias"].tolist() if weights else None, is_kept) == (rows, bool(rows))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert", "xlm"])
def test_a_published_classifier_keeps_its_answers_when_labels_are_added_and_left_out(kind, capsys):
    source = published(kind, ["Spam", "other", "ham"])
    model = tuned("source", ["ham", "phishing", "spam"])
    assert "head: kept for ham, spam; new for phishing; without the source's other" in capsys.readouterr().out
    torch.testing.assert_close(logits(model)[:, [0, 2]], logits(source)[:, [2, 0]], atol=1e-4, rtol=1e-4)
    assert 1 not in logits(model).argmax(1)


@pytest.mark.parametrize(
    ("kind", "layer"), [("electra", "classifier.out_proj"), ("bart", "classification_head.out_proj")]
)
def test_a_head_of_the_same_shape_for_other_labels_is_dropped(kind, layer):
    model = classifier(kind, ["a", "b"])
    weights = model.state_dict()
    assert output_layer(model) == layer
    assert not carry_head(weights, ["c", "d"], model, Labels("single_label", ["a", "b"], None))
    assert f"{layer}.weight" not in weights


@pytest.mark.parametrize(("overrides", "rows"), [("labels=[low,high]", [1, 0]), ("random_init=true", None)])
def test_our_classifier_keeps_its_head_in_another_order(trained, overrides, rows):
    after = tuned(trained / "classifier/latest-rank0.pt", ["low", "high"], overrides).classifier.weight
    before = state(trained / "classifier")["model"]["model.classifier.weight"]
    assert torch.equal(after, before[rows]) if rows else not torch.isin(after, before).any()


def test_a_tagger_still_finds_its_entities_when_a_type_is_added(trained):
    write_conll("a.conll", [*tagged_sentences(8), [("w7", "B-DATE")]])
    run = ["train_file=a.conll", "eval_file=a.conll", "max_duration=1ba", "save_folder=run"]
    finetune(trained / "tagger", *run, recipe="token-classification")
    found = bert_recipes.predict("run", "w4 w1 w2 w6 w3")
    assert [(entity["entity_group"], entity["word"]) for entity in found] == [("PER", "w1 w2"), ("LOC", "w3")]


def test_a_rerankers_output_becomes_the_chance_of_1():
    source = published("bert", ["LABEL_0"])
    torch.testing.assert_close(logits(tuned("source", [0, 1])).softmax(1)[:, 1], logits(source)[:, 0].sigmoid())


def test_a_rerankers_output_keeps_its_order_on_the_scale_of_the_scores():
    source = published("roberta", ["LABEL_0"])
    after, before = logits(tuned("source", [0.4, 0.6])), logits(source)
    assert torch.equal(after.argsort(0), before.argsort(0))
    assert (float(after.mean()), float(after.std(correction=0))) == pytest.approx((0.5, 0.1), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        (["a", "a", "a", "b"], ["class_weights=null"], [0.75, 0.25]),
        (["a", "a", "a", "b"], [], [0.5, 0.5]),
        (["['a']", "['a']", "['a', 'b']", "[]"], [], [0.75, 0.25]),
        (["['a']", "['a']", "['a', 'b']", "[]"], ["class_weights=balanced"], [0.5, 0.5]),
    ],
)
def test_a_new_head_starts_at_the_best_constant_answer(trained, labels, keys, expected):
    model = tuned(trained / "pretrained", labels, *keys)
    bias = model.classifier.bias.detach()
    assert (bias.sigmoid() if "[]" in labels else bias.softmax(0)).tolist() == pytest.approx(expected)


def test_a_new_tagger_starts_at_the_shares_of_its_tokens_tags(trained):
    write_conll("a.conll", [[("w1 w2", "B-PER"), ("w3", "I-PER"), *[("w4", "O")] * 7]])
    keys = ["train_file=a.conll", "eval_file=a.conll", "max_duration=1ba", f"save_folder={RUN}"]
    finetune(trained / "pretrained", *keys, recipe="token-classification")
    model = bert_recipes.load_model(RUN)
    shares = dict(zip(model.config.id2label.values(), model.classifier.bias.softmax(0).tolist(), strict=True))
    assert shares == pytest.approx({"O": 0.7, "B-PER": 0.1, "I-PER": 0.2})
