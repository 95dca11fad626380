import json
import shutil
import statistics
from pathlib import Path

import pytest
from helpers import ROOT, command, labelled_rows, refusal, results, write_csv, write_lines

from bert_recipes.suites import runner
from bert_recipes.suites.glue import load_glue
from bert_recipes.suites.suite import load_suite

ORIGINAL, OUT = Path(__file__).with_name("original.yaml"), Path("local-finetune-checkpoints/original")
FAILING = """
from composer import Callback

class Failing(Callback):
    def batch_start(self, state, logger):
        raise ValueError("It broke.")
"""
PUBLISHED = {
    "mnli": (5e-5, 5e-6, 48, "3ep", 1, None),
    "qqp": (3e-5, 3e-6, 16, "5ep", 1, None),
    "qnli": (1e-5, 1e-6, 16, "10ep", 1, None),
    "sst2": (3e-5, 3e-6, 16, "3ep", 3, None),
    "cola": (5e-5, 5e-6, 32, "10ep", 4, None),
    "rte": (1e-5, 1e-5, 16, "3ep", 5, "mnli"),
    "mrpc": (8e-5, 8e-6, 32, "10ep", 5, "mnli"),
    "stsb": (3e-5, 3e-6, 32, "10ep", 5, "mnli"),
}


@pytest.mark.parametrize(
    "load",
    [
        lambda: load_glue("mosaic-bert-base", []),
        lambda: load_glue("yamls/finetuning/glue/hf-bert-base.yaml", []),
        lambda: load_suite("glue", ["runs/mine"]),
    ],
)
def test_the_shipped_suite_is_the_published_one(load, capsys):
    jobs = load().jobs
    assert capsys.readouterr().err == ""
    for task, (lr, decay, batch, epochs, seeds, after) in PUBLISHED.items():
        own = [job for job in jobs if job.task == task]
        assert [job.recipe.seed for job in own] == [19, 8364, 717, 10536, 90166][:seeds]
        recipe = own[0].recipe
        assert (recipe.optimizer.lr, recipe.optimizer.weight_decay, recipe.global_train_batch_size) == (
            lr,
            decay,
            batch,
        )
        assert (str(recipe.max_duration), recipe.max_seq_len, recipe.data_subset) == (epochs, 256, task)
        assert ("mnli" in recipe.load_path) == bool(after)


@pytest.fixture
def suite(trained, tokenizer_dir):
    """The original's recipe, on a folder laid out as GLUE's own download."""
    pairs = [(text, "w1", label) for text, label in labelled_rows(9)]
    for name in (
        "MNLI/train",
        "MNLI/dev_matched",
        "MNLI/dev_mismatched",
        "RTE/train",
        "RTE/dev",
        "CoLA/train",
        "CoLA/dev",
    ):
        path = Path(f"glue/{name}.tsv")
        path.parent.mkdir(parents=True, exist_ok=True)
        if "CoLA" in name:
            write_csv(
                path, [("gj04", n % 2, "*" * (1 - n % 2), row[0]) for n, row in enumerate(pairs)], None, delimiter="\t"
            )
        else:
            write_csv(
                path, pairs, ("sentence1", "sentence2", "gold_label" if "MNLI" in name else "label"), delimiter="\t"
            )
    here = [f"tokenizer_name={tokenizer_dir}", "precision=fp32", "device=cpu", "data_local=glue", "max_duration=1ep"]
    return [
        "glue",
        ORIGINAL,
        f"starting_checkpoint_load_path={trained}/pretrained",
        "device_train_microbatch_size=64",
        *here,
    ]


def test_the_originals_recipe_runs_in_parallel_and_a_rerun_takes_only_what_is_left(suite, capsys, monkeypatch, trained):
    monkeypatch.setattr(runner, "_slots", lambda suite: ["0", "1"])
    mismatched = Path("glue/MNLI/dev_mismatched.tsv")
    whole = mismatched.read_text()
    mismatched.write_text(whole + "w1\tw2\tunseen\n")
    assert "line 11, has the label 'unseen'" in refusal(capsys, command, *suite)
    assert not OUT.exists()

    mismatched.write_text(whole)
    write_lines(Path("failing.py"), [FAILING])
    assert "1 of 4 job(s) failed" in refusal(capsys, command, *suite, "tasks.mnli.callbacks.x._target_=failing.Failing")
    assert "It broke." in (OUT / "mnli-seed19/log.txt").read_text()
    summary = results(OUT)
    assert (list(summary["tasks"]), summary["average"], len(summary["unfinished"])) == (["cola"], None, 3)

    command(*suite)
    output, summary = capsys.readouterr().out, results(OUT)
    assert "3 job(s) to run, 1 finished earlier" in output
    rte = [results(OUT / f"rte-seed{seed}") for seed in (19, 8364)]
    assert rte[0]["started_from"][0]["path"].endswith("mnli-seed19/latest-rank0.pt")
    scores = [100 * run["last"]["accuracy"] for run in rte]
    baselines = {name: 100 * own["accuracy"] for name, own in rte[0]["baselines"].items()}
    assert {name: own["score"] for name, own in summary["tasks"]["rte"]["baselines"].items()} == baselines
    assert f"majority {baselines['majority']:.1f}, linear {baselines['linear']:.1f}" in output
    assert [summary["tasks"]["rte"][key] for key in ("mean", "std")] == [
        statistics.mean(scores),
        statistics.stdev(scores),
    ]
    assert list(summary["tasks"]["mnli"]["metrics"]) == ["accuracy", "accuracy_2"]
    assert summary["average"] == statistics.mean(task["mean"] for task in summary["tasks"].values())
    assert f"{summary['average']:.1f}" in output
    collapse, overlap = results(OUT / "cola-seed19")["warnings"]  # All its output is in a log that few will read.
    assert all(f"cola, seed 19: {warning}" in output for warning in (collapse, overlap))
    assert {path.parent.name for path in OUT.glob("*/*.pt")} == {"mnli-seed19"}
    assert "another optimizer.lr" in refusal(capsys, command, *suite, "tasks.rte.optimizer.lr=1e-3")
    assert "model that it starts from" in refusal(
        capsys, command, *suite, f"starting_checkpoint_load_path={trained}/tagger"
    )


