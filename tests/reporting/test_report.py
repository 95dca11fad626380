import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import command, metrics, refusal, train, write_lines
from PIL import Image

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
    write_lines(Path(HOSTILE, "recipe.yaml"), [json.dumps({"run_name": f"</td>{HOSTILE}"})])
    write_lines(Path(HOSTILE, "failure.txt"), ["error: <script>"])
    command("report", "--png", "runs/test", HOSTILE, trained / "tagger")
    page = Page("report.html")
    assert {f"2: {HOSTILE}", f"</td>{HOSTILE}", "failed, error: <script>", "max_seq_len", "Validation f1"} <= {
        *page.texts
    }
    assert not {"img", "script", "link"} & {*page.tags}
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 14
    assert len(Image.open("report.png").getcolors(1 << 20)) > 100


def test_a_run_with_no_step_yet_has_a_page():
    write_lines(Path("run/recipe.yaml"), ["run_name: new"])
    command("report", "run", "-o", "pages/new.html")
    assert "no step yet" in Page("pages/new.html").texts


@pytest.mark.parametrize(("arguments", "message"), [(["nowhere"], "no metrics.jsonl"), (["a", "--png=b"], ".png")])
def test_a_mistake_is_named(capsys, arguments, message):
    assert message in refusal(capsys, command, "report", *arguments)
