"""The page of a suite or a sweep. Unlike its console table and its results.json, it is made to be passed around."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bert_recipes.config.public import HIDDEN, is_public_warning, last_name, public_cause, public_recipe
from bert_recipes.options import flatten, to_plain
from bert_recipes.reporting.page import ResultsTable, suite_html, sweep_html
from bert_recipes.reporting.runs import Run, load_job
from bert_recipes.suites.jobs import Job, Suite
from bert_recipes.suites.suite import RANDOM, SuiteJob
from bert_recipes.suites.sweep import SweptJob

Summary = Mapping[str, Any]
TableOf = Callable[[Summary], ResultsTable]


def _told_apart(names: Mapping[str, str]) -> dict[str, str]:
    """Numbers the public names that have become the same."""
    shown = [*names.values()]
    return {
        name: public if shown.count(public) == 1 else f"{public} ({number})"
        for number, (name, public) in enumerate(names.items(), 1)
    }


def _job_entries(summary: Summary, names: Mapping[Job, str]) -> list[dict[str, Any]]:
    """Returns the summary's `jobs`. `names` has their public names, in the same order."""
    entries = []
    for (job, name), entry in zip(names.items(), summary["jobs"], strict=True):
        recipe, private = to_plain(job.recipe), job.recipe.private_keys
        failure = entry["failure"] and f"{public_cause(entry['failure']) or 'An error'}. See results.json."
        warnings = [
            text if is_public_warning(text, recipe, private) else "See results.json." for text in entry["warnings"]
        ]
        entries.append({**entry, "name": name, "failure": failure, "warnings": warnings})
    return entries


def _model_name(job: SuiteJob) -> str:
    """Returns the name in the suite's file, or the last one of a path that says which model it is."""
    name, prefix = job.model.name, f"{RANDOM}:"
    if name.startswith(prefix) and "load_path" in job.recipe.private_keys:
        return RANDOM
    *folders, last = name.removeprefix(prefix).rstrip("/").split("/")
    says_little = last.endswith(".pt") or last.startswith(("phase", "cooldown-"))
    parts = [last_name("/".join(folders)) if says_little else "", last_name(name.removeprefix(prefix))]
    return prefix * name.startswith(prefix) + ("/".join(filter(None, parts)) or "model")


def _with_public_verdicts(task: Summary, models: Mapping[str, str]) -> Summary:
    """Renames the models where a task's baselines have a verdict for each."""
    baselines = {
        name: {**baseline, "verdicts": {models[model]: seeds for model, seeds in baseline["verdicts"].items()}}
        for name, baseline in task.get("baselines", {}).items()
    }
    return {**task, "baselines": baselines}


def suite_page(suite: Suite[SuiteJob], summary: Summary, table_of: TableOf) -> str:
    """GLUE's one model has the recipe's `base_run_name`, which may have come from the environment."""
    models = _told_apart({job.model.name: _model_name(job) if job.model.source else "model" for job in suite.jobs})
    names: dict[Job, str] = {
        job: f"{job.task}, {models[job.model.name]}, seed {_seed(job, suite.jobs)}" for job in suite.jobs
    }
    entries = _job_entries(summary, names)
    warnings = [f"{entry['name']}: {text}" for entry in entries for text in entry["warnings"]]
    tasks = {name: _with_public_verdicts(task, models) for name, task in summary["tasks"].items()}
    public = {"jobs": entries, "warnings": warnings, "models": dict.fromkeys(models.values()), "tasks": tasks}
    table = table_of({**summary, **public})
    runs: dict[str, list[Run]] = {}
    for job in suite.jobs:
        name = names[job].removeprefix(f"{job.task}, ")
        runs.setdefault(job.task, []).extend(load_job(job.folder, name, [*models].index(job.model.name)))
    title = "GLUE" if suite.kind == "glue" else f"Suite of {', '.join(runs)}"
    return suite_html(title, table, [*models.values()], runs)


def _seed(job: Job, jobs: Sequence[Job]) -> str:
    if "seed" not in job.recipe.private_keys:
        return str(job.recipe.seed)
    return f"no. {[*dict.fromkeys(other.recipe.seed for other in jobs)].index(job.recipe.seed) + 1}"


def _setting(job: SweptJob) -> str:
    """Returns the swept keys with their values as they were typed, where the job's public recipe has those whole."""
    plain = to_plain(job.recipe)
    whole, public = flatten(plain), flatten(public_recipe(plain, job.recipe.private_keys))
    words = []
    for key, typed in job.typed.items():
        if key != "seed":
            is_whole = key in public and public[key] == whole[key] and "${" not in typed
            words.append(f"{key}={typed if is_whole else public.get(key, HIDDEN)}")
    return " ".join(words) or "all seeds"


def sweep_page(suite: Suite[SweptJob], summary: Summary, table_of: TableOf) -> str:
    settings = _told_apart({job.setting: _setting(job) for job in suite.jobs})
    names: dict[Job, str] = {
        job: settings[job.setting] + (f" seed={_seed(job, suite.jobs)}" if "seed" in job.typed else "")
        for job in suite.jobs
    }
    ranking = [{**row, "name": settings[row["name"]]} for row in summary["ranking"]]
    table = table_of({**summary, "jobs": _job_entries(summary, names), "ranking": ranking})
    notes = [
        f"Best: {ranking[0]['name']}" if note.startswith("Best: ") else note for note in table.notes
    ]  # No folders.
    ranked = [row["name"] for row in summary["ranking"]]
    jobs = sorted(suite.jobs, key=lambda job: ranked.index(job.setting))
    runs = [run for job in jobs for run in load_job(job.folder, names[job], ranked.index(job.setting))]
    title = f"Sweep of {', '.join(jobs[0].typed)}"
    return sweep_html(title, dataclasses.replace(table, notes=notes), [row["name"] for row in ranking], runs)
