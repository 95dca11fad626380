import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    WORDS,
    assert_same_run,
    command,
    finetune,
    make_tokenizer,
    metrics,
    refusal,
    results,
    state,
    train,
)
from ranks import finish_on_ranks
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import BertConfig, BertForMaskedLM, BertModel

from bert_recipes.config.load import load_recipe
from bert_recipes.encoders.loading import restore
from bert_recipes.training.building import build_objective
from bert_recipes.training.resolve import resolve

RUN = "runs/distillation"
SIZES = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def teacher(tokenizer_dir, kind=BertForMaskedLM, seed=0, **changes):
    torch.manual_seed(seed)
    model = kind(BertConfig(vocab_size=100, initializer_range=0.3, **SIZES, **changes))
    shutil.copytree(tokenizer_dir, "teacher", dirs_exist_ok=True)
    model.save_pretrained("teacher")
    return model.eval()


@pytest.fixture
def run(data, trained):
    start = [f"load_path={trained}/pretrained", "load_mode=weights", "task.teacher=teacher"]
    return [*data, *start, "max_duration=4ba", "global_train_batch_size=8", "precision=fp32", "eval_interval=0ba"]


def test_the_loss_is_hintons_at_any_microbatch(run, trained, tokenizer_dir):
    wise, student = teacher(tokenizer_dir), restore(f"{trained}/pretrained").model
    run += [*NO_DROPOUT, "task.temperature=3", "task.teacher_weight=0.8", "max_duration=1ba"]
    batch = next(iter(resolve(load_recipe("distillation", run)).train_loader))
    total = 0.0
    for row in batch.split(1):
        ids = torch.tensor(row.input_ids)[None]
        ours, theirs = (model(ids).logits[0, row.positions, :100] for model in (student, wise))
        wanted = (theirs / 3).softmax(1)
        total += 0.8 * 9 * (wanted * (wanted.log() - (ours / 3).log_softmax(1))).sum().item()
        total += 0.2 * F.cross_entropy(ours, torch.tensor(row.targets), reduction="sum").item()
    train(*run, recipe="distillation", microbatch=3)
    assert metrics(RUN)[0]["loss"] == pytest.approx(total / batch.target_count, rel=1e-4)


@pytest.mark.parametrize("kind", [BertForMaskedLM, BertModel])
def test_a_run_resumes_exactly_and_the_teacher_is_neither_saved_nor_exported(run, trained, tokenizer_dir, kind):
    teacher(tokenizer_dir, kind)
    train(*run, "save_folder=whole", recipe="distillation", microbatch="auto")
    for stop in ("2ba", "null"):
        train(*run, f"stop_at={stop}", recipe="distillation")
    assert_same_run("whole", RUN, slice(-1, None))
    further = {*state(RUN)["model"]} - {*state(trained / "pretrained")["model"]}
    assert further == ({"projection.weight", "projection.bias"} if kind is BertModel else set())
    command("export", RUN, "out")
    assert [path.name for path in Path("out").glob("*.safetensors")] == ["model.safetensors"]
    assert all(48 not in weight.shape for weight in load_file("out/model.safetensors").values())


def test_a_cut_down_student_comes_closer_to_its_teacher_on_two_ranks(run, tokenizer_dir):
    torch.manual_seed(0)
    shutil.copytree(tokenizer_dir, "teacher")
    sizes = SIZES | {"num_hidden_layers": 3}
    BertForMaskedLM(BertConfig(vocab_size=100, initializer_range=0.2, **sizes)).save_pretrained("teacher")
    command("adapt", "teacher", "student", "--layers", 1)
    more = ["load_path=student", "task.teacher_weight=1", "max_duration=12ba", "optimizer.lr=1e-2", *NO_DROPOUT]
    finish_on_ranks(*run, *more, "device_train_microbatch_size=4", recipe="distillation")
    losses = [line["loss"] for line in metrics(RUN)]
    assert losses[-1] < 0.6 * losses[0]


