"""Defines what each kind of tokenizer has beside its vocabulary: special tokens, templates and normalization."""

from dataclasses import dataclass

from tokenizers import AddedToken, Regex, normalizers, processors
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

# Each kind has the special tokens of BERT, RoBERTa or ALBERT. They are listed by role, in the order of their ids.
SPECIAL = {
    "wordpiece": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    "bpe": {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"},
    "unigram": {"pad": "<pad>", "unk": "<unk>", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
}


@dataclass(frozen=True)
class Folding:
    """The differences of case and accents that a tokenizer ignores."""

    lowercase: str | None = None  # It is "default", "turkish", or None to keep the case.
    strip_accents: bool = False

    def steps(self) -> list[normalizers.Normalizer]:
        steps = [normalizers.NFC()]
        if self.lowercase == "turkish":
            steps.append(normalizers.Replace("I", "ı"))
        if self.lowercase:  # Unicode's lower case of İ is an i with a second dot above it.
            steps += [normalizers.Replace("İ", "i"), normalizers.Lowercase()]
        if self.strip_accents:  # The library's `StripAccents` would also remove the vowels of Hindi and Thai.
            steps += [normalizers.NFD(), normalizers.Replace(Regex("[\u0300-\u036f]"), ""), normalizers.NFC()]
        return steps


def finished(backend: Backend, kind: str, special: dict[str, str]) -> PreTrainedTokenizerFast:
    """Adds the special tokens and the templates to `backend`, and wraps it for transformers.

    It uses the generic class, since BERT's and ALBERT's classes would restore their own normalization on loading.
    """
    backend.add_special_tokens(
        [
            AddedToken(name, lstrip=role == "mask" and kind != "wordpiece", normalized=False, special=True)
            for role, name in special.items()
        ]
    )
    first, last = special["cls"], special["sep"]
    if kind == "bpe":  # RoBERTa doubles the separator, and has no segment ids.
        pair = [first, "$A", last, last, "$B", last]
        inputs = ["input_ids", "attention_mask"]
    else:
        pair = [first, "$A", last, "$B:1", f"{last}:1"]
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
    ids = [(name, backend.token_to_id(name)) for name in (first, last)]
    backend.post_processor = processors.TemplateProcessing([first, "$A", last], pair, ids)
    added = backend.get_added_tokens_decoder()
    roles = {f"{role}_token": added[backend.token_to_id(name)] for role, name in special.items()}
    if kind != "wordpiece":
        roles |= {"bos_token": roles["cls_token"], "eos_token": roles["sep_token"]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)
