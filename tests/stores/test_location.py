"""A folder on a disk and a folder in a store behave alike."""

import subprocess
import sys

import pytest

from bert_recipes.stores.location import Location, local_copy
from bert_recipes.stores.outages import retry


@pytest.fixture(params=["local", "remote"])
def folder(request):
    if request.param == "local":
        return Location.of("runs/a/")
    return Location.of(f"s3://{request.getfixturevalue('bucket').name}/runs/a/")


def test_files_are_written_listed_renamed_and_deleted(folder):
    assert str(folder).endswith("runs/a")
    assert (folder.names(), folder.read_text("note")) == ([], "")
    with pytest.raises(FileNotFoundError):
        folder.read_bytes("note")
    folder.write_text("note", "blåbær")
    folder.rename("note", "moved")
    assert (folder.names(), folder.read_text("moved")) == (["moved"], "blåbær")
    folder.delete("moved")
    folder.delete("moved")
    assert folder.names() == []


def test_a_working_file_is_persisted_and_reached_through_a_link(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    file = folder.working_folder("run") / "weights"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"123")
    folder.persist(file)
    folder.link("latest", "weights")
    with local_copy(f"{folder}/latest") as copy:
        assert copy.read_bytes() == b"123"
    with local_copy(f"{folder}/other") as copy:
        assert copy is None


def test_making_a_location_imports_no_client():
    code = "import sys, bert_recipes.stores.location as m; m.Location.of('s3://a/b'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "composer", "streaming", "botocore", "azure.core"} & {*modules}


def test_retrying_waits_as_told_and_then_raises_the_last_error(monkeypatch):
    pauses, failures = [], []
    monkeypatch.setattr("time.sleep", pauses.append)

    def pause_after(failure):
        failures.append((failure.count, failure.waited))
        return 2 * failure.count if failure.count < 3 else None

    with pytest.raises(ZeroDivisionError):
        retry(lambda: 1 / 0, pause_after)
    assert (pauses, failures) == ([2, 4], [(1, 0), (2, 2), (3, 6)])
