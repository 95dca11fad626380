"""Records what scikit-learn, SciPy and seqeval give on random and degenerate cases. It imports nothing of ours.

pip install scikit-learn seqeval && python tests/evaluation/record_references.py
"""

import json
import random
import warnings
from pathlib import Path

import numpy as np
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics

warnings.simplefilter("ignore")
rng = random.Random(0)
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "E-LOC", "S-LOC"]


def per_class(true, predicted, count):
    return np.array(metrics.precision_recall_fscore_support(true, predicted, labels=range(count))).T.tolist()


def classes(true, predicted, count):
    scores = {
        "accuracy": metrics.accuracy_score(true, predicted),
        "f1": metrics.f1_score(true, predicted, average="binary" if count == 2 else "macro"),
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
        "matthews": metrics.matthews_corrcoef(true, predicted),
    }
    case = {"problem": "single_label", "names": [*map(str, range(count))], "true": true, "predicted": predicted}
    confusion = metrics.confusion_matrix(true, predicted, labels=range(count)).tolist()
    return {**case, "scores": scores, "per_class": per_class(true, predicted, count), "confusion": confusion}


def label_sets(true, predicted):
    scores = {
        "f1": metrics.f1_score(true, predicted, average="micro"),
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
        "accuracy": metrics.accuracy_score(true, predicted),
    }
    case = {"problem": "multi_label", "names": ["a", "b", "c"], "true": true, "predicted": predicted}
    confusion = metrics.multilabel_confusion_matrix(true, predicted).tolist()
    return {**case, "scores": scores, "per_class": per_class(true, predicted, 3), "confusion": confusion}


def numbers(true, predicted):
    scores = {  # SciPy gives NaN for a constant side, where our convention is that of Matthews: 0.
        "spearman": np.nan_to_num(stats.spearmanr(true, predicted)[0]),
        "pearson": np.nan_to_num(stats.pearsonr(true, predicted)[0]),
        "mse": metrics.mean_squared_error(true, predicted),
    }
    return {"problem": "regression", "names": ["score"], "true": true, "predicted": predicted, "scores": scores}


def entities(true, predicted):
    named = [[[TAGS[tag] for tag in sentence] for sentence in side] for side in (true, predicted)]
    scores = {name: getattr(seqeval, f"{name}_score")(*named) for name in ("f1", "precision", "recall", "accuracy")}
    rates = seqeval.sequence_labeling.precision_recall_fscore_support(*named)
    sides = {"true": [*np.concatenate(true).tolist()], "predicted": [*np.concatenate(predicted).tolist()]}
    case = {"problem": "tagging", "names": TAGS, **sides, "lengths": [*map(len, true)]}
    return {**case, "scores": scores, "per_class": np.array(rates).T.tolist()}


def noisy(values, choices):
    return [value if rng.random() < 0.6 else rng.choice(choices) for value in values]


cases = [
    classes([0] * 96 + [1] * 4, [0] * 100, 2),
    classes([1] * 96 + [0] * 4, [1] * 100, 2),
    classes([0, 0, 0], [0, 0, 0], 2),
    classes([1, 1, 1], [1, 1, 0], 2),
    classes([0, 1], [1, 0], 2),
    classes([2], [2], 3),
    classes([0, 1, 2, 2], [2, 2, 2, 2], 4),
    label_sets([[0, 0, 0]] * 2, [[0, 0, 0]] * 2),
    label_sets([[1, 0, 0], [1, 1, 0]], [[0, 0, 0]] * 2),
    numbers([1, 2, 3], [2, 2, 2]),
    numbers([1, 1, 1], [1, 2, 3]),
    numbers([1, 2], [5, 3]),
    entities([[0, 0]], [[0, 0]]),
    entities([[1, 2], [0]], [[0, 0], [0]]),
    entities([[0, 0]], [[1, 3]]),
    entities([[0, 1], [2, 0]], [[0, 1], [1, 0]]),
]
for count in (2, 2, 3, 7):
    true = rng.choices(range(count), k=25)
    cases.append(classes(true, noisy(true, range(count)), count))
    true = [rng.choices((0, 1), k=3) for _ in range(8)]
    cases.append(label_sets(true, [noisy(row, (0, 1)) for row in true]))
    true = rng.choices(range(6), k=12)
    cases.append(numbers(true, noisy(true, (0.5, 2, 7.25))))
    true = [rng.choices(range(len(TAGS)), k=rng.randint(1, 9)) for _ in range(8)]
    cases.append(entities(true, [noisy(row, range(len(TAGS))) for row in true]))
Path(__file__).with_name("references.jsonl").write_text(
    "".join(json.dumps(case, default=float) + "\n" for case in cases)
)
