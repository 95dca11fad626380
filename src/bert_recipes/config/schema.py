"""The top-level keys of a recipe. Each section's keys are in the `options.py` beside its code."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from bert_recipes.data.options import Loader, MixPhase, Source
from bert_recipes.encoders.options import Algorithms, Model
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.optim.options import CustomOptimizer, CustomScheduler, Optimizer, Scheduler
from bert_recipes.options import (
    NOT_A_KEY,
    AboveZero,
    Component,
    Count,
    Duration,
    Extensible,
    Length,
    Limit,
    MaskRate,
    Natural,
    NonNegative,
    Options,
    Positive,
    Rule,
    Seconds,
    Seed,
    Span,
)

TimeUnit = Literal["seconds", "minutes", "hours", "days"]


@dataclass
class SpeedMonitor(Options):
    window_size: Count = 100
    gpu_flops_available: Positive | None = None
    time_unit: TimeUnit = "hours"


@dataclass
class RuntimeEstimator(Options):
    skip_batches: Natural = 1
    time_unit: TimeUnit = "hours"


@dataclass
class OptimizerMonitor(Options):
    log_optimizer_metrics: bool = True
    batch_log_interval: Count = 10


@dataclass
class Callbacks(Extensible):
    """Composer's callbacks, with its options. Name one to switch it on, as in `callbacks.lr_monitor=true`."""

    speed_monitor: SpeedMonitor | None = None
    lr_monitor: Options | None = None
    memory_monitor: Options | None = None
    runtime_estimator: RuntimeEstimator | None = None
    optimizer_monitor: OptimizerMonitor | None = None


@dataclass
class Wandb(Options):
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] | None = None
    log_artifacts: bool = False
    rank_zero_only: bool = True
    init_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tensorboard(Options):
    log_dir: str | None = None
    flush_interval: Count = 100


@dataclass
class Loggers(Extensible):
    """Composer's loggers, with its options. Name one to switch it on, as in `loggers.wandb.project=bert`.

    TensorBoard writes to `tensorboard` in the run's folder by default.
    """

    wandb: Wandb | None = None
    tensorboard: Tensorboard | None = None


@dataclass
class Probes(Options):
    """The measures of `bert-recipes evaluate` that run during training. `probes=null` turns all of them off."""

    interval: Duration | None = None
    """Unset, it is `eval_interval`. The last step is always probed."""
    word_order: bool | None = None
    """It reads the evaluation data, or else `text`. Unset, it is on in pre-training."""
    text: list[str] | str | None = None
    """As `--text`. It needs a masked-LM head."""
    pairs: str | None = None
    """As `--pairs`. It needs a masked-LM head."""
    probe: tuple[str, str] | None = None
    """As `--probe`: a training file and a dev file"""
    file: str | None = None
    """In fine-tuning: a labelled file to score beside the validation data"""
    limit: Count | None = None
    """The most passages, pairs and rows. Unset, it is 1,000."""
    probe_task: Literal["classify", "tag"] | None = None
    """This key and the next two say how to read the files of `probe`."""
    text_column: str | None = None
    label_column: str | None = None


@dataclass
class Freeze(Options):
    patterns: Annotated[list[str], Rule("a list that is not empty", bool)] | str
    """The names of the parameters that do not train. `*` stands for any text."""
    until: Span | None = None
    """Unset, they stay frozen for the whole run."""