@pytest.mark.slow
def test_a_job_resumes_after_the_checkpoints_that_it_started_from_are_deleted(suite, capsys):
    run = [*suite, "--tasks=mnli,rte", "tasks.rte.seeds=[19]", "max_duration=2ba"]
    assert "1 of 2 job(s) failed" in refusal(capsys, command, *run, "tasks.rte.stop_at=1ba")
    for path in [*OUT.glob("mnli-seed19/*.pt")]:
        path.unlink()
    command(*run)
    assert results(OUT)["unfinished"] == []
    assert results(OUT / "rte-seed19")["started_from"][0]["path"].endswith("mnli-seed19/latest-rank0.pt")


@pytest.mark.slow
def test_the_suite_command_compares_models_on_glue(suite, trained, capsys):
    arguments = ["suite", "glue", trained / "pretrained", "random", "--tasks=mnli,rte", "seeds=[19]", *suite[3:]]
    assert "rte, " in refusal(capsys, command, *arguments, "tasks.rte.label_column=absent")
    command(*arguments, "save_num_checkpoints_to_keep=0")
    summary = results("runs/glue")
    assert [model["random"] for model in summary["models"].values()] == [False, True]
    folders = [Path(job["folder"]) for job in summary["jobs"]]
    assert [any(folder.glob("*.pt")) for folder in folders] == [True, True, False, False]
    assert summary["tasks"]["mnli"]["metric"] == "mean(accuracy, accuracy_2)"
    for mnli, rte, cell in zip(folders[:2], folders[2:], summary["tasks"]["mnli"]["models"].values(), strict=True):
        assert results(rte)["started_from"][0]["path"].endswith(f"{mnli}/latest-rank0.pt")
        last = results(mnli)["last"]
        assert cell["mean"] == pytest.approx((last["accuracy"] + last["accuracy_2"]) / 2)
    assert "is not GLUE's" in refusal(capsys, command, *suite, "save_folder=runs/glue")


def test_a_glue_recipe_goes_over_the_published_settings_and_may_name_its_own_files(capsys):
    mine = ["max_duration=1ep", "tasks.rte.max_duration=2ep", "tasks.rte.train_file=t.tsv", "tasks.mnli=null"]
    recipes = {job.task: job.recipe for job in load_glue("mosaic-bert-base", mine).jobs}
    assert [str(recipes[task].max_duration) for task in ("rte", "qqp")] == ["2ep", "1ep"]
    assert (recipes["rte"].dataset, recipes["rte"].load_path) == (None, "runs/mosaic-bert-base")
    assert capsys.readouterr().err.count("rte starts from the pre-trained model") == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--tasks=sst", "Did you mean 'sst2'"),
        ("--tasks=qqp", "no folder for qqp"),
        ("seed=3", "tasks.NAME.seeds"),
        ("tasks.rte.metrics=[]", "would have no score"),
        ("tasks.rte.trainer_kwargs.max_duraton=1ep", "Did you mean 'max_duration'"),
    ],
)
def test_a_mistake_is_named_before_any_job(suite, capsys, argument, message):
    assert message in refusal(capsys, command, *suite, argument)
    assert not OUT.exists()


def test_a_folder_that_the_last_release_finished_is_skipped_although_recipes_have_gained_keys(capsys):
    """released-job.json is RTE's job.json from commit ab7c6ac. It holds MNLI's as its `start`."""
    files, rte = ROOT / "tests/release/ab7c6ac/files", json.loads(ORIGINAL.with_name("released-job.json").read_text())
    for task, settings in (("mnli", rte["start"]), ("rte", rte)):
        write_lines(Path(f"out/{task}-seed19/job.json"), [json.dumps(settings)])
        shutil.copy(files / "tuned/results.json", f"out/{task}-seed19")
        for name in (settings["train_file"], *settings["eval_file"]):
            write_lines(Path(name), ["sentence1\tsentence2\tlabel"])
    glue = ["glue", "mosaic-bert-base", f"load_path={files}/export", "data_local=glue", "device=cpu"]
    glue += ["max_duration=1ba", "tasks.rte.seeds=[19]", "save_folder=out", "--tasks=mnli,rte"]
    write_lines(Path("out/results.json"), ['{"format_version": 1, "tasks": {}, "average": null, "unfinished": []}'])
    command(*glue)
    assert "GLUE: 0 job(s) to run, 2 finished earlier" in capsys.readouterr().out
    assert results("out")["tasks"]["rte"]["mean"] == 50
    assert any("metrics names accuracy_2" in warning for warning in results("out")["warnings"])
    # A key that the release lacked may keep its default, but a value for it is a change like any other.
    assert "classifier_dropout" in refusal(capsys, command, *glue, "model.model_config.classifier_dropout=0.3")
    assert "clipping" in refusal(capsys, command, *glue, "algorithms.gradient_clipping.clipping_threshold=1")
