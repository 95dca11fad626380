"""The commands of docs/long-runs.md, on a smaller model and with a hundredth of the steps."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    SMALL_ENCODER,
    assert_same_weights,
    command,
    convert,
    make_documents,
    metrics,
    train,
    write_lines,
)

SMALL = [*(key for key in SMALL_ENCODER if key.startswith("model.")), "global_train_batch_size=4", "device=cpu"]


@pytest.mark.slow
def test_the_page_works_as_written(corpus, tokenizer_dir, capsys):
    shutil.copytree(corpus, "my-corpus")
    write_lines(Path("legal/train.txt"), make_documents(20, seed=2))
    write_lines(Path("legal/val.txt"), make_documents(5, seed=3))
    convert("legal", "legal-corpus", "--tokenizer", tokenizer_dir)
    page = (ROOT / "docs/long-runs.md").read_text("utf-8").replace("850", "8").replace("1700", "16")
    for line in re.findall(r"^bert-recipes (.*)", page.replace("\\\n", ""), re.MULTILINE):
        name, *arguments = shlex.split(line)
        if name == "train":
            train(*arguments[1:], *SMALL, "probes=null", recipe=arguments[0])
        else:
            command(name, *arguments, *(["-n", 1] if name == "cooldown" else []))
    said = capsys.readouterr().out
    for quoted in re.search(r"```text\n(longer run.*)\n(.*)", page).groups():
        assert quoted in said
    assert "paired (95% interval)" in said
    assert json.loads(Path("my-model/config.json").read_text())["model_type"] == "modernbert"
    assert_same_weights("runs/long", "runs/planned")
    assert {"eval_loss/main", "eval_loss/legal"} <= metrics("runs/long", "eval_loss")[-1].keys()
