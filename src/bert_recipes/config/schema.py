"""Every key of a recipe, with its type, range and default. `docs/recipes.md` and `docs/finetuning.md` explain them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from bert_recipes.config.durations import Duration
from bert_recipes.config.parsing import Rule

Count = Annotated[int, Rule("at least 1", lambda n: n >= 1)]
Natural = Annotated[int, Rule("at least 0", lambda n: n >= 0)]
Limit = Annotated[int, Rule("at least 1, or -1 for no limit", lambda n: n >= 1 or n == -1)]
Seed = Annotated[int, Rule("from 0 to 4000000000", lambda n: 0 <= n <= 4_000_000_000)]
Length = Annotated[int, Rule("at least 4", lambda n: n >= 4)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
BelowOne = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
MaskRate = Annotated[float, Rule("above 0 and below 1", lambda x: 0 < x < 1)]
TimeUnit = Literal["seconds", "minutes", "hours", "days"]
Schedule = Literal[
    "linear_decay_with_warmup",
    "cosine_with_warmup",
    "constant_with_warmup",
    "polynomial_with_warmup",
    "warmup_stable_decay",
]
Span = Annotated[
    Duration,
    Rule("in ba, sp, ep, tok or dur, not in time", lambda d: d.unit != "sec"),
    Rule("at most 1dur", lambda d: d.unit != "dur" or d.value <= 1),
]
Seconds = Annotated[Duration, Rule("a time such as 90s or 10m", lambda d: d.unit == "sec")]
AboveZero = Rule("above 0", lambda d: d.value > 0)

DEFAULT_TOKENIZER = "bert-base-uncased"


@dataclass
class Component:
    """A built-in `name` or a `_target_`. All other keys are options, which are checked against that class."""

    name: str | None = None
    _target_: str | None = None
    others: dict[str, Any] = field(default_factory=dict, init=False)  # Not a key: the options.

    @classmethod
    def of(cls, target: str, options: dict[str, Any], name: str | None = None) -> "Component":
        component = cls(name, target)
        component.others.update(options)
        return component


@dataclass
class Extensible:
    """A section that also takes components by their `_target_`, under any name."""

    others: dict[str, Any] = field(default_factory=dict, init=False)  # Not a key: all keys that are not fields.


@dataclass
class ModelConfig:
    """Unset keys come from the checkpoint, else from `pretrained_model_name`, else from BERT-base."""

    vocab_size: Count | None = None
    hidden_size: Count | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    intermediate_size: Count | None = None
    hidden_act: Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"] | None = None
    hidden_dropout_prob: BelowOne | None = None
    attention_probs_dropout_prob: BelowOne | None = None
    max_position_embeddings: Count | None = None
    position_embedding_type: Literal["absolute", "relative_key", "relative_key_query"] | None = None
    type_vocab_size: Natural | None = None
    initializer_range: Positive | None = None
    layer_norm_eps: Positive | None = None
    classifier_dropout: BelowOne | None = None
    tie_word_embeddings: bool | None = None
    pre_norm: bool | None = None
    use_bias: bool | None = None
    rope_theta: Positive | None = None
    local_rope_theta: Positive | None = None
    alibi_slopes: list[NonNegative] | None = None
    layer_windows: list[Natural] | None = None
    input_mixing: bool | None = None
    neighbour_mixing: bool | None = None
    classifier_pooling: Literal["cls", "mean"] | None = None
    classifier_transform: bool | None = None
    # Not a key: all other keys, which are for other architectures and are checked against their config class.
    others: dict[str, Any] = field(default_factory=dict, init=False)


@dataclass
class Model:
    name: Literal["mosaic_bert", "hf_bert", "auto"] = "mosaic_bert"
    model_type: str | None = None
    pretrained_model_name: str | None = None
    tokenizer_name: str | None = None
    use_pretrained: bool = False
    pretrained_checkpoint: str | None = None
    gradient_checkpointing: bool = False
    sparse_head: bool = True
    attention_backend: Literal["auto", "varlen", "flash", "flex", "sdpa"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    model_config: ModelConfig = field(default_factory=ModelConfig)


@dataclass
class Source:
    """Where shards are and how they are fetched. A stream takes what it leaves unset from its dataset."""

    local: str | None = None
    remote: str | None = None
    split: str | None = None
    download_retry: Count | None = None
    download_timeout: Positive | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None


@dataclass
class Stream(Source):
    proportion: NonNegative | None = None
    repeat: NonNegative | None = None
    samples: Natural | None = None


@dataclass
class Dataset(Source):
    tokenizer_name: str | None = None
    max_seq_len: Length | None = None
    mlm_probability: MaskRate | None = None
    whole_word_masking: bool | None = None
    shuffle: bool | None = None
    shuffle_seed: Seed | None = None
    shuffle_block_size: Count | None = None
    streams: dict[str, Stream] = field(default_factory=dict)
    epoch_size: Count | None = None
    sampling_method: Literal["balanced", "fixed"] = "balanced"
    predownload: Natural | None = None
    cache_limit: Count | str | None = None

    @property
    def sources(self) -> list[Source]:
        """The streams of this data set, or the data set itself if it has none."""
        return [*self.streams.values()] or [self]


@dataclass
class Loader:
    name: Literal["text"] = "text"
    dataset: Dataset = field(default_factory=Dataset)
    drop_last: bool | None = None
    num_workers: Natural | Literal["auto"] = "auto"
    pin_memory: bool = True
    prefetch_factor: Count = 2
    persistent_workers: bool = True
    timeout: NonNegative = 0.0


@dataclass
class Optimizer:
    name: Literal["decoupled_adamw", "muon", "lamb"] = "decoupled_adamw"
    lr: Positive = 5e-4
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.98)
    eps: Positive = 1e-6
    weight_decay: BelowOne = 1e-5
    decay_biases_and_norms: bool | None = None
    momentum: BelowOne | None = None
    lr_width: Count | None = None
    embedding_lr_scale: Positive | None = None
    vector_lr_scale: Positive | None = None
    layer_lr_decay: Annotated[Positive, Rule("at most 1", lambda x: x <= 1)] | None = None


@dataclass
class CustomOptimizer(Component):
    lr: Positive = 5e-4


@dataclass
class Scheduler:
    name: Schedule = "linear_decay_with_warmup"
    t_warmup: Span = field(default_factory=lambda: Duration.parse("0.06dur"))
    alpha_f: Share = 0.0
    power: Positive | None = None
    t_decay: Annotated[Span, AboveZero] | None = None
    decay_from_start: bool = False


@dataclass
class CustomScheduler(Component):
    t_warmup: Span | None = None


@dataclass
class NoOptions:
    """A component that is switched on by naming it."""


@dataclass
class GradientClipping:
    clipping_threshold: Positive
    clipping_type: Literal["norm", "value", "adaptive"] = "norm"


@dataclass
class Alibi:
    max_sequence_length: Count
    train_sequence_length_scaling: Annotated[Positive, Rule("at most 1", lambda x: x <= 1)] = 0.25


@dataclass
class GatedLinearUnits:
    gated_layer_bias: bool = False
    non_gated_layer_bias: bool = False


@dataclass
class Algorithms(Extensible):
    gradient_clipping: GradientClipping | None = None
    alibi: Alibi | None = None
    gated_linear_units: GatedLinearUnits | None = None
    low_precision_layernorm: NoOptions | None = None


@dataclass
class SpeedMonitor:
    window_size: Count = 100
    gpu_flops_available: Positive | None = None
    time_unit: TimeUnit = "hours"


@dataclass
class RuntimeEstimator:
    skip_batches: Natural = 1
    time_unit: TimeUnit = "hours"


@dataclass
class OptimizerMonitor:
    log_optimizer_metrics: bool = True
    batch_log_interval: Count = 10


@dataclass
class Callbacks(Extensible):
    speed_monitor: SpeedMonitor | None = None
    lr_monitor: NoOptions | None = None
    memory_monitor: NoOptions | None = None
    runtime_estimator: RuntimeEstimator | None = None
    optimizer_monitor: OptimizerMonitor | None = None


@dataclass
class Wandb:
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] | None = None
    log_artifacts: bool = False
    rank_zero_only: bool = True
    init_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tensorboard:
    log_dir: str | None = None
    flush_interval: Count = 100


@dataclass
class Loggers(Extensible):
    wandb: Wandb | None = None
    tensorboard: Tensorboard | None = None


@dataclass
class Probes:
    """The measures of `bert-recipes evaluate` that run during training."""

    interval: Duration | None = None
    word_order: bool | None = None  # Unset, it runs wherever it can.
    text: list[str] | str | None = None
    pairs: str | None = None
    probe: tuple[str, str] | None = None
    file: str | None = None
    limit: Count | None = None
    probe_task: Literal["classify", "tag"] | None = None
    text_column: str | None = None
    label_column: str | None = None


@dataclass
class Freeze:
    patterns: Annotated[list[str], Rule("a list that is not empty", bool)] | str
    until: Span | None = None  # Unset, they stay frozen for the whole run.


@dataclass
class Recipe:
    """The keys that all tasks share."""

    max_duration: Annotated[Duration, AboveZero, Rule("in ba, sp, ep, tok or time", lambda d: d.unit != "dur")]
    global_train_batch_size: Count

    task: str | Component = "mlm"
    max_seq_len: Length = 128
    tokenizer_name: str | None = None
    model: Model = field(default_factory=Model)
    optimizer: Optimizer | CustomOptimizer = field(default_factory=Optimizer)
    scheduler: Scheduler | CustomScheduler = field(default_factory=Scheduler)
    algorithms: Algorithms = field(default_factory=Algorithms)
    freeze: Freeze | None = None

    run_name: str | None = None
    seed: Seed = 17
    device: Literal["cpu", "gpu", "tpu"] | None = None
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16"] = "auto"
    stop_at: Annotated[Span, AboveZero] | None = None
    device_train_microbatch_size: Count | Literal["auto"] = "auto"
    train_subset_num_batches: Limit = -1

    eval_interval: Duration = field(default_factory=lambda: Duration.parse("2000ba"))
    global_eval_batch_size: Count | None = None
    device_eval_batch_size: Count | Literal["auto"] = "auto"
    eval_subset_num_batches: Limit = -1
    probes: Probes | None = field(default_factory=Probes)

    save_folder: str | None = "runs/{run_name}"
    save_interval: Duration = field(default_factory=lambda: Duration.parse("1000ba"))
    save_num_checkpoints_to_keep: Annotated[int, Rule("at least -1", lambda n: n >= -1)] = -1
    save_keep_every: Annotated[Span, AboveZero] | None = None
    save_overwrite: bool = False
    autoresume: bool = True
    load_path: str | None = None
    grace_period: Annotated[Seconds, AboveZero] = field(default_factory=lambda: Duration.parse("30s"))
    store_timeout: Seconds = field(default_factory=lambda: Duration.parse("10m"))

    progress_bar: bool = False
    log_to_console: bool = True
    console_log_interval: Duration = field(default_factory=lambda: Duration.parse("10ba"))
    python_log_level: Literal["debug", "info", "warning", "error", "critical"] | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)
    loggers: Loggers = field(default_factory=Loggers)

    # Not a key: a `max_duration` that was given as a time. That key then holds the number of steps.
    time_budget: Duration | None = field(default=None, init=False, compare=False)
    # Not a key: the dotted names that the command line set.
    overridden: frozenset[str] = field(default=frozenset(), init=False, compare=False)
    # Not a key: for each dotted name that the user has left to a shipped recipe, that recipe's name.
    shipped_sources: dict[str, str] = field(default_factory=dict, init=False, compare=False)

    @property
    def duration_units(self) -> set[str]:
        """The units that the run's length and its warm-up are given in."""
        return {span.unit for span in (self.max_duration, self.scheduler.t_warmup) if span}

    @property
    def training_length(self) -> int:
        """The most tokens that a training sequence may have."""
        return self.max_seq_len

    @property
    def longest(self) -> int:
        """The most tokens that a sequence may have, in training or in evaluation."""
        return self.max_seq_len

    @property
    def discards_weights(self) -> bool:
        """Whether `load_path` gives the architecture and the tokenizer alone."""
        return False


