"""The queue before the model. One thread runs it, on all the texts that have come while it was busy."""

import asyncio
import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.data.inputs import Role
from bert_recipes.inference.predictor import Predictor, Text

TEXTS_AT_ONCE = 256  # A larger request is queued in parts, so that others get a turn between them.


@dataclass(frozen=True)
class Query:
    """Texts for the model, with the options that must agree for them to share a batch with others."""

    texts: Sequence[Text]
    top_k: int | None = None
    role: Role | None = None
    first: int = 1  # What messages call its first text.


@dataclass
class Answer:
    results: list[Any]
    tokens: int = 0
    cut: int = 0  # The texts that were too long.


@dataclass
class _Job:
    query: Query
    reply: Callable[[Answer | Exception], object]
    is_unwanted: threading.Event = field(default_factory=threading.Event)


class _Abandoned(Exception):
    """All clients of a batch have left."""


class Batcher:
    def __init__(self, predictor: Predictor, on_batch: Callable[[int], object]) -> None:
        self._predictor = predictor
        self._on_batch = on_batch
        self._usual_role = predictor.role
        self._waiting: deque[_Job] = deque()
        self._worker = ThreadPoolExecutor(1)

    async def answer(self, query: Query) -> Answer:
        """If this is cancelled, a job that waits is dropped, and one that runs alone ends after its batch."""
        loop = asyncio.get_running_loop()
        replies: asyncio.Queue[Answer | Exception] = asyncio.Queue()
        job = _Job(query, lambda reply: loop.is_closed() or loop.call_soon_threadsafe(replies.put_nowait, reply))
        self._waiting.append(job)
        self._worker.submit(self._work)
        try:
            reply = await replies.get()
        finally:
            job.is_unwanted.set()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _next_jobs(self) -> list[_Job]:
        """Takes the oldest job, and those with its options that fit beside it."""
        jobs: list[_Job] = []
        passed: list[_Job] = []
        count = 0
        while self._waiting and count < TEXTS_AT_ONCE:
            if (job := self._waiting.popleft()).is_unwanted.is_set():
                continue
            query, leader = job.query, (jobs[0] if jobs else job).query
            is_alike = (query.top_k, query.role) == (leader.top_k, leader.role)
            if is_alike and (not jobs or count + len(query.texts) <= TEXTS_AT_ONCE):
                jobs.append(job)
                count += len(query.texts)
            else:
                passed.append(job)
        self._waiting.extendleft(reversed(passed))
        return jobs

    def _predict(self, jobs: Sequence[_Job]) -> list[Answer] | None:
        """Returns None if texts were cut, and the predictor does not tell whose."""

        def stop_if_unwanted() -> None:
            if all(job.is_unwanted.is_set() for job in jobs):
                raise _Abandoned

        predictor, leader = self._predictor, jobs[0].query
        texts = [text for job in jobs for text in job.query.texts]
        predictor.rows_cut, predictor.role, predictor.before_batch = (
            0,
            leader.role or self._usual_role,
            stop_if_unwanted,
        )
        self._on_batch(len(texts))
        results, sizes = predictor(texts, leader.top_k, leader.first), predictor.last_sizes
        if len(sizes) != len(texts):
            if len(jobs) == 1:
                return [Answer(results, cut=predictor.rows_cut)]
            if predictor.rows_cut:
                return None
            sizes = [(0, False)] * len(texts)
        answers, stop = [], 0
        for job in jobs:
            start, stop = stop, stop + len(job.query.texts)
            answers.append(Answer(results[start:stop], *map(sum, zip(*sizes[start:stop], strict=True))))
        return answers

    def _run(self, jobs: Sequence[_Job]) -> None:
        """If a shared batch fails, its jobs run apart, so that one client's mistake is not another's."""
        replies: Sequence[Answer | Exception] | None
        try:
            replies = self._predict(jobs)
        except Exception as error:
            replies = None if len(jobs) > 1 and not isinstance(error, _Abandoned) else [error] * len(jobs)
        for number, job in enumerate(jobs):
            job.reply(replies[number]) if replies else self._run([job])

    def _work(self) -> None:
        while jobs := self._next_jobs():
            self._run(jobs)


def in_parts(query: Query) -> list[Query]:
    starts = range(0, len(query.texts), TEXTS_AT_ONCE)
    return [dataclasses.replace(query, texts=query.texts[n : n + TEXTS_AT_ONCE], first=query.first + n) for n in starts]
