from pathlib import Path

import pytest
from helpers import write_lines

from bert_recipes.errors import UserError
from bert_recipes.suites.suite import load_suite

FILES = "train_file: t.conll, eval_file: d.conll"
PLAIN = f"seeds: [1, 2]\noptimizer: {{lr: 1.0e-4}}\ntasks: {{ner: {{recipe: token-classification, {FILES}}}}}"


def load(text, *overrides, models=("a",), path="suite.yaml"):
    return load_suite(str(write_lines(Path(path), [text])), models, overrides).jobs


@pytest.mark.parametrize(
    "text",
    [
        f"seeds: 2\noptimizer.lr: 1e-4\ntasks: {{ner: {{task: token_classification, {FILES}}}}}",
        "seeds: 2\nkind: conll\ntasks:\n  ner:\n    recipe: ner.yaml\n    train_file: t.${kind}",
        "tasks: {ner: {recipe: ner.yaml, seeds: [1, 2]}}",
    ],
)
def test_the_documented_ways_to_write_a_suite_give_the_same_jobs(text):
    alone = f"{{extends: token-classification, optimizer: {{lr: 1.0e-4}}, load_path: other, seed: 9, {FILES}}}"
    write_lines(Path("ner.yaml"), [alone])
    assert [job.recipe for job in load(text)] == [job.recipe for job in load(PLAIN)]


def test_a_task_goes_over_the_suite_a_model_over_both_and_the_command_line_over_all():
    text = "seed: 7\noptimizer.lr: 1\ntrain_file: t.csv\ntasks: {x: , y: {optimizer.lr: 2}}\n"
    text += "models: {small: {load_path: runs/b, optimizer.lr: 3}}"

    def rates(*overrides):
        return {job.name: job.recipe.optimizer.lr for job in load(text, *overrides)}

    assert rates() == {"x, a, seed 7": 1, "x, small, seed 7": 3, "y, a, seed 7": 2, "y, small, seed 7": 3}
    assert [*rates("tasks.y.optimizer.lr=5", "optimizer.lr=4").values()] == [4, 4, 5, 5]
    assert [*rates("tasks.x=null", "models.small=null")] == ["y, a, seed 7"]
    jobs = load(text, "tasks.x=null", models=["runs/b/", "random", "random:c"])
    assert [(job.folder, job.recipe.load_path, job.recipe.random_init, job.recipe.optimizer.lr) for job in jobs] == [
        ("runs/suite/small/y-seed7", "runs/b", False, 3),
        ("runs/suite/random-small/y-seed7", "runs/b", True, 3),
        ("runs/suite/random-c/y-seed7", "c", True, 2),
    ]


def test_a_file_may_lie_beside_the_suite_but_not_in_both_places():
    write_lines(Path("mine/t.conll"), [""])
    assert load(PLAIN, path="mine/suite.yaml")[0].recipe.train_file == "mine/t.conll"
    write_lines(Path("t.conll"), [""])
    with pytest.raises(UserError, match="both in this folder and in mine"):
        load(PLAIN, path="mine/suite.yaml")


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (PLAIN.replace("tasks", "taks"), "seeds=2", "Did you mean 'tasks'"),
        (PLAIN.replace("seeds", "seedz"), "parallel=true", "Did you mean 'seeds'"),
        (PLAIN.replace("recipe", "recipie"), "seeds=2", "task ner: Unknown key 'recipie'. Did you mean 'recipe'"),
        (PLAIN, "tasks.ner.trian_file=x", "Did you mean 'train_file'"),
        (PLAIN, "tasks.nerr.max_duration=1ep", "Did you mean 'tasks.ner'"),
        (PLAIN, "tasks.ner.task=tokn_classification", "Did you mean 'token_classification'"),
        (PLAIN, "tasks.ner.recipe=test/main", "does not fine-tune"),
        (PLAIN, "tasks.ner=null", "no task to run"),
        (PLAIN, "lr=1e-4", "Did you mean 'optimizer.lr'"),
        (PLAIN, "seeds=[1,1]", "each once"),
        (PLAIN, "seeds=42", r"seeds: \[42\]"),
        (PLAIN, "load_path=b", "differs from job to job"),
        (PLAIN, "models.a.eval_file=other", "would not compare"),
        (PLAIN + "\nseed: 3", "parallel=true", "both seeds and seed"),
        (PLAIN + "\nmodels: {A: }", "seeds=2", "would share"),
        ("tasks: [{train_file: a, eval_file: b}]", "seeds=2", "must be a section with an entry for each name"),
        ("tasks: {ner: ner.yaml}", "seeds=2", "tasks.ner is 'ner.yaml', but must be a section"),
        (PLAIN, "tasks.ner.dev=d.conll", "Unknown key 'dev'"),
        (PLAIN, "tasks.ner.save_folder=here", "differs from job to job"),
        (PLAIN, "tasks.ner.after=ner", "does not come before ner"),
        (PLAIN, "tasks.ner.afer=pos", "Did you mean 'after'"),
        ("tasks: {x: {dataset: org/name}}", "data_local=here", "each data_subset, but none is set"),
    ],
)
def test_a_mistake_is_named(text, override, message):
    with pytest.raises(UserError, match=message):
        load(text, override)


@pytest.mark.parametrize(
    ("models", "message"), [([], "No model"), (["random"], "random:MODEL"), (["a", "./a/"], "named twice")]
)
def test_a_mistake_in_the_models_is_named(models, message):
    with pytest.raises(UserError, match=message):
        load(PLAIN, models=models)
