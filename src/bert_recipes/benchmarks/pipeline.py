"""Measures what surrounds the step: the trainer, the loader, a resume, conversion, opening a corpus, and `plan`."""

import contextlib
import copy
import itertools
import json
import math
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from composer import Callback, Event, Logger, State
from streaming import MDSWriter

from bert_recipes.benchmarks import Case, Row, ratios, spread
from bert_recipes.config.load import load_recipe
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.corpus.convert import convert
from bert_recipes.corpus.segments import Conversion
from bert_recipes.corpus.writers import ShardFormat
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source
from bert_recipes.runlog import METRICS, parse_log
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.callbacks.guards import GradientGuard
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.optimizer import build_optimizer
from bert_recipes.training.plan import Plan
from bert_recipes.training.resolve import resolve
from bert_recipes.training.trainer import build_trainer

_WARM_UP_STEPS = 2
_SEQUENCES_PER_ROUND = 20_000
_DOCUMENTS_PER_BARE_BATCH = 1000
_RESUMED_STEPS = (1, 700, 70_000, 7_000_000)
# C4 at 128 tokens has 1.56 billion samples, in shards of 64 MiB.
_SHARDS, _SAMPLES_PER_SHARD, _LENGTH = 6_240, 250_000, 128
_STEPS = (0, 380_000)  # The second is near the end of the first epoch, at 4,096 samples a batch.
_RSS_BYTES = 1 if sys.platform == "darwin" else 1024  # The unit of `ru_maxrss`.
_COMMAND = [sys.executable, "-c", "from bert_recipes.cli.main import main; main()"]
_ONE_RANK = [sys.executable, "-c", "from bert_recipes.cli.main import run_rank; run_rank()"]


class _BareTwin(Callback):
    """After each of the Trainer's steps, takes the same step bare on a copy. All the time between is the Trainer's."""

    def __init__(self, recipe: Recipe, state: State) -> None:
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


def _set_up(recipe: PretrainingRecipe) -> Plan:
    return resolve(recipe)


@contextlib.contextmanager
def _scratch_run(name: str, *overrides: str) -> Iterator[PretrainingRecipe]:
    """Gives a recipe that runs on the CPU without evaluations, and saves to a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(name, [*overrides, "eval_loader=null", f"save_folder={folder}", "device=cpu"])
        assert isinstance(recipe, PretrainingRecipe)
        yield recipe


def _small_run(corpus: str, rounds: int, *overrides: str) -> contextlib.AbstractContextManager[PretrainingRecipe]:
    steps = _WARM_UP_STEPS + rounds + 1  # The extra step keeps the last checkpoint out of the timing.
    return _scratch_run("mosaic-bert-small", f"data_local={corpus}", f"max_duration={steps}ba", *overrides)


def _read_batch_after(plan: Plan, step: int) -> None:
    plan.train_loader.step, plan.train_loader.cursor = step, plan.timeline.at(step).cursor
    next(iter(plan.train_loader))


def measure_trainer(corpus: str, rounds: int) -> list[Row]:
    """Compares the trainer's steps with the same steps taken bare."""
    diagnosis: defaultdict[int, float] = defaultdict(float)
    with _small_run(corpus, rounds) as recipe:
        plan = _set_up(recipe)
        trainer = build_trainer(plan).trainer
        twin = _BareTwin(plan.recipe, trainer.state)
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


def measure_loader(corpus: str, rounds: int) -> list[Row]:
    """Measures the sequences a second that one loader worker gives."""
    with _small_run(corpus, rounds, "train_loader.num_workers=1") as recipe:
        plan = _set_up(recipe)
    batches = itertools.chain.from_iterable(itertools.repeat(plan.train_loader))
    next(batches)
    speeds = []
    for _ in range(rounds):
        start, sequences = time.perf_counter(), 0
        while sequences < _SEQUENCES_PER_ROUND:
            sequences += next(batches).samples
        speeds.append(sequences / (time.perf_counter() - start))
    return [{"workers": recipe.train_loader.num_workers, "sequences_per_second": spread(speeds)}]


def measure_resume(corpus: str, rounds: int) -> list[Row]:
    """Measures the time from opening the data to holding the next batch: the part of a resume that knows the step."""
    seconds: dict[int, list[float]] = {step: [] for step in _RESUMED_STEPS}
    with _small_run(corpus, rounds) as recipe:
        for _, step in itertools.product(range(rounds), seconds):
            start = time.perf_counter()
            _read_batch_after(_set_up(recipe), step)
            seconds[step].append(time.perf_counter() - start)
    return [{"after_step": step, "seconds_to_next_batch": spread(values)} for step, values in seconds.items()]


def measure_conversion(source: Source, tokenizer_name: str, rounds: int) -> list[Row]:
    """Compares conversion with bare encoding, which has its documents in memory and throws the encodings away."""
    tokenizer = Tokenizer(tokenizer_name)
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


