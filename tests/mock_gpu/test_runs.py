"""Whole runs on mock cards. They show what is asked of the device, and no value and no speed."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SMALL_ENCODER,
    command,
    convert,
    make_documents,
    make_tokenizer,
    metrics,
    saved_steps,
    shell,
    state,
    write_lines,
)
from mock_gpu import driver
from tasks.cases import pairs, questions, write_rows

# Heads of 64 channels, as all shipped models have.
SMALL = ["model.model_config.hidden_size=128", "optimizer.name=muon", "device_train_microbatch_size=auto"]
UNCOMPILED = ["model.compile=false", "model.attention_backend=sdpa"]
IS_LATEST = str(torch.version.cuda).startswith("13")
PRECISIONS = {"h100": "amp_bf16", "t4": "amp_fp16"}


def whole_job(corpus, trained, *overrides):
    """Pre-training, its resume, phase 2 and fine-tuning. The first three steps of each neither save nor evaluate."""
    run = ["train", "test/main", f"data_local={corpus}", *SMALL, *overrides]
    files = [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv", "global_train_batch_size=8"]
    files += ["optimizer.name=decoupled_adamw"]  # It would take Muon from its source.
    return {
        "pre-training": [*run, "stop_at=5ba"],
        "resume": run,
        "phase 2": [*run, "load_path=runs/test", "max_seq_len=512", "max_duration=5ba"],
        "fine-tuning": ["train", "classification", "load_path=runs/test", *files, "max_duration=1ep", *overrides],
    }


def assert_job_ran(counts, said, card):
    assert [step["step"] for step in counts["resume"]["steps"]] == [6, 7, 8, 9, 10]
    assert saved_steps("runs/test") == [5, 10]
    assert len(metrics("runs/test/phase2-512")) == 5
    assert Path("runs/classification/results.json").exists()
    assert said.count(f"precision: {PRECISIONS[card]} (") == 4
    assert {tensor.device.type for tensor in state("runs/test")["model"].values()} == {"cpu"}
    for name, run in counts.items():
        # Under fp16 the loss scaler reads once more, unless AdamW is fused.
        assert run["steps"][2]["syncs"] == (8 if card == "t4" and name != "fine-tuning" else 7), name
        assert sum(step["graphs"] for step in run["steps"]) == 0, name  # Nor does an evaluation compile.


@pytest.mark.parametrize("card", ["h100", pytest.param("t4", marks=pytest.mark.slow)])
def test_the_whole_job_runs_uncompiled(on_card, corpus, trained, card):
    counts, said = on_card(card, whole_job(corpus, trained, *UNCOMPILED))
    assert_job_ran(counts, said, card)
    step = counts["pre-training"]["steps"][2]
    assert step["optimizer_matrix_calls"] == 30  # Two shapes, five iterations, three products.
    assert step["matrix_calls"] == 30 + 3 * (2 * 4 + 2)  # Four layers a block and two in the head, with both gradients.
    if card == "t4":
        assert metrics("runs/test")[0].keys() >= {"loss_scale", "skipped"}
        # The probes run in fp32.
        assert counts["pre-training"]["launched"] == ["fmha_cutlassF_f32", "fmha_cutlassB_f16_aligned_64x64_k64"]


@pytest.mark.compiled
@pytest.mark.parametrize(("card", "backend", "graphs"), [("h100", "flex", 4), ("t4", "sdpa", 2)])
def test_the_whole_job_compiles_only_before_its_first_step(on_card, corpus, trained, card, backend, graphs):
    counts, said = on_card(card, whole_job(corpus, trained, "model.compile=auto"))
    assert_job_ran(counts, said, card)
    assert f"attention: {backend} (" in said
    assert "uncompiled" not in said, said
    # The blocks and FlexAttention each have a graph for training and one for evaluation.
    assert [counts[name]["start"]["graphs"] for name in ("pre-training", "resume", "phase 2")] == [graphs] * 3


@pytest.mark.compiled
def test_the_encoder_recipe_compiles_nothing_when_its_causal_stage_ends(on_card, corpus):
    run = ["train", "encoder-tiny", f"data_local={corpus}", *SMALL_ENCODER, *SMALL, "eval_interval=0ba", "probes=null"]
    counts, said = on_card("h100", {"run": run})
    assert f"attention: {'varlen' if IS_LATEST else 'flex'} (" in said
    assert "uncompiled" not in said, said
    assert [step["graphs"] for step in counts["run"]["steps"]] == [0] * 10
    assert [counts["run"]["steps"][index]["syncs"] for index in (2, 4)] == [7, 7]  # A causal step, and a masked one.


@pytest.mark.compiled
def test_a_base_step_on_an_h100_has_few_calls_and_the_memory_that_was_planned(on_card, capsys):
    tokenizer = make_tokenizer("tokenizer", [f"w{number}" for number in range(30517)])
    for split, count in (("train", 2100), ("val", 8)):
        write_lines(
            Path(f"text/{split}.txt"), [" ".join([text] * 63) for text in make_documents(count, 2)]
        )  # Full rows.
    convert("text", "corpus", "--tokenizer", tokenizer, "--max_seq_len", 128)
    run = ["mosaic-bert-base", "data_local=corpus", "optimizer.name=muon", "global_train_batch_size=512"]
    run += ["max_duration=4ba", "save_folder=null"]
    counts, said = on_card("h100", {"base": ["train", *run], "uncompiled": ["train", *run, "model.compile=false"]})
    step = counts["base"]["steps"][2]
    assert "microbatch: 512" in said
    graphs = 5 if IS_LATEST else 4  # The latest torch has a training graph for large batches, and one for small ones.
    assert (counts["base"]["start"]["graphs"], step["graphs"], step["syncs"]) == (graphs, 0, 7)
    assert (step["optimizer_matrix_calls"], step["matrix_calls"]) == (30, 192)
    assert "SoftMaxBackward" not in counts["base"]["launched"]  # The loss keeps no logits for a backward pass.
    capsys.readouterr()
    command("plan", *run, "--gpu", "h100", "--json")
    planned, uncompiled = json.loads(capsys.readouterr().out)["peak_memory_bytes"], counts["uncompiled"]["steps"][2]
    assert step["peak_bytes"] < planned == pytest.approx(uncompiled["peak_bytes"], rel=0.05)


@pytest.mark.parametrize("card", ["t4", pytest.param("h100", marks=pytest.mark.compiled)])
def test_the_last_step_is_saved_while_the_device_waits_for_a_lost_rank(on_card, corpus, card):
    """The mock hangs on a wait for the step's stream, and on a kernel in any other."""
    run = ["train", "test/main", f"data_local={corpus}", *SMALL, *UNCOMPILED, "grace_period=4s"]
    _, said = on_card(card, {"run": run}, status=143, STUCK_AT="3")
    assert "Step 2 is saved" in said
    assert saved_steps("runs/test") == [2]


