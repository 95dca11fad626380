"""Joins the parts of a conversion into one corpus. The parts are left as they are."""

import dataclasses
import filecmp
from collections.abc import Sequence
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.corpus import held_out
from bert_recipes.corpus.convert import check_filled
from bert_recipes.corpus.estimate import check_room
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest, Part, read_revisions, write_revisions
from bert_recipes.corpus.staging import Segment, Staging, link_or_copy, writing_to
from bert_recipes.errors import UserError, first_line
from bert_recipes.stores.location import LocalFolder


def _open_part(folder: Path) -> tuple[Part, Manifest]:
    path = folder / FILE_NAME
    manifest = Manifest.parse(path.read_bytes(), str(path))
    if manifest.part is None:
        raise UserError(f"{folder} is a whole corpus, not a part. To train on several, mix them as streams.")
    return manifest.part, manifest


def _in_order(folders: Sequence[Path]) -> list[tuple[Path, Part, Manifest]]:
    """Opens the parts and sorts them by index. It raises unless they are all the parts of one conversion."""
    found = sorted(((folder, *_open_part(folder)) for folder in folders), key=lambda entry: entry[1].index)
    first_folder, first, _ = found[0]
    for folder, part, _ in found:
        if part.settings != first.settings:
            raise UserError(f"{folder} was made with other inputs or flags than {first_folder}. Convert it again.")
    numbers = [part.index for _, part, _ in found]
    if missing := sorted({*range(first.count)} - {*numbers}):
        raise UserError(f"Of {first.count} parts, these are missing: {', '.join(map(str, missing))}. Give them all.")
    if len(numbers) > first.count:
        raise UserError(f"Part {max(numbers, key=numbers.count)} is given twice. Give each part once.")
    return found


def _common_revisions(folders: Sequence[Path]) -> dict[str, str]:
    common: dict[str, str] = {}
    for folder in folders:
        for name, commit in read_revisions(LocalFolder(folder)).items():
            if common.setdefault(name, commit) != commit:
                raise UserError(
                    f"{folder} holds revision {commit} of {name}, and the parts before it hold another. "
                    f"Convert it again with --data_revision {common[name]}."
                )
    return common


def _check_room_for_copies(folders: Sequence[Path], root: Path) -> None:
    elsewhere = [folder for folder in folders if folder.stat().st_dev != root.stat().st_dev]
    needed = sum(shard.stat().st_size for folder in elsewhere for shard in folder.rglob("shard.*"))
    fix = "Make room, or give an --out_root on the parts' disk, where links take none."
    check_room(needed, root, "Copying the parts", fix)


def _check_nothing_is_lost(staging: Staging, part: Path, manifest: Manifest, commits: dict[str, str]) -> None:
    """Refuses a folder with an unfinished conversion, or with other files under the names that a merge writes."""
    if (segment := staging.resumable_segment()) and segment.digest:  # A merge's own segments have none.
        raise UserError(f"{staging.root} holds an unfinished conversion. Finish that, or use another --out_root.")
    if commits and read_revisions(LocalFolder(staging.root)) not in ({}, commits):
        raise UserError(f"{staging.root} holds the revisions of another corpus. Use another --out_root.")
    if manifest.held_out:  # That refuses another program's file of its name.
        held_out.HeldOut.read(staging.root, str(staging.root / held_out.FILE_NAME))
    for name in manifest.tokenizer_files:
        ours, theirs = (folder / TOKENIZER_FOLDER / name for folder in (part, staging.root))
        if theirs.exists() and not filecmp.cmp(ours, theirs, shallow=False):
            raise UserError(f"{theirs.parent} holds another tokenizer. Move it away, or use another --out_root.")


def merge(folders: Sequence[Path], root: Path) -> Manifest:
    parts = _in_order(folders)
    copied: list[Path] = []

    def link(old: Path, new: Path) -> None:
        if link_or_copy(old, new):
            if not copied:
                notice(f"{root} cannot link to the parts' shards, so they are copied.")
            copied.append(new)

    first_folder, first, first_manifest = parts[0]
    chosen = held_out.HeldOut.read(first_folder, str(first_folder / held_out.FILE_NAME))
    commits = _common_revisions([folder for folder, _, _ in parts])
    with writing_to(root):
        staging = Staging(root)
        if manifest := staging.finish_publishing():
            return manifest
        if taken := [name for name in (FILE_NAME, *first.splits) if (root / name).exists()]:
            raise UserError(f"{root / taken[0]} already exists. Use another --out_root.")
        _check_nothing_is_lost(staging, first_folder, first_manifest, commits)
        staging.discard()
        _check_room_for_copies(folders, root)
        try:
            for folder, _, part in parts:
                segment = Segment("", part.splits)
                try:
                    staging.add(segment, folder, link)
                except (FileNotFoundError, ValueError, LookupError) as error:
                    raise UserError(f"{folder} is damaged ({first_line(error)}). Convert that part again.") from None
                if any((staging.folder / name).stat().st_size != size for name, size in segment.files()):
                    raise UserError(f"A shard of {folder} is cut short. Copy or convert that part again.")
            check_filled(staging.totals(), first.splits)
            tokenizer = first_folder / TOKENIZER_FOLDER
            files = {name: (tokenizer / name).read_text("utf-8") for name in first_manifest.tokenizer_files}
        except BaseException:
            staging.discard()
            raise
        manifest = dataclasses.replace(first_manifest, splits={}, part=None)
        if chosen:
            chosen.write(root)
        if commits:
            write_revisions(root, commits)
        staging.publish(manifest, files)
    return manifest
