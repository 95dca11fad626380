"""Decompresses and decodes a file, and reads its text in pieces of bounded size."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import webencodings
from xopen import xopen

from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.options import ReadOptions

PACKED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
LONGEST_RECORD = 50_000_000  # Characters of a JSON object or a table's row, which must be parsed whole.
_PIECE = 1 << 16
_READ_AHEAD = 1 << 13  # The disk estimate goes by how far a file has been read.


def unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read: {first_line(error)}. Replace the file, or leave it out.")


class _Unnamed(io.RawIOBase):
    """A file without its name, so that xopen goes by its content. Browsers unpack a .gz file and keep its name."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        return self._file.peek(size)

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), _READ_AHEAD))
        buffer[: len(data)] = data
        return len(data)


def _unpacked(path: Path) -> Iterator[bytes]:
    kind = "zst" if path.suffix == ".zst" else None  # pzstd's files begin with a frame that xopen does not know.
    try:
        with (
            path.open("rb") as file,
            xopen(cast(BinaryIO, _Unnamed(file)), "rb", threads=0, format=kind) as unpacked,
        ):
            yield from iter(lambda: unpacked.read(_PIECE), b"")
    except Exception as error:  # Each decompressor has exceptions of its own.
        raise unreadable(path, error) from None


def _not_text(path: Path, line: int, options: ReadOptions) -> UserError:
    examples = " or ".join(options.setting("encoding", name) for name in ("cp1252", "utf-16-le"))
    return UserError(
        f"{path}, line {line}, is not {options.encoding} text. Name the file's encoding, as in {examples}. "
        "If it is an archive, a PDF or an old spreadsheet, unpack it or save it as text."
    )


def blocks(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields the text, with a line feed for any line ending. A byte-order mark overrules the encoding."""
    codec = codecs.lookup(options.encoding)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        if codec.name.startswith("utf-32"):  # The web has no UTF-32, and would take its mark for UTF-16's.
            decoded = codecs.iterdecode(_unpacked(path), codec.name)
        else:
            decoded, _ = webencodings.iter_decode(_unpacked(path), webencodings.Encoding(codec.name, codec), "strict")
        for block in map(newlines.decode, decoded):
            if "\0" in block and block.count("\0") > max(block.count(" ") / 2, 2):  # No text is full of NULs.
                raise _not_text(path, line, options)
            yield block
            line += block.count("\n")
    except UnicodeError as error:
        line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        raise _not_text(path, line, options) from None
    yield newlines.decode("", final=True)


def pieces(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields each line with its line feed. A line may come in several pieces."""
    for block in blocks(path, options):
        for piece in io.StringIO(block, "\n"):
            yield piece.lstrip("\ufeff")  # Files that were joined end to end have marks inside too.


def line_count(path: Path, options: ReadOptions) -> int:
    count = 0
    last = "\n"
    for block in filter(None, blocks(path, options)):
        count += block.count("\n")
        last = block[-1]
    return count + (last != "\n")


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
