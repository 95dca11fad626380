"""A trained model from any source, for export and prediction."""

from dataclasses import dataclass
from functools import partial

from transformers import PreTrainedModel

from bert_recipes.checkpoints.metadata import ModelMetadata, read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.sources import assumed_tokenizer, open_model, refuse_causal_stage
from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.encoders import sentence
from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.interface import HEADS, Encoder, Head
from bert_recipes.encoders.mosaic import MosaicEncoder
from bert_recipes.encoders.swaps import adapt_command, refuse_recorded_swap, swap_advice
from bert_recipes.encoders.versions import no_init_weights
from bert_recipes.errors import UserError, first_line
from bert_recipes.model.configuration import VOCAB_MULTIPLE
from bert_recipes.tokenization.tokenizer import Tokenizer

ENCODERS: dict[str, type[Encoder]] = {MosaicEncoder.kind: MosaicEncoder, HuggingFaceEncoder.kind: HuggingFaceEncoder}

_LENGTH_WITHOUT_A_TABLE = 2048  # Such a model has no limit, but its attention needs ever more memory.
# Those of BERT and most others, of BART and T5, of XLNet, of XLM, and of decoders.
_CLASSIFIER_KEYS = ("classifier.", "classification_head.", "logits_proj.", "sequence_summary.", "score.")
_MASKED_LM_KEYS = ("cls.predictions.", "lm_head.", "predictions.", "vocab_transform.", "decoder.", "generator_")


def _summarizes(checkpoint: Checkpoint) -> bool:
    """BART has one class for masked-LM and for writing, so our own models say which they were trained for."""
    config = checkpoint.model_config or {}
    if (metadata := read_metadata(config)) or checkpoint.record:
        return metadata.get("summarizes", False)
    return checkpoint.is_encoder_decoder and "ForConditionalGeneration" in str(config.get("architectures"))


def head_of(checkpoint: Checkpoint) -> Head:
    """Tells the head by the weights, since a config may name the class of the model that it was first made for."""
    keys = checkpoint.weights.keys()
    classes = str((checkpoint.model_config or {}).get("architectures"))
    if _summarizes(checkpoint):
        return HEADS["summarize"]
    if (
        any(key.startswith(_CLASSIFIER_KEYS) for key in keys) and HEADS["answer"].suffix in classes
    ):  # ModernBERT's name.
        return HEADS["answer"]
    if any(key.startswith(_CLASSIFIER_KEYS) for key in keys):
        return HEADS["tag" if HEADS["tag"].suffix in classes else "classify"]
    if any(key.startswith("qa_outputs.") for key in keys):
        return HEADS["answer"]
    return HEADS["fill-mask" if any(key.startswith(_MASKED_LM_KEYS) for key in keys) else "embed"]


@dataclass
class Trained:
    """The model is on the CPU, in fp32 and in evaluation mode, and has no weight left random."""

    source: Checkpoint
    encoder: Encoder
    tokenizer: Tokenizer | None
    length: int | None = None  # It replaces the one at which the source has its inputs cut.

    @property
    def model(self) -> PreTrainedModel:
        return self.encoder.model

    @property
    def head(self) -> Head:
        return self.encoder.head

    @property
    def metadata(self) -> ModelMetadata:
        """The config's metadata, with the length and the custom task that the checkpoint's record or folder gives."""
        metadata = read_metadata(self.model.config)
        if self.head.name == "summarize":
            metadata["summarizes"] = True
        if length := sentence.stated_length(self.source):
            metadata["max_seq_len"] = min(length, self.longest_input or length)
        if record := self.source.record:
            metadata["max_seq_len"] = record.length
            metadata.pop("task", None)
            if "." in (task := record.class_name("task")):  # A `_target_`, and no built-in name.
                metadata["task"] = task
        if self.length and "max_seq_len" in metadata and self.head.name != "fill-mask":
            metadata["max_seq_len"] = self.length
        return metadata

    @property
    def finetuned_length(self) -> int | None:
        """A fine-tuned model sees its inputs cut as they were in training. A pre-trained one may take longer ones."""
        return None if self.head.name == "fill-mask" else self.metadata.get("max_seq_len")

    @property
    def longest_input(self) -> int | None:
        return self.source.surgery.get("alibi", {}).get("max_sequence_length") or self.encoder.longest_input

    @property
    def default_length(self) -> int:
        """Where inputs are cut unless the user says otherwise."""
        return self.longest_input or max(_LENGTH_WITHOUT_A_TABLE, self.metadata.get("max_seq_len", 0))


def tokenizer_of(checkpoint: Checkpoint, name: str | None) -> Tokenizer | None:
    """Returns the checkpoint's own tokenizer, else the named one, else the one that its vocabulary's size implies."""
    stored = checkpoint.tokenizer()
    named = Tokenizer(name) if name else None
    if stored and name and named and stored.fingerprint != named.fingerprint:
        raise UserError(
            f"{checkpoint.path} was trained with another tokenizer than {name}. "
            f"Leave out --tokenizer, or move the model to it with {adapt_command(checkpoint.path, name)}."
        )
    if (given := stored or named) and checkpoint.record is None:
        refuse_recorded_swap(checkpoint.model_config or {}, given, checkpoint.path)
    tokenizer = stored or named or assumed_tokenizer(checkpoint)
    rows = (checkpoint.model_config or {})["vocab_size"]
    if tokenizer and (rows < tokenizer.size or (not stored and rows >= tokenizer.size + VOCAB_MULTIPLE)):
        fix = swap_advice(checkpoint.path) if stored else "Give the model's own with --tokenizer."
        raise UserError(
            f"{checkpoint.path} has a vocabulary of {rows:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.size:,} tokens. {fix}"
        )
    return tokenizer


def restore(location: str, tokenizer_name: str | None = None) -> Trained:
    checkpoint = open_model(location)
    refuse_causal_stage(checkpoint)
    return build_trained(checkpoint, tokenizer_of(checkpoint, tokenizer_name))


def build_trained(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> Trained:
    """Builds the checkpoint's model, and frees the checkpoint's own copy of the weights."""
    head = head_of(checkpoint)
    kind = ENCODERS[checkpoint.model_name]
    try:
        config = kind.stored_config(checkpoint.model_config or {}, tokenizer)
        with no_init_weights():
            model = kind.model_to_fill(config, head, checkpoint.surgery)
    except (ValueError, TypeError) as error:
        raise UserError(f"The model in {checkpoint.path} cannot be built: {first_line(error)}.") from None
    model.tie_weights()  # It does nothing where the config says that the decoder is untied.
    if head.name == "embed" and hasattr(model, "pooler") and not any("pooler." in key for key in checkpoint.weights):
        model.pooler = None
    load_weights(model, checkpoint, tokenizer.size if tokenizer else config.vocab_size)
    checkpoint.release_tensors()
    encoder = kind(model, head, tokenizer.pad_id if tokenizer else config.pad_token_id or 0)
    encoder.find_sentence_head = partial(sentence.sentence_head_of, checkpoint)
    return Trained(checkpoint, encoder.eval(), tokenizer)


def load_encoder(location: str) -> Encoder:
    """Returns the encoder of any source with its head, such as a teacher for an objective to hold."""
    return restore(location).encoder
