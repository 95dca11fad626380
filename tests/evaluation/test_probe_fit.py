import json
import sys

import numpy as np
import pytest
from helpers import BIN, shell

from bert_recipes.evaluation.linear_probe import Example, LinearProbe, ProbeData, fit_and_predict

WITH_SKLEARN = BIN.parent / "embeddings"
_REFERENCE = """
import json, sys, numpy
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8, max_iter=1000))
cases = [numpy.load(name) for name in sys.argv[1:]]
print(json.dumps([model.fit(case["train"], case["labels"]).predict(case["dev"]).tolist() for case in cases]))
"""


@pytest.mark.skipif(not (WITH_SKLEARN / "sklearn").exists(), reason="scikit-learn is not installed beside the stack")
def test_the_fit_is_that_of_scikit_learn():
    """The classes are uneven and have gaps in their numbers, and one feature is constant."""
    rng = np.random.default_rng(0)
    ours = []
    for name, classes in (("two", [0, 0, 0, 1]), ("several", [0, 0, 2, 3, 7])):
        labels = rng.choice(classes, 1060)
        rows = (rng.normal(size=(8, 12))[labels] * 0.4 + rng.normal(size=(1060, 12))) * np.arange(12) + 5
        case = {"train": rows[:60].astype(np.float32), "labels": labels[:60], "dev": rows[60:].astype(np.float32)}
        np.savez(name, **case)
        ours.append(fit_and_predict(**case))
    done = shell(sys.executable, "-c", _REFERENCE, "two.npz", "several.npz", env={"PYTHONPATH": str(WITH_SKLEARN)})
    assert (np.array(ours) != json.loads(done.stdout)).sum(1).max() <= 1


def test_entity_f1_counts_whole_entities_within_sentences(tokenizer):
    rows = [Example(["w1"] * 3, [1, 2, 0]), Example(["w1"] * 2, [0, 1]), Example(["w1"] * 2, [2, 0])]
    probe = LinearProbe(ProbeData(rows, rows, ["O", "B-PER", "I-PER"], tagging=True), tokenizer, 16)
    # Of three true entities, the first is found too short, the second is found, and the third is missed.
    assert probe._entity_f1(np.array([1, 0, 0, 0, 1, 0, 0])).value == pytest.approx(2 * 1 / (2 + 3))
