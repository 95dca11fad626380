"""Shares a conversion among an executor's tasks. Each converts a run of files, and their shards are joined in order."""

import dataclasses
import hashlib
import shutil
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bert_recipes.console import notice
from bert_recipes.corpus import estimate
from bert_recipes.corpus.groups import groups_of, versions_of
from bert_recipes.corpus.manifest import Split
from bert_recipes.corpus.routing import SMALL_SPLITS, Reading
from bert_recipes.corpus.segments import Conversion, report_readings, write_segments
from bert_recipes.corpus.staging import Segment, Staging, link_or_copy
from bert_recipes.executors.executor import Executor, all_cores

FOLDER = ".tasks"
_SHARDS = "shards"


def _divided(reading: Reading, conversion: Conversion) -> list[Reading]:
    groups = groups_of(reading.inputs)
    if len(groups) > 1 and (conversion.selection.deduplicate or SMALL_SPLITS.keys() & reading.splits):
        notice(
            f"{reading.origin} is converted by one task, as --deduplicate and the small splits need all text in order. "
            "`bert-recipes clean` removes copies in many tasks, and a small split can be added afterwards."
        )
        groups = [[*reading.inputs]]
    is_whole = len(groups) == 1 and not reading.is_part
    return [dataclasses.replace(reading, inputs=group, tallies={}, is_part=not is_whole) for group in groups]


def _convert_part(conversion: Conversion, parts: Sequence[Reading], folder: Path, task: int) -> dict[str, Any]:
    reading, own = parts[task], folder / str(task)
    own.mkdir(exist_ok=True)
    for file in (file for entry in reading.inputs for file in entry.files):
        file.download_to(own / "downloads")
    # The start of the text is judged early, as in one process. The whole is judged once all tasks are done.
    conversion = dataclasses.replace(conversion, allow_unknown=conversion.allow_unknown or task > 0)
    staging = write_segments(conversion, Staging(own, name=_SHARDS), [reading])
    staging.write_indexes()
    splits = {name: dataclasses.asdict(split) for name, split in staging.totals().items()}
    return {"splits": splits, "tallies": reading.tallies}


def convert_in_tasks(conversion: Conversion, staging: Staging, readings: Sequence[Reading], executor: Executor) -> None:
    wholes, parts = zip(*((whole, part) for whole in readings for part in _divided(whole, conversion)), strict=True)
    settings = [versions_of(conversion.source.splits), conversion.source.revisions, conversion.selection]
    settings += [conversion.shards.identity, conversion.allow_unknown]
    settings += [(part.splits, part.held_out, part.chosen and part.chosen.digest, len(part.inputs)) for part in parts]
    folder = staging.folder.absolute() / FOLDER / hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]
    for other in {*folder.parent.glob("*")} - {folder}:
        shutil.rmtree(other)
    if conversion.check_disk and not any(folder.glob("completions/*")):
        rests = [estimate.Rest(own, [file for entry in own.inputs for file in entry.files]) for own in readings]
        estimate.check_disk(rests, conversion.shards, conversion.selection, staging.root, None)

    threads = max((executor.workers or all_cores()) // len(parts), 1) if executor.name == "local" else 1
    of_task = dataclasses.replace(conversion, workers=threads, check_disk=False)
    results = executor.map("converting", partial(_convert_part, of_task, parts, folder), len(parts), folder)

    staging.drop_later_segments()
    for task, (whole, result) in enumerate(zip(wholes, results, strict=True)):
        splits = {name: Split.parse(split) for name, split in result["splits"].items()}
        staging.add(Segment("", splits), folder / str(task) / _SHARDS, link_or_copy)
        for name, tally in result["tallies"].items():
            whole.tallies.setdefault(name, Counter()).update(tally)
    report_readings(conversion, readings)
