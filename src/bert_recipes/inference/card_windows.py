"""The part of a model card that says how plain `transformers` gives our answers for long texts."""

import numpy as np

from bert_recipes.encoders.loading import Trained

_SECTION = """
It reads up to {limit:,} tokens of a text, in overlapping windows of {length}, and pools their logits.
A pipeline does not, so it agrees with `bert-recipes predict` only on an input that fits in one window.
This gives the same scores for {inputs}:

```python
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({source})
model = AutoModelForSequenceClassification.from_pretrained({source})


@torch.no_grad()
def scores({texts}):
{choice}    windows = tokenizer(
        {texts}, truncation={truncation}, max_length={length}, stride={overlap},
        return_overflowing_tokens=True, padding=True, return_tensors="pt",
    )
    del windows["overflow_to_sample_mapping"]
    logits = model(**windows).logits
    return {pooling}
```
"""
_LONGER = (
    '    longer = "only_first" if len(tokenizer.tokenize(text)) > len(tokenizer.tokenize(pair)) else "only_second"\n'
)
_POOLINGS = {
    "single_label_classification": "logits.logsumexp(0).softmax(0)",
    "multi_label_classification": "(logits.logsumexp(0) - torch.tensor(len(logits)).log()).sigmoid()",
    "regression": "logits.mean(0)",
}


def long_texts_section(trained: Trained, source: str) -> str:
    """Returns nothing for a model that cuts its inputs. `source` is the arguments of `from_pretrained`."""
    metadata, tokenizer = trained.metadata, trained.tokenizer
    if trained.head.name != "classify" or tokenizer is None or "max_document_len" not in metadata:
        return ""
    length = metadata["max_seq_len"]
    words = {"inputs": "a text within that limit", "texts": "text", "choice": "", "truncation": "True"}
    if metadata.get("pairs"):
        half = (length - len(tokenizer.frame_pair(np.zeros(0), np.zeros(0))[0])) // 2
        inputs = f"a pair within that limit, if its shorter text has at most {half} tokens"
        words = {"inputs": inputs, "texts": "text, pair", "choice": _LONGER, "truncation": "longer"}
    return _SECTION.format(
        limit=metadata["max_document_len"],
        length=length,
        overlap=metadata["overlap"],
        source=source,
        pooling=_POOLINGS[str(trained.model.config.problem_type)],
        **words,
    )