@dataclass
class PretrainingRecipe(Recipe):
    """The keys of a task that trains on shards."""

    data_local: str | None = None
    data_remote: str | None = None
    mlm_probability: MaskRate = 0.3
    final_mlm_probability: MaskRate | None = None
    mlm_span_length: Annotated[float, Rule("at least 1", lambda x: x >= 1)] | None = None
    whole_word_masking: bool = False
    causal_until: Annotated[Span, Rule("below 1dur", lambda d: d.unit != "dur" or d.value < 1)] | None = None
    sampled_softmax_until: Span | None = None
    unigram_bias: bool | None = None
    cooccurrence_embeddings: bool | None = None
    sentence_loss: Literal["order", "next"] | None = None
    train_loader: Loader = field(default_factory=Loader)
    eval_loader: Loader | None = field(default_factory=Loader)
    load_mode: Literal["auto", "resume", "new_phase", "weights"] = "auto"
    load_weights_only: bool = False

    @property
    def training_length(self) -> int:
        return self.train_loader.dataset.max_seq_len or self.max_seq_len

    @property
    def longest(self) -> int:
        return max(loader.dataset.max_seq_len or 0 for loader in (self.train_loader, self.eval_loader) if loader)


@dataclass
class FinetuningRecipe(Recipe):
    """The keys of a task that fine-tunes a model on files."""

    train_file: str | None = None
    eval_file: list[str] | str | None = None
    test_file: str | None = None
    best_metric: str | None = None
    random_init: bool = False

    @property
    def discards_weights(self) -> bool:
        return self.random_init


@dataclass
class LabelledRecipe(FinetuningRecipe):
    """The keys of a task that reads texts and labels from tables, CoNLL files or the hub."""

    problem_type: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    encoding: str | None = None
    delimiter: Literal["tab", "semicolon", "comma", "bar"] | None = None
    header_line: Natural | None = None
    quotes: Literal["csv", "text"] | None = None
    sheet: str | None = None
    dataset: str | None = None
    data_subset: str | None = None
    train_split: str | None = None
    eval_split: list[str] | str | None = None
    eval_fraction: MaskRate | None = None

    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: list[str] | str | None = None
    label_separator: str | None = None
    labels: list[str] | None = None
    tag_kind: Literal["entities", "words"] | None = None
    class_weights: Literal["balanced"] | dict[str, Positive] | None = None


def class_name(component: str | Component | Optimizer | Scheduler) -> str:
    """Returns the built-in name or the `_target_` that the recipe gives."""
    if isinstance(component, Component):
        return str(component._target_ or component.name)
    return component if isinstance(component, str) else component.name
