"""An export replaces nothing that it did not write, or that has been edited since, here or on the hub."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, refusal, tree

from bert_recipes.inference.earlier_cards import is_as_written

EARLIER = [path.parent for path in sorted(ROOT.glob("tests/release/*/files/*export/README.md"))]
PUSH = ["--push_to_hub", "us/model"]


def edited(name, content):
    if name == "config.json":
        return json.dumps({**json.loads(content), "id2label": {"0": "mine"}}).encode()
    return content + b"\nMy own words.\n"


def test_an_edit_to_any_file_is_refused_here_and_on_the_hub(trained, hub, capsys):
    source = trained / "pretrained"
    command("export", source, "out", *PUSH)
    written, uploaded = tree("out"), hub.repositories["us/model"]["files"]
    for name, content in written.items():
        uploaded[name] = edited(name, content)
        Path("out", name).write_bytes(uploaded[name])
        assert f"{name} in out changed" in refusal(capsys, command, "export", source, "out", "--overwrite")
        assert f"{name} in us/model changed" in refusal(capsys, command, "export", source, "new", "--overwrite", *PUSH)
        assert tree("out") == uploaded == written | {name: edited(name, content)}
        uploaded[name] = content
        Path("out", name).write_bytes(content)
    Path("out/README.md").unlink()  # As the message advises.
    del uploaded["README.md"]
    command("export", source, "out", "--overwrite", *PUSH)
    assert tree("out") == uploaded == written


def test_a_repository_with_the_users_files_needs_overwrite_and_keeps_its_card(trained, hub, capsys):
    words = ["export", trained / "pretrained", "out", *PUSH]
    theirs = {"README.md": b"# Ours", "tokenizer.json": b"{}", "model.onnx": b"graph"}
    for name, content in theirs.items():
        hub.repositories["us/model"] = {"private": True, "files": {name: content}}
        assert f"already holds {name}" in refusal(capsys, command, *words)
    hub.repositories["us/model"] = {"private": True, "files": (files := dict(theirs))}
    command(*words, "--overwrite")
    assert files == tree("out") | {"README.md": b"# Ours"}

    files["model.onnx"] = b"added to the export"
    command(*words, "--overwrite")
    assert "model.onnx in us/model is no file of an export" in refusal(capsys, command, *words, "--overwrite", "--onnx")
    assert (files["README.md"], files["model.onnx"]) == (b"# Ours", b"added to the export")


@pytest.mark.parametrize("folder", EARLIER, ids=lambda folder: f"{folder.parts[-3]}-{folder.name}")
def test_an_earlier_releases_card_shows_an_added_changed_or_dropped_line(folder):
    card = (folder / "README.md").read_text()
    assert is_as_written(card)
    assert is_as_written(card.replace("\n", "\r\n"))
    for old, new in (
        ("## Training", "Mine.\n\n## Training"),
        ("parameters.", "parameters. Mine."),
        ("tags:", "x: y\ntags:"),
    ):
        assert not is_as_written(card.replace(old, new))
    assert not is_as_written(card + "Mine.\n")
    assert not is_as_written(card.replace("## Recipe", ""))


def test_an_earlier_releases_export_is_replaced_unless_its_card_is_edited(trained, hub, capsys):
    words = ["export", trained / "pretrained", "out", "--overwrite", *PUSH]
    shutil.copytree(EARLIER[0], "out")
    card = tree("out")["README.md"]
    hub.repositories["us/model"] = {"private": True, "files": (files := tree("out") | {"README.md": card + b"Mine."})}
    Path("out/README.md").write_bytes(card + b"Mine.")
    assert "README.md in out changed" in refusal(capsys, command, *words)
    Path("out/README.md").write_bytes(card)
    assert "README.md in us/model changed" in refusal(capsys, command, *words)
    files["README.md"] = card
    command(*words)
    assert files == tree("out")
    assert files["README.md"] != card


def test_a_model_is_not_written_over_itself(capsys):
    shutil.copytree(EARLIER[0], "model")
    Path("link").symlink_to("model")
    for words in (["export", "model", "link"], ["adapt", "model", "model", "--layers", 1]):
        assert "is the model that is read" in refusal(capsys, command, *words, "--overwrite")
    assert tree("model") == tree(EARLIER[0])
