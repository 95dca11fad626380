"""What our checkpoints hold beside Composer's state. `migrations.py` reads the earlier formats."""

from dataclasses import dataclass, field
from typing import Any

from bert_recipes.options import TARGET

FORMAT_VERSION = 6


@dataclass
class Origin:
    """A `load_path` that a run was started or continued from."""

    path: str
    identity: str
    mode: str


@dataclass
class Record:
    """What our checkpoints hold beyond Composer's state, so that they describe themselves."""

    recipe: dict[str, Any]
    model_config: dict[str, Any]
    tokenizer_name: str
    tokenizer_files: dict[str, str]
    data_fingerprint: str
    microbatch_size: int
    ranks: int
    phase: int
    origins: list[Origin]
    total_steps: int
    run_id: str  # The same through all restarts.
    threads: int
    is_finetuning: bool
    length: int  # The training sequences' max_seq_len.
    progress: dict[str, Any] = field(default_factory=dict)
    health: dict[str, Any] = field(default_factory=dict)
    evaluation_due: bool = False  # An evaluation was to follow this step.
    checkpoints: list[str] = field(default_factory=list)  # The run's own, which it may prune.
    spared: list[str] = field(default_factory=list)  # Never pruned: finished models, milestones, those before a rise.
    scores: dict[str, Any] = field(default_factory=dict)  # In a fine-tuning run's best checkpoint: its evaluation.
    precision: str | None = None  # The one that the run used, also under `auto`.
    exported_extras: list[str] = field(default_factory=list)  # The objective's further models that go into exports.
    components: dict[str, Any] = field(default_factory=dict)  # The states of added callbacks and algorithms, by key.
    ended_early: bool = False  # A callback ended the run at this step.
    causal_steps: int = 0  # The run's first steps, which predict the next token.
    time_budget: str | None = None  # The time that the recipe's `max_duration` in steps was fitted to.
    chosen_keys: list[str] | None = None  # Those that were `auto`. It is None from a release that had no such keys.
    frozen_steps: int = 0  # The run's first steps, in which `freeze` holds.
    has_frozen: bool = False  # Then the optimizer may have no state for some parameters.
    history: list[dict[str, Any]] = field(default_factory=list)  # The phases before this run's.
    fingerprint: dict[str, Any] = field(default_factory=dict)  # The plan's, by its parts. Format 5 had none.
    decay_step: int | None = None  # The last step before the decay, in pre-training whose rate has a stable stage.
    transition: dict[str, Any] = field(default_factory=dict)  # The `Transition` of training/schedule.py.
    mixture: dict[str, Any] = field(default_factory=dict)  # The streams and their shares. See data/mixture.py.
    seen_rows: dict[str, Any] = field(default_factory=dict)  # Hashes of fine-tuning's rows. See labelled/overlap.py.
    private_keys: list[str] = field(default_factory=lambda: ["*"])  # As in `Recipe`. With `*`, any key may be one.
    unknown_share: float | None = None  # Of the evaluation data's tokens, those that the tokenizer does not know.

    @property
    def is_finished(self) -> bool:
        """Whether this checkpoint is from the run's last step."""
        return self.progress["step"] >= self.total_steps

    def class_name(self, key: str) -> str:
        """Returns the name or the `_target_` of the task or the optimizer. It is only ever compared and shown."""
        component = self.recipe[key]
        return component if isinstance(component, str) else component.get(TARGET) or component["name"]
