"""Divides inputs among an executor's tasks, by their files' sizes alone."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

from bert_recipes.readers.inputs import File, Input

GROUP_BYTES = (16_000_000, 256_000_000)  # The least and the most that a task should read, as it is stored.
_USUAL_GROUPS = 256


def stored_bytes(inputs: Iterable[Input]) -> int:
    return sum(file.size or 0 for entry in inputs for file in entry.files)


def versions_of(splits: Mapping[str, Sequence[Input]]) -> list[object]:
    """Returns values that change if an input does."""
    return [
        (name, entry.identity, [(file.size, file.modified) for file in entry.files])
        for name, inputs in splits.items()
        for entry in inputs
    ]


def groups_of(inputs: Sequence[Input]) -> list[list[Input]]:
    """Returns runs of whole files, in their order. An input with several files may be in several groups."""
    left = stored_bytes(inputs)
    wanted = min(max(left // _USUAL_GROUPS, GROUP_BYTES[0]), GROUP_BYTES[1])
    groups: list[list[tuple[int, File]]] = [[]]
    size = 0
    for number, entry in enumerate(inputs):
        for file in entry.files:
            if size >= wanted and left >= wanted / 2:
                groups.append([])
                size = 0
            groups[-1].append((number, file))
            size += file.size or 0
            left -= file.size or 0
    return [
        [
            dataclasses.replace(inputs[number], files=[file for _, file in own])
            for number, own in itertools.groupby(group, lambda pair: pair[0])
        ]
        for group in groups
    ]
