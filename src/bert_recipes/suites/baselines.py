"""A suite's baselines: each task's scores of them, and how its models fare against the strongest."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bert_recipes.suites.scores import Scores
from bert_recipes.suites.suite import SuiteJob
from bert_recipes.verdicts import BASELINES, IN_WORDS


def task_baselines(done: Mapping[SuiteJob, Scores], split: str, metrics: Sequence[str]) -> dict[str, Any]:
    """Returns each baseline's mean of `metrics`, and for each model the number of seeds with each verdict."""
    baselines: dict[str, Any] = {}
    for job, scores in done.items():
        found = scores.baselines.get(split, {})
        for name, own in found.get("baselines", {}).items():
            if all(own.get(metric) is not None for metric in metrics):
                score = statistics.mean(own[metric] for metric in metrics)
                entry = baselines.setdefault(name, {"score": score, "verdicts": {}})
                # A verdict is on the best checkpoint, and a task with `metrics` is scored at its last step.
                if (lead := found["against_baselines"].get(name)) and not job.metrics:
                    entry["verdicts"].setdefault(job.model.name, Counter())[lead["verdict"]] += 1
    return baselines


def baselines_cell(task: Mapping[str, Any], digits: int = 4) -> str:
    return ", ".join(f"{name} {own['score']:.{digits}f}" for name, own in task.get("baselines", {}).items())


def baseline_notes(tasks: Mapping[str, Any], short_names: Mapping[str, str]) -> Iterator[str]:
    """Yields a line for each task, on its strongest baseline."""
    for task_name, task in tasks.items():
        if not (baselines := task.get("baselines")):
            continue
        name = (min if task["lower_is_better"] else max)(baselines, key=lambda name: baselines[name]["score"])
        verdicts = [
            f"{short_names[model]} is "
            + " and ".join(
                f"{IN_WORDS[kind]} ({count} of {sum(seeds.values())} seeds)" for kind, count in seeds.items()
            )
            for model, seeds in baselines[name]["verdicts"].items()
        ]
        if verdicts:
            yield f"On {task_name}, paired row by row with {BASELINES.get(name, name)}: {'; '.join(verdicts)}."