@dataclass
class Recipe(Options):
    """The keys that all tasks share."""

    max_duration: Annotated[Duration, AboveZero, Rule("in ba, sp, ep, tok or time", lambda d: d.unit != "dur")]
    """The length of the run and of its schedule. It may be a time, such as `24h`, or in fine-tuning `auto`."""
    global_train_batch_size: Count
    """Sequences in an optimizer step. It must divide among the ranks."""

    task: str | Component = "mlm"
    """Or `distillation`, `classification`, `token_classification`, `question_answering`, `embedding`,
    `summarization`, `distilled_classification`, `distilled_token_classification`, or a class as `task._target_`.
    A task's own options are `task.OPTION`."""
    max_seq_len: Length = 128
    """The sequence length, special tokens included"""
    tokenizer_name: str | None = None
    """Unset, it is the checkpoint's, else the corpus's, else `bert-base-uncased`."""
    model: Model = field(default_factory=Model)
    optimizer: Optimizer | CustomOptimizer = field(default_factory=Optimizer)
    scheduler: Scheduler | CustomScheduler = field(default_factory=Scheduler)
    algorithms: Algorithms = field(default_factory=Algorithms)
    freeze: Freeze | None = None

    run_name: str | None = None
    """Unset, it is `$COMPOSER_RUN_NAME`, or `bert`."""
    seed: Seed = 17
    """It seeds the weights, the data order, the masks and dropout."""
    device: Literal["cpu", "gpu", "tpu"] | None = None
    """Unset, it is a GPU if there is one."""
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16"] = "auto"
    """`auto` takes the device's fastest."""
    stop_at: Annotated[Span, AboveZero] | None = None
    """Save and stop at this point, without shortening the schedule"""
    device_train_microbatch_size: Count | Literal["auto"] = "auto"
    """Sequences in a forward pass on each rank. Gradient accumulation covers the rest of the batch."""
    train_subset_num_batches: Limit = -1
    """The most batches in an epoch"""

    eval_interval: Duration = Duration.parse("2000ba")
    """The last step is always evaluated."""
    global_eval_batch_size: Count | None = None
    """Unset, it is the training batch's size."""
    device_eval_batch_size: Count | Literal["auto"] = "auto"
    """The microbatch size in evaluation"""
    eval_subset_num_batches: Limit = -1
    """The most batches in an evaluation, which takes a fixed, even sample of the whole split"""
    probes: Probes | None = field(default_factory=Probes)

    save_folder: str | None = "runs/{run_name}"
    """A folder or a bucket. If it is empty, nothing is saved."""
    save_interval: Duration = Duration.parse("1000ba")
    save_num_checkpoints_to_keep: Annotated[int, Rule("at least -1", lambda n: n >= -1)] = -1
    """-1 keeps all, and the shipped recipes keep 2. Finished models and the last one before the decay stay too.
    On S3, 0 keeps all. On a local disk, 0 is an error."""
    save_keep_every: Annotated[Span, AboveZero] | None = None
    """Also save at this interval, such as `0.25dur`, and never delete those checkpoints"""
    save_overwrite: bool = False
    """With `autoresume=false`, replace the run in `save_folder`"""
    autoresume: bool = True
    """Resume from the newest checkpoint in `save_folder`"""
    load_path: str | None = None
    """The start: a checkpoint, a run's folder, a model folder or a hub id"""
    grace_period: Annotated[Seconds, AboveZero] = Duration.parse("30s")
    """The time between a signal and the forced kill"""
    store_timeout: Seconds = Duration.parse("10m")
    """How long to wait for an object store that has stopped responding"""

    progress_bar: bool = False
    """Show Composer's own bars, in place of the one that a terminal gets"""
    log_to_console: bool = True
    """Show the steps and the evaluations"""
    console_log_interval: Duration = Duration.parse("10ba")
    """Each line has the mean loss since the one before."""
    python_log_level: Literal["debug", "info", "warning", "error", "critical"] | None = None
    """As in Composer"""
    callbacks: Callbacks = field(default_factory=Callbacks)
    loggers: Loggers = field(default_factory=Loggers)

    # The dotted keys that the command line set. `config/overrides.py` has all the cases where that matters.
    overridden: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, metadata=NOT_A_KEY)
    # The dotted keys whose values came from the environment. `config/environment.py` finds them.
    private_keys: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, metadata=NOT_A_KEY)
    # For each dotted key that the user has left to a shipped recipe, that recipe's name.
    shipped_sources: dict[str, str] = field(default_factory=dict, kw_only=True, compare=False, metadata=NOT_A_KEY)
    # The dotted keys that are `auto`, and hold a usual value until they are chosen. See `config/automatic.py`.
    automatic: frozenset[str] = field(default=frozenset(), kw_only=True, metadata=NOT_A_KEY)
    # Those that were `auto`, and have their value now.
    chosen: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, metadata=NOT_A_KEY)

    @property
    def overwrites(self) -> bool:
        """Whether the run takes the place of one that is in `save_folder`."""
        return self.save_overwrite and not self.autoresume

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
    """The corpus's folder. With `data_remote`, it is the local cache."""
    data_remote: str | None = None
    """The corpus in a bucket, or on a slow disk"""
    corpora: dict[str, str | Source | None] | None = None
    """Further corpora by name, as in `corpora.legal=DIR`. Each is a folder, a URL, or a section with `local`, `remote`
    and `split`. The corpus of `data_local` is called `main`."""
    mix: dict[str, NonNegative | None] | None = None
    """The streams' shares of a batch by name, as in `mix.legal=0.3`. The others divide the rest, by their sizes or
    their own weights."""
    mix_temperature: Positive | None = None
    """The streams that `mix` does not name get shares in proportion to their sizes to the power of 1 over this."""
    mix_phases: dict[str, MixPhase | None] | None = None
    """Named changes of the mix. Each has a `start`, and a `mix`, a `temperature` or both."""
    mlm_probability: MaskRate = 0.3
    """The masking rate in training"""
    final_mlm_probability: MaskRate | None = None
    """The masking rate moves in a straight line to this value, at the last step."""
    mlm_span_length: Annotated[float, Rule("at least 1", lambda x: x >= 1)] | None = None
    """The mean length of a masked span, in training"""
    whole_word_masking: bool = False
    """In training, mask all of a word's tokens or none"""
    causal_until: Annotated[Span, Rule("below 1dur", lambda d: d.unit != "dur" or d.value < 1)] | None = None
    """The end of the causal stage, whose steps predict the next token"""
    sampled_softmax_until: Span | None = None
    """Up to here, a step scores only a sample of the vocabulary."""
    unigram_bias: bool | None = None
    """From random weights, start the decoder's bias at the tokens' log-frequencies in the first 4,096 samples"""
    cooccurrence_embeddings: bool | None = None
    """From random weights, start the embeddings from counts of each token's neighbours"""
    sentence_loss: Literal["order", "next"] | None = None
    """Add ALBERT's or BERT's sentence-level loss"""
    train_loader: Loader = field(default_factory=Loader)
    eval_loader: Loader | None = field(default_factory=Loader)
    """It has the keys of `train_loader`. `null` turns evaluation off."""
    load_mode: Literal["auto", "resume", "new_phase", "weights"] = "auto"
    """What is kept of `load_path`"""
    cooldown: Count | Literal["auto"] | None = None
    """End the unfinished run of `load_path` after this many more steps, at a falling rate. `bert-recipes cooldown`
    sets it."""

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
    """With a list, the second file's metric names end in `_2`."""
    test_file: str | None = None
    """Scored once, on the best checkpoint, when the run has finished. On a finished run, that takes no training."""
    best_metric: str | None = None
    """The metric that picks the best checkpoint, or `loss`. Unset, it is the task's first, such as `macro_f1`."""
    baselines: bool = True
    """Compare the best checkpoint with baselines at the end. That takes another pass over the validation rows."""
    allow_unknown: bool = False
    """Train even if over 5% of the training data's tokens are unknown to the tokenizer."""
    random_init: bool = False
    """Train from random weights. `load_path` then gives only the architecture and the tokenizer."""

    @property
    def discards_weights(self) -> bool:
        return self.random_init


@dataclass
class LabelledRecipe(LabelledOptions, FinetuningRecipe):
    """The keys of the built-in fine-tuning tasks."""
