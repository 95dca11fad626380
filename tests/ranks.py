"""Real ranks in processes of their own, forked from one that has imported the stack, so that they start at once."""

import gc
import itertools
import multiprocessing
import os
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from bert_recipes.cli.main import run_rank
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.optim.muon import Muon
from bert_recipes.training.callbacks.step import StepSetup
from bert_recipes.training.composer_model import ObjectiveModel

PRELOADED = ("extend", "tasks.catalog", "data.dataset", "labelled.load", "training.run", "cli.main", "api.ranks")
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([*(f"bert_recipes.{name}" for name in PRELOADED), "pytest"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Fault:
    """What befalls `rank` in training step `step`, or else in its `evaluation`-th evaluation microbatch."""

    actions: str
    step: int = 0
    evaluation: int = 0
    rank: int = 0
    in_loader: bool = False  # While the step's batch is made.

    def strike(self):
        for action in self.actions.split():
            if action == "hang":
                time.sleep(600)
            elif action == "stall":
                time.sleep(1.5)
            elif action == "raise":
                raise KeyError("the root cause")
            elif action == "unpipe":  # As when `tee` has gone.
                reader, writer = os.pipe()
                os.close(reader)
                os.dup2(writer, 1)
            elif action == "oom":
                torch.empty(2**50)
            else:  # A signal's name, with `group:` before it for this rank's loader workers too.
                (os.killpg if ":" in action else os.kill)(os.getpid(), signal.Signals[action.rpartition(":")[2]])
                time.sleep(0.3)

    def install(self, patch=setattr):
        begin, evaluate, calls = StepSetup.batch_start, ObjectiveModel.eval_forward, []

        def batch_start(setup, state, logger):
            begin(setup, state, logger)
            if state.timestamp.batch + 1 == self.step and not self.in_loader:
                self.strike()

        def batch(dataset, request, make=MaskedDataset.batch):
            if self.in_loader and request.step == self.step:
                self.strike()
            return make(dataset, request)

        def eval_forward(model, batch):
            calls.append(None)
            if len(calls) == self.evaluation:
                self.strike()
            return evaluate(model, batch)

        patch(MaskedDataset, "batch", batch)
        patch(StepSetup, "batch_start", batch_start)
        patch(ObjectiveModel, "eval_forward", eval_forward)


class InMuonExchange(Fault):
    """It strikes after the gradients have been summed, when the other ranks wait for this one's matrices."""

    def install(self):
        prepare, steps = Muon.prepare_step, itertools.count(1)

        def prepare_step(optimizer, peers):
            if next(steps) == self.step:
                self.strike()
            prepare(optimizer, peers)

        Muon.prepare_step = prepare_step


class CountEvents(Fault):
    """Writes a line for each sum of gradients, with whether Python then collects garbage by itself."""

    def install(self):
        wrap, log = torch.nn.parallel.DistributedDataParallel.__init__, Path("events").open("w", buffering=1)  # noqa: SIM115

        def counted(group, bucket):
            print("reduce", gc.isenabled(), file=log)
            return allreduce_hook(group, bucket)

        def init(self, *arguments, **options):
            wrap(self, *arguments, **options)
            self.register_comm_hook(None, counted)

        torch.nn.parallel.DistributedDataParallel.__init__ = init


def _rank(arguments, environment, folder, log, fault):
    os.setsid()
    os.environ.update(environment)
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if fault:
        fault.install()
    run_rank(arguments)


def job_in(folder, arguments):
    folder.mkdir()
    _rank(["test/main", *arguments], {}, folder, "log", None)


def run_ranks(*arguments, ranks=2, fault=None, nodes=False, recipe="test/main"):
    """Each rank's exit status, and each one's output. With `nodes`, every rank has a disk of its own."""
    shared = {**os.environ, "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes, logs = [], [Path(f"rank{rank}.log").absolute() for rank in range(ranks)]
    for rank, log in enumerate(logs):
        folder = Path(f"node{rank}" if nodes else ".").absolute()
        folder.mkdir(exist_ok=True)
        place = (0, 1, rank) if nodes else (rank, ranks, 0)
        own = dict(zip(("LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"), map(str, place), strict=True))
        environment = {**shared, **own, "RANK": str(rank), "TMPDIR": str(folder)}
        job = (
            [recipe, *map(str, arguments)],
            environment,
            folder,
            log,
            fault if fault and fault.rank == rank else None,
        )
        processes.append(CONTEXT.Process(target=_rank, args=job))
        processes[-1].start()
    try:
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes], [log.read_text() for log in logs]
    finally:
        for process in processes:
            process.kill()


def finish_on_ranks(*arguments, **options):
    statuses, outputs = run_ranks(*arguments, **options)
    assert set(statuses) == {0}, "\n".join(outputs)
    return outputs[0]
