"""The doctor on this machine's CPU. tests/mock_gpu runs its GPU part."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import command, shell, write_lines

from bert_recipes.benchmarks import Case, doctor
from bert_recipes.model import backends, cpu, heads
from bert_recipes.model.backends import Workload
from bert_recipes.optim import muon

SMALL = "from bert_recipes.benchmarks import doctor; doctor._CPU_CASE = doctor.Case(1, 128, 16, 2)"


@pytest.mark.slow
def test_a_sound_machine_passes_without_the_training_stack():
    for name in ("composer", "streaming", "omegaconf", "pydantic", "datasets", "torchmetrics"):
        write_lines(Path(f"blocked/{name}.py"), ["raise ImportError('not installed')"])
    program = f"{SMALL}; import runpy; runpy.run_module('bert_recipes.cli.doctor', run_name='__main__')"
    report = json.loads(
        shell(sys.executable, "-c", program, "--json", "--device", "cpu", env={"PYTHONPATH": "blocked"}).stdout
    )
    skipped = [check["name"] for check in report["checks"] if check["status"] != "ok"]
    for_gpus = ["attention: varlen", "attention: flash", "attention: flex", "compiled blocks"]
    assert report["ok"]
    assert skipped == [f"{name} ({model})" for model in ("encoder", "MosaicBERT") for name in for_gpus]
    assert "gloo gives the right sum on 2 rank(s)" in report["checks"][2]["detail"]
    assert [row["model"] for row in report["results"]] == ["mosaic_bert", "stock_bert", "modernbert", "encoder"]
    assert {row["precision"] for row in report["results"]} == {report["precision"]}


def test_a_wrong_kernel_is_named_and_nothing_is_timed(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_CPU_CASE", Case(1, 128, 16, 2))
    monkeypatch.setitem(
        backends.BACKENDS, "sdpa", lambda lengths, slopes, window: backends.sdpa(lengths, 0 * slopes, window)
    )
    monkeypatch.setattr(doctor, "sum_over_ranks", lambda backend, ranks: 1.0)  # The test above has real ranks.
    with pytest.raises(SystemExit, match="1"):
        command("doctor", "--device", "cpu")
    said = capsys.readouterr().out
    assert "failed   attention: sdpa (MosaicBERT): sdpa gives wrong outputs" in said
    assert "skipped  speed" in said


@pytest.mark.parametrize(
    ("check", "owner", "name", "faulty"),
    [
        ("loss", heads, "product", lambda x, weight, bias=None: x @ weight.T),
        ("model", cpu.GatedUnit, "backward", staticmethod(lambda ctx, grad: (grad, grad, None))),
        ("muon", doctor, "orthogonalise", lambda x, *_: x if x.dtype == torch.float32 else muon.orthogonalise(x)),
        ("training", muon.Muon, "step", lambda self: None),
    ],
)
def test_each_check_fails_on_a_fault_in_its_part(monkeypatch, check, owner, name, faulty):
    monkeypatch.setattr(owner, name, faulty)
    status, _ = getattr(doctor.Checks(Workload(torch.device("cpu"), torch.float32, 1, 64, 0.0)), check)()
    assert status == "failed"
