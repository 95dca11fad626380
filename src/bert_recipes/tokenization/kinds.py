"""What a tokenizer of each kind has beside its vocabulary: special tokens, templates and normalization."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, normalizers, processors
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

# By role, in the order of their ids: those of BERT, RoBERTa and ALBERT.
SPECIAL = {
    "wordpiece": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    "bpe": {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"},
    "unigram": {"pad": "<pad>", "unk": "<unk>", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
}


@dataclass(frozen=True)
class Folding:
    """What a tokenizer treats as the same letter."""

    lowercase: str | None = None  # `default` or `turkish`
    strip_accents: bool = False

    def steps(self) -> list[Any]:
        steps: list[Any] = [normalizers.NFC()]
        if self.lowercase:  # Unicode would make İ an i with a second dot above it.
            steps += [normalizers.Replace("I", "ı")] if self.lowercase == "turkish" else []
            steps += [normalizers.Replace("İ", "i"), normalizers.Lowercase()]
        if self.strip_accents:  # The library's own would also take the vowels out of Hindi and Thai.
            steps += [normalizers.NFD(), normalizers.Replace(Regex("[\u0300-\u036f]"), ""), normalizers.NFC()]
        return steps


def finished(backend: Backend, kind: str, special: dict[str, str]) -> PreTrainedTokenizerFast:
    """The generic class, since BERT's and ALBERT's would put their own normalization back on loading."""
    backend.add_special_tokens(
        [
            AddedToken(name, lstrip=role == "mask" and kind != "wordpiece", normalized=False, special=True)
            for role, name in special.items()
        ]
    )
    first, last = special["cls"], special["sep"]
    pair = [first, "$A", last, *([last, "$B", last] if kind == "bpe" else ["$B:1", f"{last}:1"])]
    ids = [(name, backend.token_to_id(name)) for name in (first, last)]
    backend.post_processor = processors.TemplateProcessing([first, "$A", last], pair, ids)
    roles = {f"{role}_token": backend.get_added_tokens_decoder()[backend.token_to_id(n)] for role, n in special.items()}
    roles |= {} if kind == "wordpiece" else {"bos_token": roles["cls_token"], "eos_token": roles["sep_token"]}
    inputs = ["input_ids", *([] if kind == "bpe" else ["token_type_ids"]), "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)
