"""Exports a trained model as a Hugging Face folder, which is loaded again and compared before it gets its name."""

import copy
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    logging,
)

from bert_recipes.checkpoints.metadata import EXPORT_VERSION, ModelMetadata, read_metadata, write_metadata
from bert_recipes.checkpoints.reader import EXTRAS_FILE
from bert_recipes.checkpoints.sources import Phase, phases_of
from bert_recipes.config.public import without_paths
from bert_recipes.console import amount, notice, say
from bert_recipes.encoders import sentence, versions
from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.loading import Trained, restore
from bert_recipes.encoders.mosaic import model_code
from bert_recipes.encoders.swaps import check_for_swap, vocabulary_record
from bert_recipes.errors import UserError
from bert_recipes.inference.card import Facts, model_card
from bert_recipes.inference.card_scores import refuse_collapsed
from bert_recipes.inference.edits import CARD, CONFIG, edited_in, files_in, with_checksums
from bert_recipes.inference.onnx_runtime import GRAPH
from bert_recipes.inference.publishing import Repository
from bert_recipes.inference.replacing import check_destination, replacing_export
from bert_recipes.inference.task_settings import generation_settings
from bert_recipes.inference.torch_runtime import TorchRuntime
from bert_recipes.inference.trials import input_names, largest_gap, outputs_of, trial_inputs
from bert_recipes.model.configuration import MosaicBertConfig
from bert_recipes.model.heads import MosaicBertForSequenceClassification
from bert_recipes.tokenization.files import save_tokenizer

_SAVED_BY_PEFT = re.compile(r"classifier|score")
_TOKENIZER_CONFIG = "tokenizer_config.json"
TOLERANCE = 1e-5
_STOCK_TOLERANCE = 1e-4  # Of the largest output. Another implementation sums in another order.
_TRIAL_PAIR = ("The QUICK fox's café, İstanbul'da 12,345.6 中文", "a second text")


def _new_weight(name: str, shape: torch.Size, spread: float, generator: torch.Generator) -> Tensor:
    if len(shape) > 1:
        return spread * torch.randn(shape, generator=generator)
    return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)


