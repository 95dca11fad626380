import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import ROOT, command, metrics, refusal, results, train, write_lines
from matplotlib.figure import Figure
from PIL import Image

from bert_recipes.checkpoints.reader import read_checkpoint
from bert_recipes.config.environment import as_comment
from bert_recipes.reporting.charts import charts
from bert_recipes.reporting.checksums import is_unedited_report
from bert_recipes.reporting.page import speed_rows
from bert_recipes.reporting.runs import load_runs

HOSTILE = "<img src=x onerror=alert(1)> $a_{$ &amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text)


def test_phases_restarts_and_differences_are_on_one_page_as_text(data, trained):
    train(*data, "stop_at=4ba")
    train(*data)
    train(*data, "load_path=runs/test", "max_seq_len=512", "max_duration=3ba")
    (run,) = load_runs("runs/test")
    assert [line["steps"] for line in run.steps] == list(range(1, 14))
    assert ([line["steps"] for line in run.restarts], [line["steps"] for line in run.phases]) == ([5], [10])
    assert run.steps[-1]["tokens_seen"] == sum(line["tokens"] for name in run.recipes for line in metrics(name))

    # A run of the first release, killed in the middle of a line, after a loss that was not finite.
    old = [{"step": step, "loss": loss, "lr": 0.1, "tokens": 5, "seconds": 1} for step, loss in ((1, 7.0), (2, None))]
    write_lines(Path(HOSTILE, "metrics.jsonl"), [*map(json.dumps, old), '{"step": 3, "lo'])
    write_lines(Path(HOSTILE, "recipe.yaml"), [as_comment([]), json.dumps({"text_column": f"</td>{HOSTILE}"})])
    write_lines(Path(HOSTILE, "failure.txt"), ["error: KeyError: <script>"])
    command("report", "--png", "runs/test", HOSTILE, trained / "tagger")
    page = Page("report.html")
    assert {
        f"2: {HOSTILE}",
        f"</td>{HOSTILE}",
        "failed. KeyError: see its failure.txt",
        "max_seq_len",
        "Validation f1",
    } <= {*page.texts}
    assert not {"img", "script", "link"} & {*page.tags}
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 20  # Six are of word order and its ties.
    assert len(Image.open("report.png").getcolors(1 << 20)) > 100


def write_run(folder, *lines, steps=3, first=1, **recipe):
    """Writes the log of some steps of 10 tokens and 36 seconds each, with `lines` after the steps that they name."""
    log = [{"step": step, "loss": 5.0, "tokens": 10, "seconds": 36} for step in range(first, first + steps)]
    write_lines(Path(folder, "metrics.jsonl"), map(json.dumps, sorted([*log, *lines], key=lambda line: line["step"])))
    write_lines(Path(folder, "recipe.yaml"), [json.dumps({"save_folder": "runs/a", **recipe})])


def test_four_phases_are_one_run_wherever_their_folders_lie(data):
    short = [*data, "max_duration=2ba", "eval_loader=null"]
    train(*short, "max_seq_len=16")
    train(*short, "max_seq_len=64", "load_path=runs/test")
    train(*short, "max_seq_len=128", f"load_path={Path.cwd()}/runs/test/phase2-64/latest-rank0.pt")
    train(*short, "max_seq_len=512", "load_path=runs/test/phase2-128", "save_folder=runs/long")
    shutil.move("runs", "copied")
    (run,) = load_runs("copied/long", "copied/test")
    assert [recipe["max_seq_len"] for recipe in run.recipes.values()] == [16, 64, 128, 512]
    assert [line["steps"] for line in run.steps] == list(range(1, 9))


def test_a_branch_is_a_run_of_its_own_that_begins_where_it_forks():
    write_run("runs/a", load_path="runs/a")
    write_run("runs/a/phase2-512", load_path="runs/a/ep0-ba3-rank0.pt")
    write_run("runs/a/phase2-128", first=2, load_path="runs/a/ep0-ba1-rank0.pt")
    write_run("runs/tuned", load_path="runs/a", save_folder="runs/tuned", train_file="train.csv")
    runs = load_runs("runs/a", "runs/a/phase2-512", "runs/tuned")
    assert {run.name: [line["tokens_seen"] for line in run.steps] for run in runs} == {
        "runs/a": [10, 20, 30, 40, 50, 60],
        "runs/a/phase2-128": [20, 30, 40],
        "runs/tuned": [10, 20, 30],
    }


def test_a_cooldown_branches_from_its_run_whose_log_it_has_copied():
    write_run("runs/a")
    write_run("runs/a/phase2-512", steps=4, load_path="runs/a")
    own = "runs/a/phase2-512/cooldown-4"
    write_run(own, steps=6, load_path=f"{own}/start.pt", save_folder=own)
    run, cooldown = load_runs("runs/a")
    assert [[line["steps"] for line in one.steps] for one in (run, cooldown)] == [[*range(1, 8)], [8, 9]]
    assert cooldown.title.endswith("/phase2-512/cooldown-4")
    assert len(load_runs(own)[0].steps) == 6


def test_a_change_of_data_is_listed_and_marked_with_each_streams_loss():
    mixed = {"step": 4, "loss": 5.0, "mix": {"main": 0.7, "<legal>": 0.3}}
    write_run("run", mixed, {"step": 4, "eval_loss": 4.5, "eval_loss/main": 4.25, "eval_loss/<legal>": 4.75})
    command("report", "run")
    texts = {*Page("report.html").texts}
    assert {"Data from step 4", "main 70.0%, <legal> 30.0%", "Last validation loss: <legal>", "4.7500"} <= texts
    axes = Figure().subplots()
    charts(load_runs("run"))["Loss and validation"][0](axes)
    assert [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == "-."] == [4]


