"""A run's plan, and the interface of the task that it asks. The trainer never asks which task it has.

Tasks import this, and `predict` imports tasks, so it loads neither Composer nor Streaming.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from transformers import PretrainedConfig

from bert_recipes.config.components import construct, import_class, require_subclass, task_component
from bert_recipes.config.schema import Recipe
from bert_recipes.config.validation import check_options
from bert_recipes.console import Message
from bert_recipes.data.batch import Curriculum, Samples
from bert_recipes.data.options import Loader
from bert_recipes.encoders.interface import Encoder, HeadName
from bert_recipes.errors import UserError, suggest
from bert_recipes.inference.predictor import Predictor
from bert_recipes.options import Duration
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start
from bert_recipes.training.timeline import Timeline

if TYPE_CHECKING:
    from bert_recipes.data.loader import BatchLoader
    from bert_recipes.training.hardware.device import Hardware
    from bert_recipes.training.schedule import Schedule

Scores = dict[str, Any]  # An evaluation's `step`, its metrics by name, and its number of `samples`.


class Feed(NamedTuple):
    """Samples, and how they are loaded."""

    samples: Samples
    loader: Loader


class ScheduledProbe(NamedTuple):
    """A measure that is taken during training. It must leave the encoder and the random generators as they were."""

    interval: Duration
    score: Callable[[Encoder], dict[str, float]]


@dataclass(frozen=True)
class Plan:
    """All that a run will do. `resolve` makes it, and training, `plan`, time budgets and suites read it."""

    recipe: Recipe  # With what the start has settled, and with `max_duration` never a time.
    task: "Task"
    start: Start
    hardware: "Hardware"
    tokenizer: Tokenizer
    config: PretrainedConfig
    train_loader: "BatchLoader"
    eval_loader: "BatchLoader | None"
    timeline: Timeline
    schedule: "Schedule"
    decay_step: int | None  # The last step before the decay, whose checkpoint is kept for a longer run.
    curriculum: Curriculum
    frozen_steps: int  # The last step of `freeze.until`.
    time_budget: Duration | None  # The time that the user gave as `max_duration`.
    awaits_timing: bool  # The steps that fit that time are not known yet, so `max_duration` is a stand-in.
    probes: Sequence[ScheduledProbe] = ()
    test: Callable[[Encoder], Scores] | None = None
    messages: Sequence[Message] = ()  # What resolving had to tell the user.
    is_rehearsal: bool = False  # The model will only be checked or timed, so its starting weights do not matter.


def check_best_metric(wanted: str | None, names: Sequence[str]) -> None:
    if wanted and wanted not in names:
        hint = suggest(wanted, names, "ones")
        raise UserError(f"There is no best_metric '{wanted}' for this task and its labels. {hint}")


class Task(ABC):
    """All that differs between tasks. The arguments of a task's class are its options, as `task.OPTION`.

    The abstract methods are called in the order in which they stand here.
    """

    keys: ClassVar[type[Recipe]]  # The recipe's top-level keys.
    head: ClassVar[HeadName]
    predictor: ClassVar[type[Predictor] | None] = None
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)  # Metrics whose names begin with these.
    evaluates_loaded_weights: ClassVar[bool] = False  # Whether an evaluation comes before the first step.
    # The recipe keys that set the level of the loss. With None, the loss is too noisy to be watched for a rise.
    loss_level_keys: ClassVar[tuple[str, ...] | None] = None

    recipe: Recipe  # It is set right after the task is constructed.
    start: Start | None = None  # It is set once it is chosen, before any data is read.

    def check_recipe(self) -> None:
        """Refuses settings that have no meaning for this task."""
        return

    @abstractmethod
    def tokenizer(self, start: Start) -> Tokenizer:
        """Returns the run's tokenizer."""

    @abstractmethod
    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        """Returns the training and the evaluation data. What the data settles about the model goes into `config`."""

    @abstractmethod
    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        """Fills the new encoder from the start's checkpoint, if there is one."""

    @abstractmethod
    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        """Returns the objective, on the CPU."""

    def check_objective(self, objective: Objective) -> None:
        """Refuses settings that a subclass's own objective would ignore."""
        return

    @property
    def best_metric(self) -> str | None:
        """The metric that picks the best checkpoint. Without one, there is no best checkpoint and no results.json."""
        return None

    def curriculum(self, start: Start, timeline: Timeline) -> Curriculum:
        """Returns what changes from step to step in the making of a batch."""
        return Curriculum()

    def probes(self, plan: Plan) -> list[ScheduledProbe]:
        """Reads the data of the recipe's `probes`, and returns them."""
        return []

    def test(self, plan: Plan) -> Callable[[Encoder], Scores] | None:
        """Reads the test data, if there is any, and returns the function that scores the best checkpoint on it."""
        return None

    def results(self) -> dict[str, Any]:
        """Returns what results.json holds beside the scores."""
        return {}

    def baselines(self, plan: Plan, best: Callable[[], Encoder] | None) -> dict[str, Any]:
        """Returns the baselines' scores for results.json. `best` loads the best checkpoint."""
        return {}

    def seen_rows(self) -> dict[str, Any]:
        """Returns what the checkpoints keep of the data, so that `evaluate` can leave those rows out."""
        return {}

    def start_seconds(self, plan: Plan, encoder: Encoder) -> float:
        """Estimates the time of what `load_weights` leaves out in a rehearsal."""
        return 0.0

    def warnings(self, best: Scores) -> Sequence[str]:
        """Returns what the user should be told about the best evaluation."""
        return ()

    def assume_absent_data(self) -> None:
        """Lets a plan be made on a machine that does not have the data, if the task can stand in for it."""
        return


def task_class(target: str, key: str) -> type[Task]:
    cls = import_class(target, key)
    require_subclass(cls, Task, "bert_recipes.extend.Task", key)
    return cls


def build_task(recipe: Recipe) -> Task:
    component = task_component(recipe.task)
    cls = task_class(str(component._target_), "task")
    task: Task = construct(cls, "task", **check_options(cls, component.others, "task"))
    task.recipe = recipe
    task.check_recipe()
    return task
