"""Our metrics against what scikit-learn, SciPy and seqeval gave. `record_references.py` has the cases."""

import json
from pathlib import Path

import numpy as np
import pytest

from bert_recipes.labelled.spans import has_entities
from bert_recipes.tasks.classification.metrics import COMPARISONS, Classes
from bert_recipes.tasks.tag_scores import Entities

CASES = [json.loads(line) for line in Path(__file__).with_name("references.jsonl").read_text().splitlines()]


def comparison_of(case, copies=None):
    """With `copies`, each row or sentence is repeated that often."""
    lengths = case.get("lengths", [1] * len(case["true"]))
    units = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    units = [unit for unit, count in zip(units, copies or [1] * len(units), strict=True) for _ in range(count)]
    predicted, true = (np.array(case[side])[np.concatenate(units)] for side in ("predicted", "true"))
    are_entities = case["problem"] == "tagging" and has_entities(case["names"])
    kind = Entities if are_entities else COMPARISONS.get(case["problem"], Classes)
    return kind(case["names"], predicted, true, np.repeat(np.arange(len(units)), [*map(len, units)]))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["problem"])
def test_scores_are_those_of_the_reference_libraries(case):
    comparison = comparison_of(case)
    assert comparison.scores() == pytest.approx(case["scores"], abs=1e-12)
    breakdown = comparison.breakdown()
    classes = breakdown.get("per_class", {}).values()
    ours = [own[key] for own in classes for key in ("precision", "recall", "f1", "support")]
    assert ours == pytest.approx(np.ravel(case.get("per_class", [])).tolist())
    if case["problem"] == "multi_label":
        assert [own["confusion"] for own in classes] == case["confusion"]
    elif case["problem"] == "single_label":
        assert breakdown["confusion"]["counts"] == case["confusion"]


@pytest.mark.parametrize("case", CASES[-8:], ids=lambda case: case["problem"])
def test_weights_count_as_copies_of_rows(case):
    comparison = comparison_of(case)
    copies = np.random.default_rng(0).integers(0, 4, comparison.units)
    assert comparison.weighted_scores(copies) == pytest.approx(comparison_of(case, copies.tolist()).scores())


def test_an_entity_with_other_ends_is_missed_once_and_invented_once():
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    true, predicted = np.array([1, 2, 0, 3, 1]), np.array([1, 0, 0, 1, 1])
    confusion = Entities(names, predicted, true, np.zeros(5, int)).breakdown()["confusion"]
    assert confusion == {"labels": ["LOC", "PER", "O"], "counts": [[0, 1, 0], [0, 1, 1], [0, 1, 0]]}
