from dataclasses import replace
from pathlib import Path

import pytest
from helpers import write_lines

from bert_recipes.errors import UserError
from bert_recipes.suites.comparison import glue_table, suite_table, summarise_glue, summarise_suite
from bert_recipes.suites.ranking import summarise_sweep, sweep_table
from bert_recipes.suites.scores import Scores, compare
from bert_recipes.suites.suite import load_suite
from bert_recipes.suites.sweep import load_sweep


def scored(jobs, values, tests=()):
    tests = [{"f1": value} for value in tests] or [{}] * len(values)
    return {job: Scores("f1", {"f1": value}, test, []) for job, value, test in zip(jobs, values, tests, strict=False)}


def test_the_noise_is_that_of_welchs_test():
    # Equal variances of 1 in groups of three have 4 degrees of freedom.
    margin = pytest.approx(2.776 * (2 / 3) ** 0.5, abs=1e-3)
    assert compare([[3, 4, 5]], [[1, 2, 3]], False) == {"difference": 2, "margin": margin, "verdict": "within noise"}
    assert [compare([[4, 5, 6]], [[1, 2, 3]], lower)["verdict"] for lower in (False, True)] == ["better", "worse"]
    assert compare([[4]], [[1, 2, 3]], False)["verdict"] is None


def test_a_suites_table_prefers_test_scores_and_says_what_is_missing():
    write_lines(Path("suite.yaml"), ["train_file: t.csv", "tasks: {x: , y: }"])
    jobs = load_suite("suite.yaml", ["runs/mine", "org/theirs"]).jobs
    scores = scored(jobs[:6], [0.5] * 6, tests=[0.7, 0.71, 0.72, 0.9, 0.91, 0.92])
    scores |= scored(jobs[6:], [0.4, 0.5, 0.6, 0.45, 0.55, 0.65])
    table = suite_table(summarise_suite(jobs, scores, {}))
    assert [table.header, *table.rows] == [
        ["task", "metric", "split", "mine", "theirs"],
        ["x", "f1", "test", "0.7100 ± 0.0100", "0.9100 ± 0.0100 better"],
        ["y", "f1", "validation", "0.5000 ± 0.1000", "0.5500 ± 0.1000 within noise"],
        ["average of 2", "", "", "0.6050 ± 0.0502", "0.7300 ± 0.0502 better"],
    ]
    del scores[jobs[-1]]
    table = suite_table(summarise_suite(jobs, scores, {jobs[-1]: "It diverged."}))
    assert table.rows[-1][-1] == "0.5000 ± 0.0707 (2 of 3 seeds) within noise"
    assert table.notes[-1] == "Failed: y, org/theirs, seed 3: It diverged."


def test_a_sweep_ranks_by_validation_with_its_seeds_together_and_failures_last():
    fixed = ["load_path=m", "train_file=t.csv"]
    jobs = load_sweep("classification", [*fixed, "optimizer.lr=1e-3,2e-3,3e-3,4e-3", "seed=1,2"]).jobs
    scores = scored(jobs, [0.5, 0.6, 0.6, 0.7, 0.9], tests=[0.9, 0.9, 0.1, 0.1, 0.5])
    failed = dict.fromkeys(jobs[5:], "It diverged.")
    assert sweep_table(summarise_sweep(jobs, scores, failed)).rows == [
        ["1", "optimizer.lr=2e-3", "0.6500 ± 0.0707", "0.1000 ± 0.0000", ""],
        ["2", "optimizer.lr=1e-3", "0.5500 ± 0.0707", "0.9000 ± 0.0000", "within noise"],
        ["3", "optimizer.lr=3e-3", "0.9000", "0.5000", "1 of 2 seeds"],
        ["-", "optimizer.lr=4e-3", "-", "", "failed"],
    ]
    with pytest.raises(UserError, match="Did you mean 'f1'"):
        summarise_sweep(jobs, scores, failed, by="F1")
    jobs = load_sweep("classification", [*fixed, "eval_file=a.csv,b.csv"]).jobs
    assert "differ in eval_file" in str(sweep_table(summarise_sweep(jobs, scored(jobs, [1, 0]), {})))


def test_a_collapsed_model_is_marked_and_never_the_best():
    jobs = load_sweep("classification", ["load_path=m", "train_file=t.csv", "optimizer.lr=1e-3,2e-3", "seed=1,2"]).jobs
    scores = scored(jobs, [0.8, 0.8, 0.8, 0.6])
    scores |= {job: replace(scores[job], collapsed=True) for job in jobs[:3]}
    rows = sweep_table(summarise_sweep(jobs, scores, {})).rows
    assert [(row[1], row[-1]) for row in rows] == [
        ("optimizer.lr=2e-3", "1 of 2 collapsed"),
        ("optimizer.lr=1e-3", "within noise, collapsed"),
    ]
    assert "Best:" not in str(sweep_table(summarise_sweep(jobs[:2], scores, {})))

    jobs = load_suite("glue", ["m"], ["seeds=[1]"], ["mnli"]).jobs
    scores = {jobs[0]: Scores("accuracy", {}, {}, [], {"accuracy": 0.3, "accuracy_2": 0.3}, collapsed=True)}
    assert suite_table(summarise_suite(jobs, scores, {})).rows[0][-1] == "0.3000 (collapsed)"
    assert glue_table(summarise_glue(jobs, scores, {})).rows[0][-2].endswith("(collapsed)")