def stand_in_weights(trained: Trained) -> dict[str, Tensor]:
    """Returns what a classifier has below its last layer and this model lacks, named as in this model's file."""
    model, config = trained.model, trained.model.config
    kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if isinstance(config, MosaicBertConfig):
        kind = MosaicBertForSequenceClassification
    if kind is None or trained.head.name == "classify" or trained.head.generates:
        return {}
    with torch.device("meta"):
        wanted = dict(kind(copy.deepcopy(config)).named_parameters())
    if model.base_model is model:  # A file with the bare encoder can hold nothing outside it.
        prefix = f"{kind.base_model_prefix}."
        wanted = {name.removeprefix(prefix): weight for name, weight in wanted.items() if name.startswith(prefix)}
    present = model.state_dict()
    spread = getattr(config, "initializer_range", 0.02)
    generator = torch.Generator().manual_seed(0)
    return {
        name: _new_weight(name, weight.shape, spread, generator).to(model.dtype)
        for name, weight in wanted.items()
        if name not in present and not _SAVED_BY_PEFT.search(name)
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _for_all_readers(config: dict[str, Any]) -> dict[str, Any]:
    """Gives a ModernBERT's config the keys that both releases of transformers, TEI and vLLM look for."""
    config = versions.in_common_keys(config)
    if key := versions.needs_version_5(config):
        notice(f"Load this export with transformers 5. Earlier releases have nothing for its {key}, and ignore it.")
    return {**config, "layer_norm_eps": config["norm_eps"], "torch_dtype": "float32"}


def _set_generation(model: PreTrainedModel) -> None:
    """Makes a bare `generate()`, and the pipeline of transformers 4, write what `predict` does."""
    settings = generation_settings(model.config)
    if stated := (getattr(model.config, "task_specific_params", None) or {}).get("summarization"):
        stated["max_new_tokens"] = settings["max_new_tokens"]
    if settings.get("num_beams", model.generation_config.num_beams) in (1, None):  # transformers would not save them.
        settings |= {"length_penalty": 1.0, "early_stopping": False}
    vars(model.generation_config).update(settings, max_length=GenerationConfig().max_length, _from_model_config=False)


def _write(trained: Trained, stand_ins: dict[str, Tensor], folder: Path, phases: list[Phase], facts: Facts) -> None:
    if trained.head.generates:
        _set_generation(trained.model)
    trained.model.save_pretrained(folder, state_dict={**trained.model.state_dict(), **stand_ins})
    for name, text in trained.encoder.remote_code().items():
        (folder / name).write_text(text, "utf-8")
    if extras := trained.source.exported_extras:
        save_file({key: weight.clone().contiguous() for key, weight in extras.items()}, folder / EXTRAS_FILE)
    metadata: ModelMetadata = {**trained.metadata, "history": phases, "format_version": EXPORT_VERSION}
    metadata.pop("sentence", None)  # In a folder, the modules' own files say it.
    metadata.pop("int8", None)
    if head := sentence.sentence_head_of(trained.source):
        head.save(folder, trained.model.config.hidden_size, trained.finetuned_length or trained.default_length)
    metadata["vocabulary"] = vocabulary_record(trained.tokenizer) if trained.tokenizer else None
    config = without_paths(_read_json(folder / CONFIG))
    write_metadata(config, metadata)
    config |= trained.encoder.export_settings(trained.tokenizer)
    length = trained.default_length
    if metadata.get("reranks"):  # CrossEncoder would put a sigmoid on the score, and cut at the tokenizer's length.
        config["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        length = trained.finetuned_length or length
    if trained.model.config.model_type == versions.MODERNBERT:
        config = _for_all_readers(config)
    _write_json(folder / CONFIG, config)
    if trained.tokenizer:
        tokenizer = copy.deepcopy(trained.tokenizer.pretrained)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        save_tokenizer(tokenizer, folder, model_max_length=length, model_input_names=input_names(trained))
        _write_json(folder / _TOKENIZER_CONFIG, without_paths(_read_json(folder / _TOKENIZER_CONFIG)))
    (folder / CARD).write_text(model_card(trained, phases, facts), "utf-8")


def _verify(trained: Trained, stand_ins: dict[str, Tensor], folder: Path) -> float:
    """Loads it as a user would. The code that it runs is this package's own, just written."""

    def fail(problem: str) -> UserError:
        return UserError(f"The export of {trained.source.path} failed its check, so nothing is written: {problem}.")

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would warn of the spare pooler. Its report is checked below.
    try:
        loaded, report = trained.head.auto_class.from_pretrained(
            folder, trust_remote_code=True, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    spared: tuple[str, ...] = ("pooler.",) if getattr(trained.model, "pooler", True) is None else ()
    spared = (*stand_ins, *spared)
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if keys := [key for key in report[kind] if not str(key).startswith(spared)]:
            raise fail(f"it has {kind.replace('_', ' ')}, such as {keys[0]}")
    inputs: dict[str, Tensor] = trial_inputs(trained, (23, 7, 16))
    with torch.no_grad():
        gap = largest_gap(outputs_of(loaded, inputs), outputs_of(trained.model, inputs), inputs)
    if not gap <= TOLERANCE:
        raise fail(f"its outputs differ from the source's by {gap:.2g}, or are not finite")
    if trained.tokenizer:
        again = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if again(*_TRIAL_PAIR).input_ids != trained.tokenizer.pretrained(*_TRIAL_PAIR).input_ids:
            raise fail("its tokenizer gives other ids")
    return gap


def _as_stock_class(trained: Trained) -> Trained:
    """Returns the model as a class that needs no remote code, where `transformers` has the same architecture."""
    if (model := trained.encoder.stock_model(trained.tokenizer)) is None:
        return trained
    inputs = trial_inputs(trained, (300, 7, 16))  # The longest goes beyond a usual window.
    with torch.no_grad():
        theirs = outputs_of(model, inputs)
        ours = {
            name: output[..., : theirs[name].shape[-1]] for name, output in outputs_of(trained.model, inputs).items()
        }
    gap = largest_gap(ours, theirs, inputs)
    if not gap <= _STOCK_TOLERANCE * max(*(float(output.abs().max()) for output in theirs.values()), 1):
        raise UserError(
            f"{type(model).__name__} differs from {trained.source.path} by {gap:.2g}, so nothing is written."
        )
    say(f"checked: as {type(model).__name__}, its outputs differ by {gap:.1g}")
    return replace(trained, encoder=HuggingFaceEncoder(model, trained.head, trained.encoder.pad_id))


def refuse_surgery(trained: Trained, done: str) -> None:
    if surgery := trained.source.surgery:
        raise UserError(
            f"{trained.source.path} is a BERT changed by Composer's {' and '.join(surgery)}, which no class of "
            f"transformers matches, so it cannot be {done}. Fine-tuning and prediction take it as it is."
        )


def _edits(trained: Trained) -> list[str]:
    """Returns the card's name if the source is an export whose card its user has edited, as that is carried over."""
    config, folder = trained.source.model_config or {}, trained.source.folder
    if not (folder and (folder / CARD).is_file() and read_metadata(config)):
        return []
    return edited_in(folder, config, [CARD])


@dataclass(frozen=True)
class Forms:
    """What an export has beside its weights."""

    onnx: bool = False
    int8: bool = False
    gguf: bool = False
    # It gets the source. Its result is called with the int8 graph's path, before the export is in place.
    int8_check: Callable[[Trained], Callable[[Path], None]] | None = None


def _describe_graph(trained: Trained, folder: Path) -> None:
    """Adds to the config what `OnnxRuntime` would otherwise need transformers for."""
    runtime, config = TorchRuntime(trained), _read_json(folder / CONFIG)
    described = runtime.description
    stored = {
        "head": trained.head.name,
        "labels": described.labels,
        "usual_length": described.usual_length,
        "longest_input": described.longest_input,
        "has_collapsed": described.has_collapsed,
        "tokens": asdict(runtime.tokenizer.conventions),
        "prompting": asdict(runtime.prompting),
    }
    write_metadata(config, {**read_metadata(config), "int8": stored})
    _write_json(folder / CONFIG, config)
    graph, weights = (sum(path.stat().st_size for path in folder.glob(name)) for name in (GRAPH, "model*.safetensors"))
    say(f"int8: {GRAPH} has {amount(graph)}, and the weights have {amount(weights)}")


def write_export(trained: Trained, out: Path, phases: list[Phase], facts: Facts, forms: Forms = Forms()) -> list[str]:
    """Returns the names of the files."""
    if trained.source.folder and trained.source.folder.resolve() == out.resolve():
        raise UserError(f"{out} is the model that is read, and would be replaced. Name another folder.")
    check_graph = forms.int8_check(trained) if forms.int8_check else None
    trained = _as_stock_class(trained)
    if forms.gguf:
        from bert_recipes.inference import gguf_file

        gguf_file.check_gguf(trained)
    trained.encoder.drop_padding_rows()  # Otherwise a token that a user adds would get an id that is never predicted.
    # transformers keeps a copy of remote code under its folder's name, so that name is the code's own.
    name = "mosaic_bert_" + hashlib.sha256(repr(model_code()).encode()).hexdigest()[:12]
    with replacing_export(out, name) as folder:
        stand_ins = stand_in_weights(trained)
        _write(trained, stand_ins, folder, phases, facts)
        gap = _verify(trained, stand_ins, folder)
        say(f"checked: loaded again, no key is missing and outputs differ by {gap:.1g}")
        if forms.onnx:
            from bert_recipes.inference.onnx_graph import write_onnx

            say(f"checked: onnxruntime's outputs differ by {write_onnx(trained, folder / GRAPH, forms.int8):.1g}")
        if forms.int8:
            _describe_graph(trained, folder)
        if check_graph:
            check_graph(folder / GRAPH)
        if forms.gguf:
            gguf_file.write_gguf(trained, folder / "model.gguf")
        files = files_in(folder)
        _write_json(folder / CONFIG, with_checksums(_read_json(folder / CONFIG), folder, _edits(trained)))
    say(f"Exported {trained.source.path} to {out}, as {type(trained.model).__name__}.")
    return files


def export(
    location: str,
    out: Path,
    tokenizer: str | None = None,
    forms: Forms = Forms(),
    overwrite: bool = False,
    facts: Facts | None = None,
    repository: Repository | None = None,
    allow_collapsed: bool = False,
) -> None:
    check_destination(out, overwrite)
    if repository:
        repository.check()
    trained = restore(location, tokenizer)
    source = trained.source
    refuse_surgery(trained, "exported")
    refuse_collapsed(source, allow_collapsed)
    if forms.onnx and trained.head.generates:
        raise UserError("A model that writes text is no single graph, so it has no ONNX export. Leave out --onnx.")
    if trained.tokenizer is None and forms.int8:
        raise UserError(f"{source.path} has no tokenizer, which --int8 needs. Name its own with --tokenizer.")
    if trained.tokenizer is None:
        notice(f"{source.path} has no tokenizer, so the export has none. To add it, pass --tokenizer.")
    else:
        check_for_swap(trained.encoder, trained.tokenizer, source)
    files = write_export(trained, out, phases_of(source), facts or Facts(), forms)
    if repository:
        repository.upload(out, files)
