"""The interface between the trainer and a task. The trainer never asks which task it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from transformers import PretrainedConfig

from bert_recipes.config.durations import Duration
from bert_recipes.config.schema import Loader, Recipe
from bert_recipes.data.batch import Curriculum, Samples
from bert_recipes.encoders.interface import Encoder, HeadName
from bert_recipes.errors import UserError, suggest
from bert_recipes.inference.predictor import Predictor
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start
from bert_recipes.training.timeline import Timeline

if TYPE_CHECKING:
    from bert_recipes.training.setup import Setup

Scores = dict[str, Any]  # An evaluation's `step`, its metrics by name, and its number of `samples`.


class Feed(NamedTuple):
    """Samples, and how they are loaded."""

    samples: Samples
    loader: Loader


class ScheduledProbe(NamedTuple):
    """A measure that is taken during training. It must leave the encoder and the random generators as they were."""

    interval: Duration
    score: Callable[[Encoder], dict[str, float]]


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

    def check_recipe(self) -> None:
        """Refuses settings that have no meaning for this task."""
        return

    @abstractmethod
    def start(self) -> Start:
        """Decides which checkpoint the run starts from, and which folder it writes to."""

    @abstractmethod
    def tokenizer(self, start: Start) -> Tokenizer:
        """Returns the run's tokenizer."""

    @abstractmethod
    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        """Returns the training and the evaluation data. What the data settles about the model goes into `config`."""

    @abstractmethod
    def load_weights(self, setup: "Setup", encoder: Encoder) -> None:
        """Fills the new encoder from the start's checkpoint, if there is one."""

    @abstractmethod
    def objective(self, setup: "Setup", encoder: Encoder) -> Objective:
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

    def probes(self, setup: "Setup") -> list[ScheduledProbe]:
        """Reads the data of the recipe's `probes`, and returns them."""
        return []

    def test(self, setup: "Setup") -> Callable[[Encoder], Scores] | None:
        """Reads the test data, if there is any, and returns the function that scores the best checkpoint on it."""
        return None

    def results(self) -> dict[str, Any]:
        """Returns what results.json holds beside the scores."""
        return {}

    def warnings(self, best: Scores) -> Sequence[str]:
        """Returns what the user should be told about the best evaluation."""
        return ()

    def assume_absent_data(self) -> None:
        """Lets a plan be made on a machine that does not have the data, if the task can stand in for it."""
        return