def test_only_an_unedited_report_is_replaced(capsys):
    write_lines(Path("run/recipe.yaml"), ["run_name: new"])
    command("report", "run", "--png")
    assert is_unedited_report(Path("report.png"))
    page = Path("report.html").read_text()
    for name, text in (("report.png", "mine"), ("report.html", page.replace("</h1>", "</h1>My notes"))):
        Path(name).write_text(text)
        assert f"{name} is no earlier report" in refusal(capsys, command, "report", "run", "--png")
        assert Path(name).read_text() == text
    command("report", "run", "--overwrite")
    Path("report.html").write_text(page.rpartition("<!--")[0])  # Earlier releases wrote no checksum.
    command("report", "run")
    assert "My notes" not in Path("report.html").read_text()


def bands(chart):
    axes = Figure().subplots()
    chart(axes)
    return [(patch.get_x(), patch.get_width()) for patch in axes.patches], [text.get_text() for text in axes.texts]


def test_the_causal_stage_is_shaded_on_each_axis_and_in_each_phase():
    def causal(*steps):
        return [{"step": step, "loss": 5.0, "tokens": 10, "seconds": 36, "causal": True} for step in steps]

    write_run("runs/a", *causal(1, 2), first=3)
    write_run("runs/a/phase2-512", *causal(1), first=2, load_path="runs/a")
    by_steps, by_tokens, by_hours = charts(load_runs("runs/a"))["Loss and validation"]
    assert bands(by_steps) == ([(0, 2), (5, 1)], ["causal stage"])
    assert bands(by_tokens)[0] == [(0, 20), (50, 10)]
    assert bands(by_hours)[0] == [pytest.approx((0, 0.02)), pytest.approx((0.05, 0.01))]
    write_run("masked")
    assert bands(charts(load_runs("masked"))["Loss and validation"][0]) == ([], [])


def test_the_causal_stage_of_an_earlier_releases_run_is_marked():
    folder = ROOT / "tests/release/6c9e282/files/encoder-tiny"
    ((begin, end),) = load_runs(str(folder))[0].causal_stages
    assert (begin["steps"], end["steps"]) == (0, read_checkpoint(folder / "ep0-ba3-rank0.pt").record.causal_steps)
    command("report", folder)
    assert "causal stage" in Page("report.html").texts


def test_probes_and_streams_get_charts_and_their_names_stay_text():
    name = "<b>$a_{$ --> \x00"
    order = {"probe/word_order": 0.71, "probe/word_order/low": 0.66, "probe/word_order/high": 0.76}
    evaluation = {"step": 2, "eval_loss": 4.5, f"eval_loss/{name}": 4.0, "eval_accuracy": 0.25}
    write_run("run", evaluation, {"step": 2, **order, f"probe/{name}": None, "probe_seconds": 36}, {"step": 3, **order})
    (run,) = load_runs("run")
    assert [(line["tokens_seen"], line["hours"]) for line in run.probes] == [(20, 0.03), (30, 0.04)]
    command("report", "run")
    page = Page("report.html")
    assert {"4.5000", "25.00%", "0.710 (0.660 to 0.760)", "Validation loss: <b>$a_{$ --> ?"} <= {*page.texts}
    titles = [text for text in page.texts if text.startswith("Probe: ")]
    assert titles == ["Probe: word_order"] * 3 + ["Probe: <b>$a_{$ --> ?"] * 3
    assert page.tags.count("b") == 1  # The page has one of its own.


def test_a_finetuning_run_shows_its_own_metric_while_it_runs_and_afterwards(trained):
    shutil.copytree(trained / "tagger", "tagger", ignore=shutil.ignore_patterns("*.pt", "results.json"))
    assert load_runs("tagger")[0].metric == "f1"
    best = results(trained / "tagger")
    write_lines(Path("tagger/results.json"), [json.dumps({**best, "test": {"f1": 0.125, "samples": 9}})])
    command("report", "tagger")
    texts = Page("report.html").texts
    assert {"Best validation f1", f"{best['f1']:.4f} at step {best['step']}", "Test f1", "0.1250"} <= {*texts}
    assert not any("accuracy" in text for text in texts)


@pytest.mark.parametrize(
    ("slow", "words"),
    [
        ([{"late_rank": 0}], "1 for data"),
        ([{"late_rank": 0, "late_among": 2}], "1 for data on rank 0"),
        ([{"late_rank": 0}, {"late_rank": 1}], "1 for data on rank 0; 1 for data on rank 1"),
    ],
)
def test_a_late_rank_is_named_only_among_several(slow, words):
    write_run("run", *({"step": 4, "loss": 5.0, "late_cause": "data", **line} for line in slow))
    assert speed_rows(load_runs("run")[0])["Slow steps"] == words


def test_a_run_with_no_step_yet_has_a_page():
    write_lines(Path("run/recipe.yaml"), ["run_name: new"])
    command("report", "run", "-o", "pages/new.html")
    assert "no step yet" in Page("pages/new.html").texts


@pytest.mark.parametrize(("arguments", "message"), [(["nowhere"], "no metrics.jsonl"), (["a", "--png=b"], ".png")])
def test_a_mistake_is_named(capsys, arguments, message):
    assert message in refusal(capsys, command, "report", *arguments)
