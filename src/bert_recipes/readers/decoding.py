"""Decompresses and decodes a file, and reads its text in pieces of bounded size."""

import codecs
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import webencodings
from xopen import xopen

from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.options import ReadOptions

PACKED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
LONGEST_RECORD = 50_000_000  # Characters of a line of JSON or a table's row, which must be parsed whole.
_PIECE = 1 << 16


def unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read: {first_line(error)}. Replace the file, or leave it out.")


def _unpacked(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            if path.suffix == ".gz":  # Browsers unpack such a file and keep its name, which xopen would believe.
                file.raw.name = ""  # type: ignore[attr-defined]
            with xopen(file, "rb", threads=0) as unpacked:
                yield from iter(lambda: unpacked.read(_PIECE), b"")
    except Exception as error:  # Each decompressor has exceptions of its own.
        raise unreadable(path, error) from None


def pieces(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields each line with a line feed, a long one in several pieces. A byte-order mark overrules the encoding."""
    codec = codecs.lookup(options.encoding)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        if codec.name.startswith("utf-32"):  # The web has no UTF-32, and would take its mark for UTF-16's.
            blocks = codecs.iterdecode(_unpacked(path), codec.name)
        else:
            blocks, _ = webencodings.iter_decode(_unpacked(path), webencodings.Encoding(codec.name, codec), "strict")
        for block in map(newlines.decode, blocks):
            if block.count("\0") > max(block.count(" ") / 2, 2):
                raise UnicodeError("No text is full of NULs.")
            # Files that were joined end to end have marks inside too.
            yield from (piece.lstrip("\ufeff") for piece in io.StringIO(block, "\n"))
            line += block.count("\n")
    except UnicodeError as error:
        line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        examples = " or ".join(options.setting("encoding", name) for name in ("cp1252", "utf-16-le"))
        raise UserError(
            f"{path}, line {line}, is not {options.encoding} text. Name the file's encoding, as in {examples}. "
            "If it is an archive, a PDF or an old spreadsheet, unpack it or save it as text."
        ) from None


def line_count(path: Path, options: ReadOptions) -> int:
    pairs = itertools.pairwise(itertools.chain("\n", pieces(path, options)))
    return sum(before.endswith("\n") for before, _ in pairs)


def too_long(where: str) -> UserError:
    return UserError(
        f"{where} starts a record of over {LONGEST_RECORD:,} characters, which is the limit. "
        "Close its quote or bracket, split it, or save it as plain text, which has no limit."
    )


def record_lines(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields whole lines with their line feeds. It raises if one is longer than `LONGEST_RECORD`."""
    number = 1
    line = ""
    for piece in pieces(path, options):
        line += piece
        if len(line) > LONGEST_RECORD:
            raise too_long(f"{path}, line {number},")
        if line.endswith("\n"):
            yield line
            number += 1
            line = ""
    if line:
        yield line
