"""Uses exports as someone without this package would: `python use_export.py FOLDER`. See test_export.py."""

import json
import sys
from pathlib import Path

sys.modules["bert_recipes"] = None  # Importing it now fails.

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402
from transformers import AutoModel, AutoTokenizer, pipeline  # noqa: E402
from transformers import AutoModelForMaskedLM as MaskedLM  # noqa: E402
from transformers import AutoModelForSequenceClassification as Classifier  # noqa: E402

folder, trust = Path(sys.argv[1]), {"trust_remote_code": True}
expected, base = json.loads((folder / "expected.json").read_text()), str(folder / "pretrained")

try:
    AutoModel.from_pretrained(base, trust_remote_code=False)
except ValueError:
    pass
else:
    raise AssertionError("It loaded without its own code.")

tokenizer = AutoTokenizer.from_pretrained(base, **trust)
long = tokenizer("w1 " * 3000, "w2", truncation=True, return_tensors="pt")
assert (long.input_ids.shape[1], int(long.token_type_ids[0, -1])) == (2048, 1)
table = AutoModel.from_pretrained(base, **trust).get_input_embeddings().weight
for head in ("", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"):
    auto = getattr(transformers, f"AutoModel{head}")
    model, report = auto.from_pretrained(base, output_loading_info=True, **trust)
    assert all(key.startswith(("classifier.", "qa_outputs.")) for key in report["missing_keys"]), report
    assert torch.equal(model.get_input_embeddings().weight, table)
    assert all(parameter.abs().max() < 2 for parameter in model.parameters()), "A new head was left uninitialised."
    with torch.no_grad():
        assert model(**long)[0].isfinite().all()
model.save_pretrained(folder / "saved_again")
assert type(auto.from_pretrained(folder / "saved_again", **trust)).__name__ == "MosaicBertForQuestionAnswering"

for run, task, key, options in (
    ("pretrained", "fill-mask", "token", {}),
    ("classifier", "text-classification", "label", {}),
    ("tagger", "token-classification", "entity_group", {"aggregation_strategy": "simple"}),
):
    found = pipeline(task, str(folder / run), device="cpu", **trust)(expected[run]["text"], **options)
    ours = expected[run]["prediction"] if run != "classifier" else [expected[run]["prediction"]]
    assert [entry[key] for entry in found] == [entry[key] for entry in ours], (found, ours)
    assert all(abs(a["score"] - b["score"]) < 1e-5 for a, b in zip(found, ours, strict=True))

embedded = SentenceTransformer(base, device="cpu", **trust).encode([expected["embed"]["text"], "w1 " * 40])
torch.testing.assert_close(torch.tensor(embedded[0]), torch.tensor(expected["embed"]["prediction"]))

ids = torch.tensor([[2, 50, 60, 3], [2, 70, 80, 3]])
for export in (base, str(folder / "stock")):  # A LoRA adapter predicts the same on a base that is loaded again.
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
    for settings in (lora, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["Wqkv", "query"])):
        model = peft.get_peft_model(Classifier.from_pretrained(export, **trust), settings).train()
        model(input_ids=ids, labels=torch.tensor([0, 1])).loss.backward()
        torch.optim.Adam([own for own in model.parameters() if own.requires_grad], 0.1).step()
        model.save_pretrained(folder / "adapter")
        again = peft.PeftModel.from_pretrained(Classifier.from_pretrained(export, **trust), folder / "adapter")
        torch.testing.assert_close(again.eval()(input_ids=ids).logits, model.eval()(input_ids=ids).logits)

model = peft.get_peft_model(MaskedLM.from_pretrained(base, **trust), peft.LoraConfig(target_modules=["decoder"]))
model.train()(input_ids=ids, labels=ids).loss.backward()
assert all(own.grad is not None for own in model.parameters() if own.requires_grad)

model = MaskedLM.from_pretrained(base, **trust)
quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
torch.testing.assert_close(quantized(ids).logits, model(ids).logits, atol=0.05, rtol=0)

assert model.get_input_embeddings().num_embeddings == len(tokenizer)  # No padding row waits for an added token.
tokenizer.add_tokens(["zorbl"])
model.resize_token_embeddings(len(tokenizer))
added = tokenizer("w1 zorbl", return_tensors="pt")
assert model.train()(**added, labels=added.input_ids).loss < 6

model = Classifier.from_pretrained(base, attn_implementation="sdpa", **trust)
model.resize_token_embeddings(90)
model.save_pretrained(folder / "smaller")
torch.testing.assert_close(Classifier.from_pretrained(folder / "smaller", **trust)(ids).logits, model(ids).logits)

if transformers.__version__.startswith("4."):  # The setting is gone in 5.
    model = Classifier.from_pretrained(base, torchscript=True, **trust)
    torch.testing.assert_close(torch.jit.trace(model, (ids, ids > 0))(ids[:1, :3], ids[:1, :3] > 0), model(ids[:1, :3]))

try:
    AutoModel.from_pretrained(base, output_attentions=True, **trust)(ids)
except ValueError:
    pass
else:
    raise AssertionError("output_attentions was ignored.")

print("transformers", transformers.__version__, "takes the exports")
