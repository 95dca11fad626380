"""Turns a text's final states into one vector, as the modules of a sentence-transformers folder do."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.tokenization_utils_base import LARGE_INTEGER

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint, folder_weights
from bert_recipes.console import notice
from bert_recipes.data.inputs import Prompting
from bert_recipes.errors import UserError, first_line

KEY = "sentence"  # The start of its weights' names in a checkpoint.
FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_Pooling/config.json",
    "[0-9]_Dense/config.json",
    "[0-9]_Dense/model.safetensors",
)
# Each kind of pooling has a flag in the folder. Where several are set, their vectors are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function", "use_residual")
_STATED = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")


@dataclass
class Settings:
    pooling: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[dict[str, Any]] = field(default_factory=list)  # A dense layer's config, or {} to normalize.
    lowercase: bool = False
    prompts: dict[str, Any] = field(default_factory=dict)  # The content of config_sentence_transformers.json.
    include_prompt: bool = True

    def with_prompts(self, query: str, document: str) -> "Settings":
        prompts = {**self.prompts.get("prompts", {}), "query": query, "document": document}
        return replace(self, prompts={**self.prompts, "prompts": prompts})


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors.float())


class _Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "Tanh",
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation = _ACTIVATIONS[activation_function.rpartition(".")[2]]()
        self.residual: nn.Module | None = None
        if use_residual:
            self.residual = (
                nn.Identity() if in_features == out_features else nn.Linear(in_features, out_features, False)
            )

    def forward(self, vectors: Tensor) -> Tensor:
        outputs = self.activation(self.linear(vectors))
        return outputs + self.residual(vectors) if self.residual else outputs


def _pooled(mode: str, states: Tensor, lengths: Tensor, skipped: Tensor) -> Tensor:
    places = torch.arange(1, states.shape[1] + 1, device=states.device)[None, :, None]
    last, before = lengths[:, None, None], skipped[:, None, None]
    is_real = (places <= last) & (places > before)
    if mode == "max":
        return states.masked_fill(~is_real, -torch.inf).amax(1)
    weights = {"cls": places == before + 1, "lasttoken": places == last, "weightedmean": places * is_real}
    chosen = weights.get(mode, is_real).to(states.dtype)
    return (states * chosen).sum(1) / (chosen.sum(1).sqrt() if mode == "mean_sqrt_len_tokens" else chosen.sum(1))


class SentenceHead(nn.Module):
    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__()
        self.settings = settings or Settings()
        self.layers = nn.Sequential(*(_Dense(**config) if config else _Normalize() for config in self.settings.layers))

    def width(self, hidden_size: int) -> int:
        dense = [config["out_features"] for config in self.settings.layers if config]
        whole = dense[-1] if dense else hidden_size * len(self.settings.pooling)
        return min(whole, self.settings.prompts.get("truncate_dim", whole))

    @property
    def prepared(self) -> Prompting:
        """It gives a text as the model is given it: after the prompt for its role, and in its case."""
        settings = self.settings
        prompts = settings.prompts.get("prompts", {})
        default, query, document = (
            prompts.get(name) or "" for name in (settings.prompts.get("default_prompt_name"), "query", "document")
        )
        return Prompting(default, settings.lowercase, query, document, settings.include_prompt)

    def forward(self, states: Tensor, lengths: Tensor, skipped: Tensor | None = None) -> Tensor:
        """`states` are padded on the right: (rows, length, hidden). Each row's first `skipped` are not pooled."""
        skipped = torch.zeros_like(lengths) if skipped is None else skipped
        pooled = [_pooled(mode, states.float(), lengths, skipped) for mode in self.settings.pooling]
        return self.layers(torch.cat(pooled, 1))[:, : self.settings.prompts.get("truncate_dim")]

    def save(self, folder: Path, hidden_size: int, max_seq_len: int) -> None:
        """Writes the modules in the form that every release of sentence-transformers reads, where it has one."""
        settings = self.settings
        pooling: dict[str, Any] = {flag: mode in settings.pooling for mode, flag in _POOLING_FLAGS.items()}
        if settings.pooling != [mode for mode in _POOLING_FLAGS if mode in settings.pooling]:
            pooling = {"pooling_mode": settings.pooling}
        pooling |= {} if settings.include_prompt else {"include_prompt": False}
        kinds = ["Transformer", "Pooling", *("Dense" if config else "Normalize" for config in settings.layers)]
        paths = [f"{number}_{kind}" if number else "" for number, kind in enumerate(kinds)]
        files: dict[str, Any] = {
            "modules.json": [
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for number, (path, kind) in enumerate(zip(paths, kinds, strict=True))
            ],
            "sentence_bert_config.json": {"max_seq_length": max_seq_len, "do_lower_case": settings.lowercase},
            "config_sentence_transformers.json": settings.prompts,
            "1_Pooling/config.json": {"word_embedding_dimension": hidden_size, **pooling},
        }
        for path, config, layer in zip(paths[2:], settings.layers, self.layers, strict=True):
            if config:
                (folder / path).mkdir()
                save_file(layer.state_dict(), folder / path / "model.safetensors")
                files[f"{path}/config.json"] = config
        (folder / paths[1]).mkdir()
        for name, content in files.items():
            if content:
                (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")

    def stored(self) -> dict[str, Any]:
        return asdict(self.settings)


def _json(path: Path, absent: Any = None) -> Any:
    return absent if absent is not None and not path.exists() else json.loads(path.read_bytes())


def _folder_with_modules(checkpoint: Checkpoint) -> Path | None:
    return checkpoint.folder if checkpoint.folder and (checkpoint.folder / "modules.json").exists() else None


def stated_length(checkpoint: Checkpoint) -> int | None:
    """Returns the length at which a sentence-transformers folder has its texts cut, if it states one."""
    if not (folder := _folder_with_modules(checkpoint)):
        return None
    try:
        config, of_tokenizer = (
            _json(folder / name, {}) for name in ("sentence_bert_config.json", "tokenizer_config.json")
        )
    except ValueError as error:
        raise UserError(
            f"A JSON file in {checkpoint.path} cannot be read: {first_line(error)}. Copy it again."
        ) from None
    length = config.get("max_seq_length") or of_tokenizer.get(
        "model_max_length", LARGE_INTEGER
    )  # Newer ones use the second.
    return length if length < LARGE_INTEGER else None


def _read_modules(folder: Path, name: str) -> SentenceHead:
    modules = [(module["type"], folder / Path(module["path"]).name) for module in _json(folder / "modules.json")]
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "Normalize"}:
        raise ValueError(f"they are {', '.join(kinds)}, and only Pooling, Dense and Normalize can follow the model")
    pooling = _json(modules[1][1] / "config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag)]
    stated = _json(folder / "config_sentence_transformers.json", {})
    settings = Settings(
        [modes] if isinstance(modes, str) else modes or ["mean"],
        lowercase=bool(_json(folder / "sentence_bert_config.json", {}).get("do_lower_case")),
        prompts={key: stated[key] for key in _STATED if stated.get(key)},
        include_prompt=bool(pooling.get("include_prompt", True)),
    )
    prompts = settings.prompts.get("prompts", {})
    if not prompts.get("document") and (other := next(filter(prompts.get, ("passage", "corpus")), None)):
        notice(f"The {other} prompt of {name} is used for documents. sentence-transformers does so only in an export.")
        settings = settings.with_prompts(prompts.get("query", ""), prompts[other])
    if unknown := [mode for mode in settings.pooling if mode not in _POOLING_FLAGS]:
        raise ValueError(f"there is no pooling '{unknown[0]}'")
    weights: dict[str, Tensor] = {}
    for number, (kind, (_, path)) in enumerate(zip(kinds[2:], modules[2:], strict=True)):
        config = _json(path / "config.json") if kind == "Dense" else {}
        settings.layers.append({key: config[key] for key in _DENSE_KEYS if config.get(key) is not None})
        if config:
            weights |= {f"layers.{number}.{key}": value for key, value in folder_weights(path, name).items()}
    head = SentenceHead(settings)
    head.load_state_dict(weights)
    return head


def sentence_head_of(checkpoint: Checkpoint) -> SentenceHead | None:
    """Returns the modules of a sentence-transformers folder or of an embedding run. Other sources have none."""
    if folder := _folder_with_modules(checkpoint):
        try:
            return _read_modules(folder, checkpoint.path)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(
                f"The sentence-transformers modules of {checkpoint.path} cannot be used here: {first_line(error)}. "
                "Use sentence-transformers itself, or remove modules.json for the plain mean of the states."
            ) from None
    if checkpoint.record and (stored := read_metadata(checkpoint.model_config).get("sentence")):
        head = SentenceHead(Settings(**stored))
        if "include_prompt" not in stored and head.settings.prompts.get("prompts"):
            # A run of an earlier release gave every text the default prompt.
            head.settings = head.settings.with_prompts(head.prepared.prompt, head.prepared.prompt)
        head.load_state_dict({key: checkpoint.extras[f"{KEY}.{key}"] for key in head.state_dict()})
        return head
    return None