def test_the_teacher_counts_in_the_flops_by_its_forward_pass_alone(run, tokenizer_dir):
    teacher(tokenizer_dir)
    taught, alone = (
        build_objective(resolve(load_recipe("distillation", [*run, *more]))).flops.per_token
        for more in ([], ["task=mlm"])
    )
    assert taught - alone == pytest.approx(2 * (4 * 48 * 48 + 2 * 48 * 16))


def test_matching_predictions_says_that_it_has_no_sampled_softmax(run, tokenizer_dir, capsys):
    teacher(tokenizer_dir)
    for task, is_told in (([], True), (["task=mlm"], False)):
        build_objective(resolve(load_recipe("distillation", [*run, "sampled_softmax_until=1dur", *task])))
        assert ("sampled_softmax_until has no effect" in capsys.readouterr().err) == is_told


def test_another_teacher_is_refused_on_a_resume(run, tokenizer_dir, capsys):
    teacher(tokenizer_dir)
    train(*run, "stop_at=1ba", recipe="distillation")
    teacher(tokenizer_dir, seed=1)
    assert "is not the teacher" in refusal(capsys, train, *run, recipe="distillation")


def test_a_teacher_that_cannot_teach_this_run_is_refused(run, tokenizer_dir, capsys):
    def message(*more):
        return refusal(capsys, train, *run, *more, recipe="distillation")

    teacher(tokenizer_dir, BertModel)
    assert "task.teacher is not set" in message("task.teacher=null")
    assert "must be from 0 to 1" in message("task.teacher_weight=2")
    assert "causal_until=null" in message("causal_until=1ba")
    assert "task.temperature has no effect" in message("task.temperature=2")
    teacher(tokenizer_dir, max_position_embeddings=64)
    assert "the teacher takes 64 tokens" in message()
    make_tokenizer(Path("teacher"), WORDS[::-1])
    assert "bert-recipes adapt teacher OUT --tokenizer" in message()


def test_the_loss_on_inner_layers_is_a_mean_over_all_tokens_at_any_microbatch(run, tokenizer_dir):
    torch.manual_seed(0)
    shutil.copytree(tokenizer_dir, "teacher")
    wise = BertForMaskedLM(BertConfig(vocab_size=100, initializer_range=0.2, **SIZES | {"num_hidden_layers": 4})).eval()
    wise.save_pretrained("teacher")
    command("adapt", "teacher", "student", "--layers", 2)
    student = restore("student").model
    run += [*NO_DROPOUT, "load_path=student", "max_duration=12ba", "optimizer.lr=3e-3"]
    batch = next(iter(resolve(load_recipe("layer-distillation", run)).train_loader))
    assert any(not row.target_count for row in batch.split(1))
    total = 0.0
    for row in batch.split(1):
        ours, theirs = (
            m(torch.tensor(row.input_ids)[None], output_hidden_states=True).hidden_states for m in (student, wise)
        )
        for own, taught in ((ours[1], theirs[2]), (ours[2], theirs[4])):
            total += (F.layer_norm(own, [48]) - F.layer_norm(taught, [48])).square().sum().item() / 48 / 2
    train(*run, recipe="layer-distillation", microbatch=1)
    losses = [line["loss"] for line in metrics("runs/layer-distillation")]
    assert losses[0] == pytest.approx(total / len(batch.input_ids), rel=1e-4)
    assert losses[-1] < 0.8 * losses[0]


def test_a_narrower_student_of_inner_layers_resumes_exactly_and_is_fine_tuned(run, trained, tokenizer_dir, capsys):
    teacher(tokenizer_dir, BertModel)
    assert "Pass unigram_bias=null" in refusal(capsys, train, *run, "unigram_bias=true", recipe="layer-distillation")
    train(*run, "save_folder=whole", recipe="layer-distillation", microbatch="auto")
    for stop in ("2ba", "null"):
        train(*run, f"stop_at={stop}", "save_folder=run", recipe="layer-distillation")
    assert_same_run("whole", "run", slice(-1, None))
    assert "train classification load_path=run " in capsys.readouterr().out
    command("export", "run", "out")
    assert restore("out").head.name == "embed"
    finetune("run", f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv")
    assert results()["accuracy"] > 0.8