def _write_corpus(folder: Path, tokenizer: Tokenizer) -> None:
    """Writes one shard and links all others to it, so that the corpus takes the disk space of one."""
    ids = np.resize(np.arange(tokenizer.size), tokenizer.room(_LENGTH))
    sample = {"input_ids": tokenizer.frame(ids).astype(np.uint16)}
    with MDSWriter(out=str(folder), columns={"input_ids": "ndarray:uint16"}, hashes=["xxh64"]) as writer:
        for _ in range(_SAMPLES_PER_SHARD):
            writer.write(sample)
    index = json.loads((folder / "index.json").read_text())
    (first,) = index["shards"]
    for number in range(1, _SHARDS):
        name = f"shard.{number:05}.mds"
        (folder / name).hardlink_to(folder / first["raw_data"]["basename"])
        index["shards"].append({**first, "raw_data": {**first["raw_data"], "basename": name}})
    (folder / "index.json").write_text(json.dumps(index))


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_BYTES / 1e6


def _open(recipe: PretrainingRecipe, step: int) -> dict[str, float]:
    start, before = time.perf_counter(), _peak_mb()
    plan = _set_up(recipe)
    opened = {"seconds_to_open": time.perf_counter() - start, "mb_to_open": _peak_mb() - before}
    _read_batch_after(plan, step)
    return {**opened, "seconds_to_batch": time.perf_counter() - start, "mb_to_batch": _peak_mb() - before}


def _in_a_new_process(recipe: PretrainingRecipe, step: int) -> dict[str, float]:
    """Runs `_open` in a new process, since a process's peak memory never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_open, recipe, step).result()


def measure_opening(tokenizer_name: str, rounds: int) -> list[Row]:
    """Measures the time and memory that one rank needs to open a corpus the size of C4, and to get its first batch.

    Memory is the rise of the peak resident size, over that of a process that has imported the libraries.
    """
    with tempfile.TemporaryDirectory() as folder:
        _write_corpus(Path(folder, "train"), Tokenizer(tokenizer_name))
        places = [f"data_local={folder}", f"save_folder={folder}/run", f"tokenizer_name={tokenizer_name}"]
        alone = ["device=cpu", "eval_loader=null", "train_loader.num_workers=0"]
        recipe = load_recipe("mosaic-bert-base", [*places, *alone, f"max_duration={_STEPS[-1] + 1}ba"])
        assert isinstance(recipe, PretrainingRecipe)
        rows: list[Row] = []
        for step in _STEPS:
            found = [_in_a_new_process(recipe, step) for _ in range(rounds)]
            figures = {name: spread([one[name] for one in found]) for name in found[0]}
            rows.append({"samples": _SHARDS * _SAMPLES_PER_SHARD, "after_step": step, **figures})
    return rows


def _run(command: Sequence[str]) -> tuple[str, int]:
    """Runs a command, and returns its output and its peak resident memory in bytes."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    if status:
        raise UserError("A command of the benchmark failed. Its own message is above.")
    return output, usage.ru_maxrss * _RSS_BYTES


def measure_plan(corpus: str, case: Case, steps: int) -> Row:
    """Compares the estimates of `plan` with what a real run takes. Each command runs in a process of its own."""
    run = [f"model.model_config.{key}={value}" for key, value in case.sizes.items()]
    run += [f"data_local={corpus}", f"max_seq_len={case.length}", f"global_train_batch_size={case.batch}", "device=cpu"]
    # The log times the middle checkpoint and evaluation. The last ones are not logged, and are taken to last as long.
    run += [f"max_duration={2 * steps}ba", f"save_interval={steps}ba", f"eval_interval={steps}ba"]
    with tempfile.TemporaryDirectory() as folder:
        run = ["mosaic-bert-small", *run, "eval_subset_num_batches=2", f"save_folder={folder}"]
        planned = json.loads(_run([*_COMMAND, "plan", *run, "--json"])[0])
        memory = _run([*_ONE_RANK, *run])[1]
        lines = [line for line in parse_log(Path(folder, METRICS).read_text()) if "seconds" in line]
        size = Path(folder, "latest-rank0.pt").stat().st_size
    seconds = sum(line["seconds"] + 2 * (line["checkpoint_seconds"] + line["evaluation_seconds"]) for line in lines)
    planned_seconds = 3600 * math.sqrt(planned["hours"]["low"] * planned["hours"]["high"])
    return {
        "case": case.name,
        "peak_mib": memory / 2**20,
        "planned_over_real_memory": planned["peak_memory_bytes"] / memory,
        "seconds": seconds,
        "planned_over_real_time": planned_seconds / seconds,
        "checkpoint_mb": size / 1e6,
        "planned_over_real_checkpoint": planned["checkpoint_bytes"] / size,
    }