@pytest.mark.skipif(not IS_LATEST, reason="the locked torch has no varlen_attn")
@pytest.mark.slow
def test_the_encoder_takes_torchs_own_flash_kernel_and_predicts_in_fp16(on_card, corpus):
    run = ["train", "encoder-tiny", f"data_local={corpus}", *SMALL_ENCODER, *SMALL, "model.compile=false"]
    predict = ["predict", "runs/test", "w1 w2", "--task", "embed", "--device", "gpu", "--json"]
    counts, said = on_card("h100", {"train": [*run, "probes=null", "eval_loader=null"], "predict": predict})
    assert "attention: varlen (the fastest here" in said
    assert counts["train"]["launched"] == ["flash_bwd_dq_dk_dv"]
    # Step 3 is saved as the last before the decay, and step 6 ends an epoch.
    assert [step["syncs"] for step in counts["train"]["steps"] if step["step"] in (1, 2, 4, 5)] == [7] * 4
    assert counts["predict"]["launched"] == ["flash_bwd_dq_dk_dv"]  # No attention ran in fp32.


@pytest.mark.compiled
def test_gradient_checkpointing_holds_in_the_compile_check(on_card, corpus):
    """Without checkpointing, the activations of such a microbatch would take ten times the card's memory."""
    sizes = {"num_hidden_layers": 48, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 32768}
    run = ["train", "encoder-tiny", f"data_local={corpus}", *(f"model.model_config.{k}={v}" for k, v in sizes.items())]
    run += ["model.gradient_checkpointing=true", "global_train_batch_size=256", "train_loader.dataset.epoch_size=256"]
    run += ["max_duration=2ba", "cooccurrence_embeddings=false", "probes=null", "eval_loader=null", "save_folder=null"]
    counts, said = on_card("t4", {"run": run})
    assert "microbatch: 128" in said
    assert "uncompiled" not in said, said
    assert [step["graphs"] for step in counts["run"]["steps"]] == [0, 0]


