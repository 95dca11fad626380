"""What surrounds the step: the trainer, the loader and the converter, each against its bare counterpart."""

import copy
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from composer import Callback, Event, Logger, State

from bert_recipes.benchmarks.report import Row, ratios, spread
from bert_recipes.config.schema import PretrainingRecipe
from bert_recipes.corpus.convert import Conversion, convert
from bert_recipes.corpus.writers import ShardFormat
from bert_recipes.readers.files import ReadOptions
from bert_recipes.readers.sources import open_source
from bert_recipes.tasks.catalog import build_task
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.callbacks.guards import GradientGuard
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.components.optimizer import build_optimizer
from bert_recipes.training.setup import make_setup
from bert_recipes.training.trainer import build_trainer

_WARM_UP_STEPS = 2
_SEQUENCES_PER_ROUND = 20_000
_DOCUMENTS_PER_BARE_BATCH = 1000
_RESUMED_STEPS = (1, 700, 70_000, 7_000_000)


class _BareTwin(Callback):
    """After each of the Trainer's steps, takes the same step bare on a copy. All the time between is the Trainer's."""

    def __init__(self, recipe: PretrainingRecipe, state: State) -> None:
        self._objective = copy.deepcopy(state.model.objective)
        self._optimizer = build_optimizer(recipe, self._objective, self._objective.encoder.config.hidden_size)
        self.speeds: dict[str, list[float]] = {"trainer": [], "bare": []}
        self.bare_seconds: dict[int, float] = {}
        self._handed_back = time.perf_counter()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        start = time.perf_counter()
        for microbatch in state.batch.split(state.device_train_microbatch_size):
            self._objective(microbatch).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        end, tokens = time.perf_counter(), len(state.batch.input_ids)
        if state.timestamp.batch > _WARM_UP_STEPS:
            self.speeds["trainer"].append(tokens / (start - self._handed_back))
            self.speeds["bare"].append(tokens / (end - start))
            self.bare_seconds[int(state.timestamp.batch)] = end - start
        self._handed_back = end


def _clock(callback: Callback, seconds: defaultdict[int, float]) -> None:
    """Adds the time that the callback takes to its step's."""
    run_event = callback.run_event

    def timed(event: Event, state: State, logger: Logger) -> None:
        start = time.perf_counter()
        run_event(event, state, logger)
        seconds[int(state.timestamp.batch) + (event != Event.BATCH_END)] += time.perf_counter() - start

    callback.run_event = timed


def trainer_overrides(rounds: int, folder: str) -> list[str]:
    """The checkpoint at the last step is left out of the timing by one extra step."""
    return [f"max_duration={_WARM_UP_STEPS + rounds + 1}ba", "eval_loader=null", f"save_folder={folder}", "device=cpu"]


def measure_trainer(recipe: PretrainingRecipe) -> list[Row]:
    trainer = build_trainer(make_setup(build_task(recipe))).trainer
    twin = _BareTwin(recipe, trainer.state)
    diagnosis: defaultdict[int, float] = defaultdict(float)
    for callback in trainer.state.callbacks:
        if isinstance(callback, StepTimer | GradientGuard):
            _clock(callback, diagnosis)
    trainer.state.callbacks.append(twin)
    trainer.fit()
    trainer.close()
    speeds = {name: values[:-1] for name, values in twin.speeds.items()}
    rows: list[Row] = [
        {"step": name, "tokens_per_second": spread(values), "share_of_bare": ratios(values, speeds["bare"])}
        for name, values in speeds.items()
    ]
    rows[0]["diagnosis_percent"] = spread([100 * diagnosis[step] / bare for step, bare in twin.bare_seconds.items()])
    return rows


def measure_loader(recipe: PretrainingRecipe, rounds: int) -> list[Row]:
    setup = make_setup(build_task(recipe))
    batches = itertools.chain.from_iterable(itertools.repeat(setup.train_loader))
    next(batches)
    speeds = []
    for _ in range(rounds):
        start, sequences = time.perf_counter(), 0
        while sequences < _SEQUENCES_PER_ROUND:
            sequences += next(batches).samples
        speeds.append(sequences / (time.perf_counter() - start))
    return [{"workers": recipe.train_loader.num_workers, "sequences_per_second": spread(speeds)}]


def measure_resume(recipe: PretrainingRecipe, rounds: int) -> list[Row]:
    """From opening the data to holding the next batch, which is all of a restart that knows the step."""
    seconds: dict[int, list[float]] = {step: [] for step in _RESUMED_STEPS}
    for _, step in itertools.product(range(rounds), seconds):
        start = time.perf_counter()
        setup = make_setup(build_task(recipe))
        setup.train_loader.step, setup.train_loader.cursor = step, setup.timeline.at(step).cursor
        next(iter(setup.train_loader))
        seconds[step].append(time.perf_counter() - start)
    return [{"after_step": step, "seconds_to_next_batch": spread(values)} for step, values in seconds.items()]


def measure_conversion(inputs: Sequence[str], tokenizer_name: str, rounds: int) -> list[Row]:
    """The bare side has its documents in memory already, and throws the encodings away."""
    tokenizer = Tokenizer(tokenizer_name)
    source = open_source(inputs, None, ReadOptions(), Path(tempfile.gettempdir()))
    documents = [text for entry in source.splits["train"] for text in entry.documents()]
    megabytes = sum(len(text.encode()) for text in documents) / 1e6

    def whole() -> None:
        with tempfile.TemporaryDirectory() as folder:
            convert(Conversion(source, ["train"], ShardFormat(tokenizer, (128, 512))), Path(folder))

    def bare() -> None:
        for start in range(0, len(documents), _DOCUMENTS_PER_BARE_BATCH):
            tokenizer._backend.encode_batch_fast(documents[start : start + _DOCUMENTS_PER_BARE_BATCH], False, False)

    sides = {"conversion": whole, "bare encoding": bare}
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, work) in itertools.product(range(rounds), sides.items()):
        start = time.perf_counter()
        work()
        speeds[name].append(megabytes / (time.perf_counter() - start))
    bare_speeds = speeds["bare encoding"]
    return [
        {"work": name, "mb": megabytes, "mb_per_second": spread(values), "share_of_bare": ratios(values, bare_speeds)}
        for name, values in speeds.items()
    ]
