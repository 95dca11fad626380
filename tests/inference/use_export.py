"""Uses exports as someone without this package would: `python use_export.py FOLDER`. See test_export.py."""

import json
import sys
from pathlib import Path

sys.modules["bert_recipes"] = None  # Importing it now fails.

import torch  # noqa: E402
import transformers  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402
from transformers import AutoModel, AutoTokenizer, pipeline  # noqa: E402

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
    assert all(key.startswith(("classifier.", "qa_outputs.", "bert.pooler.")) for key in report["missing_keys"]), report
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
print("transformers", transformers.__version__, "takes the exports")
