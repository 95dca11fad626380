"""A process that replaces an export is killed before each of its changes to the folder in turn."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from bert_recipes.inference.replacing import check_destination, replacing_export

CHANGES = ("os.rename", "os.remove", "os.link", "os.symlink", "os.mkdir", "os.rmdir")


def export_of(version, *names):
    config = json.dumps({"bert_recipes": {"files": ["config.json", *names], "version": version}})
    return {"config.json": config, **dict.fromkeys(names, version)}


OLD = export_of("old", "model.safetensors", "model.onnx")
NEW = export_of("new", "model.safetensors", "1_Pooling/config.json")


def export(out, files, overwrite):
    check_destination(out, overwrite)
    with replacing_export(out, "staged") as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def visible(out):
    files = {path.relative_to(out).as_posix(): path for path in out.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".")}


def is_killed(change, *arguments):
    if not (child := os.fork()):
        count = itertools.count()
        sys.addaudithook(
            lambda event, _: event in CHANGES and next(count) == change and os.kill(os.getpid(), signal.SIGKILL)
        )
        try:
            export(*arguments)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def refuse(*_):
    raise PermissionError


@pytest.mark.parametrize("has_links", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("before", [{}, OLD])
def test_a_kill_leaves_one_whole_export_and_the_rerun_succeeds(before, has_links, monkeypatch):
    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    theirs = {"notes.txt": "mine"} if before else {}
    seen = []
    for change in itertools.count():
        out = Path(f"out-{change}")
        if before:
            export(out, before, False)
            (out / "notes.txt").write_text("mine")
        if not is_killed(change, out, NEW, bool(before)):
            break
        seen.append(visible(out))
        is_whole = seen[-1] in (before | theirs, NEW | theirs)
        assert is_whole if has_links else is_whole or "config.json" not in seen[-1]
        # Once the mark of a first export is gone, that export counts as finished.
        export(out, NEW, bool(before) or (seen[-1] == NEW and not (out / ".export/first").exists()))
        assert visible(out) == NEW | theirs
        assert not any(path.is_symlink() or path.name.startswith(".") for path in out.rglob("*"))
    assert before | theirs in seen
    assert NEW | theirs in seen