@pytest.mark.compiled
def test_the_gpu_report_gets_through_its_measurements(built_driver, corpus):
    """The GPU tests compare values, so that part cannot pass here."""
    variables = {**driver.variables(built_driver, "h100"), "PYTHONPATH": str(driver.HERE), "WAIVE_VALUES": "1"}
    flags = [
        "--parts",
        "benchmark",
        "training",
        "--corpus",
        corpus,
        "--seconds",
        2000,
        "--overrides",
        "max_duration=7ba",
    ]
    script = [sys.executable, ROOT / "scripts/gpu_report.py"]
    shell(*script, *flags, "global_train_batch_size=8", env=variables, timeout=2100)
    parts = json.loads(Path("gpu-report/report.json").read_text())["parts"]
    assert {row["model"] for row in parts["benchmark"]["result"]["results"]} == {"encoder", "modernbert"}
    assert all(parts["training"]["result"][name]["tokens_per_second"] > 0 for name in ("encoder", "modernbert"))


@pytest.mark.slow
def test_a_card_without_kernels_is_refused_at_once_with_the_stack_that_has_them(on_card, corpus):
    card, fix = ("v100", "make install STACK=locked") if IS_LATEST else ("rtx-5090", "make install-latest")
    _, said = on_card(card, {"run": ["train", "test/main", f"data_local={corpus}"]}, status=2)
    assert "has no kernels for the" in said
    assert fix in said
    assert not Path("runs").exists()


@pytest.mark.compiled
@pytest.mark.parametrize("card", PRECISIONS)
def test_the_doctor_gets_through_its_checks_and_its_benchmark(on_card, card):
    _, said = on_card(card, {"doctor": ["doctor"]})
    assert "ok       compiled blocks (encoder)" in said
    assert "ok       compiled blocks (MosaicBERT)" in said
    assert all(name in said for name in ("mosaic_bert", "stock_bert", "modernbert"))


@pytest.mark.compiled
def test_the_doctor_finds_that_the_mock_computes_nothing(built_driver):
    doctor = [sys.executable, "-m", "bert_recipes.cli.doctor", "--json"]
    report = json.loads(shell(*doctor, env=driver.variables(built_driver, "t4"), status=1, timeout=1200).stdout)
    passed = [check["name"] for check in report["checks"] if check["status"] == "ok"]
    assert (passed, report["results"]) == (["card, driver and torch"], [])


@pytest.mark.compiled
def test_the_other_tasks_keep_their_tensors_on_the_card(on_card, corpus, trained):
    source = f"load_path={trained}/pretrained"
    runs = {}
    for recipe, rows, keys in (
        ("question-answering", questions, [source, "max_seq_len=32"]),
        ("embedding", pairs, [source, "device_train_microbatch_size=2"]),
    ):
        write_rows(f"{recipe}.jsonl", rows(12))
        files = [f"{key}_file={recipe}.jsonl" for key in ("train", "eval", "test")]
        runs[recipe] = ["train", recipe, *files, *keys]
    teacher = [f"task.teacher={trained}/pretrained", "load_mode=weights", "freeze={patterns: '*.layer.*', until: 1ba}"]
    runs["distillation"] = ["train", "distillation", source, f"data_local={corpus}", *teacher, "probes=null"]
    short = ["max_duration=2ba", "global_train_batch_size=4", "eval_interval=0ba", *UNCOMPILED]
    counts, _ = on_card("h100", {name: [*words, *short] for name, words in runs.items()})
    assert [len(run["steps"]) for run in counts.values()] == [2, 2, 2]
