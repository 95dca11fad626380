from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers.utils import ModelOutput

from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM, MosaicBertModel

REFERENCE = Path(__file__).parent / "reference"
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def tiny(**settings):
    torch.manual_seed(0)
    return MosaicBertForMaskedLM(MosaicBertConfig.for_vocabulary(100, **TINY, initializer_range=0.2, **settings)).eval()


@pytest.fixture
def batch():
    torch.manual_seed(1)
    ids = torch.randint(1, 100, (3, 12))
    mask = (torch.arange(12) < torch.tensor([[5], [12], [9]])).long()
    labels = torch.where((torch.rand(3, 12) < 0.4) & mask.bool(), ids, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("training", [False, True])
def test_matches_the_original_implementation(training):
    expected = load_file(REFERENCE / "expected.safetensors")
    inputs = {name: expected[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    model = MosaicBertForMaskedLM.from_pretrained(REFERENCE).train(training)
    logits = model(**inputs).logits * expected["attention_mask"][..., None]
    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=1e-4)
    loss = model(**inputs, labels=expected["labels"]).loss
    loss.backward()
    actual = {"loss": loss, **{f"grad_norm.{name}": p.grad.norm() for name, p in model.named_parameters()}}
    wanted = {name: value for name, value in expected.items() if name.startswith(("loss", "grad_norm"))}
    torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4)


def test_base_size_has_the_published_parameter_count():
    with torch.device("meta"):
        model = MosaicBertForMaskedLM(MosaicBertConfig.for_vocabulary(30522))
    assert sum(p.numel() for p in model.parameters()) == 137_400_384


@pytest.mark.parametrize(("left", "right"), [(0, 9), (9, 0), (3, 4)])
def test_a_row_is_independent_of_its_padding_and_neighbours(left, right):
    model, row = tiny(), torch.randint(1, 100, (1, 7))
    ids = torch.randint(1, 100, (3, left + 7 + right))
    mask = torch.ones_like(ids)
    ids[1, left : left + 7] = row
    mask[1, :left] = mask[1, left + 7 :] = mask[2] = 0
    torch.testing.assert_close(model(ids, mask).logits[1, left : left + 7], model(row).logits[0])


def test_any_length_works_with_no_setting():
    assert tiny()(torch.randint(1, 100, (1, 1500))).logits.isfinite().all()


def test_outputs_are_those_of_a_transformers_model(batch):
    model = tiny()
    output = model(**batch, output_hidden_states=True)
    assert isinstance(output, ModelOutput)
    assert output.logits.shape == (3, 12, 128)
    assert [tuple(state.shape) for state in output.hidden_states] == [(3, 12, 32)] * 3
    plain_loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), batch["labels"].flatten())
    torch.testing.assert_close(output.loss, plain_loss)
    torch.testing.assert_close(model(**batch, return_dict=False), (output.loss, output.logits))
    encoded = model.bert(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    torch.testing.assert_close(encoded, output.hidden_states[-1])


def test_inputs_embeds_stand_in_for_ids(batch):
    model, ids = tiny(), batch.pop("input_ids")
    embeds = model.get_input_embeddings()(ids)
    torch.testing.assert_close(model(inputs_embeds=embeds, **batch).logits, model(ids, **batch).logits)
    with pytest.raises(ValueError, match="either"):
        model(ids, inputs_embeds=embeds)


def test_padding_ids_are_never_predicted_or_trained(batch):
    model = tiny()
    model.get_output_embeddings().bias.data[100:] = 50.0
    assert model(batch["input_ids"]).logits.softmax(-1)[..., 100:].max() == 0
    model.train()(**batch).loss.backward()
    assert model.get_input_embeddings().weight.grad[100:].abs().max() == 0


def test_added_tokens_can_be_predicted(batch):
    model = tiny()
    model.resize_token_embeddings(110, mean_resizing=False)
    assert model(batch["input_ids"]).logits.softmax(-1)[..., 109].min() > 0


def test_token_zero_is_a_target_and_no_target_gives_zero_loss(batch):
    model = tiny().train()
    assert model(**{**batch, "labels": torch.zeros(3, 12, dtype=torch.long)}).loss > 0
    loss = model(**{**batch, "labels": torch.full((3, 12), -100)}).loss
    loss.backward()
    assert loss == 0
    assert all(p.grad.abs().max() == 0 for p in model.parameters())


def test_training_spends_no_arithmetic_on_padding_or_unmasked_outputs(batch):
    with FlopCounterMode(display=False) as counter:
        tiny().train()(**batch)
    tokens, masked = int(batch["attention_mask"].sum()), int((batch["labels"] != -100).sum())
    qkv, tail = 3 * 32 * 32, 32 * 32 + 3 * 32 * 48
    linear = (torch.ops.aten.mm, torch.ops.aten.addmm)  # Only newer releases of torch count a CPU's attention.
    counts = {name: sum(ops[op] for op in linear if op in ops) for name, ops in counter.get_flop_counts().items()}
    assert counts["MosaicBertForMaskedLM.bert.encoder.layer.0"] == 2 * tokens * (qkv + tail)
    assert counts["MosaicBertForMaskedLM.bert.encoder.layer.1"] == 2 * (tokens * qkv + masked * tail)


def test_gradient_checkpointing_recomputes_with_the_same_dropout(batch):
    gradients, calls = [], []
    for checkpointing in (False, True):
        model = tiny(attention_probs_dropout_prob=0.1).train()
        model.bert.encoder.layer[0].register_forward_pre_hook(lambda *_, on=checkpointing: calls.append(on))
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(**batch).loss.backward()
        gradients.append([p.grad for p in model.parameters()])
    assert calls == [False, True, True]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("dtype", "normed"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)])
def test_layer_norm_runs_in_low_precision_under_autocast_except_in_a_cpus_bf16(batch, dtype, normed):
    model, dtypes = tiny(hidden_dropout_prob=0.0).train(), set()
    full = model(**batch).loss
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.register_forward_hook(lambda _module, _input, output: dtypes.add(output.dtype))
    with torch.autocast("cpu", dtype):
        low = model(**batch).loss
    low.backward()
    assert dtypes == {normed}
    torch.testing.assert_close(low, full, rtol=0.02, atol=0)


def test_saving_and_loading_keeps_the_model(batch, tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path)
    loaded = MosaicBertForMaskedLM.from_pretrained(tmp_path)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits)
    ids = batch["input_ids"]
    torch.testing.assert_close(MosaicBertModel.from_pretrained(tmp_path)(ids)[0], model.bert(ids)[0])


def test_the_manuals_example_runs():
    example = (Path(__file__).parents[2] / "docs/model.md").read_text("utf-8").split("```")[1]
    names = {}
    exec(example.removeprefix("python"), names)
    assert names["logits"].isfinite().all()
