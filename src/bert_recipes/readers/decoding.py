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


def unreadable(path: Path, error: Exception, fix: str = "Replace the file, or leave it out.") -> UserError:
    return UserError(f"{path} cannot be read: {first_line(error)}. {fix}")


def _unpacked(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file, xopen(file, "rb", threads=0) as unpacked:
            yield from iter(lambda: unpacked.read(_PIECE), b"")
    except Exception as error:  # Each decompressor has exceptions of its own.
        rename = f" If it is not compressed, take {path.suffix} off its name." if path.suffix in PACKED_ENDINGS else ""
        raise unreadable(path, error, f"Replace the file, or leave it out.{rename}") from None


def first_bytes(path: Path) -> bytes:
    """Returns the start of a file, unpacked."""
    return next(_unpacked(path), b"")


def _decoded(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    """Decodes the blocks. A byte-order mark overrules any `encoding` but UTF-32, whose mark begins like UTF-16's."""
    codec = codecs.lookup(encoding)
    if codec.name.startswith("utf-32"):
        return codecs.iterdecode(blocks, codec.name)
    return webencodings.iter_decode(blocks, webencodings.Encoding(codec.name, codec), "strict")[0]


def _encoding_advice(options: ReadOptions) -> str:
    examples = " or ".join(options.setting("encoding", name) for name in ("cp1252", "utf-16-le"))
    return (
        f"Name the file's encoding, as in {examples}. "
        "If it is an archive, a PDF or an old spreadsheet, unpack it or save it as text."
    )


def pieces(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yields each line with a line feed, a long one in several pieces. As in POSIX, a line of text has no NUL."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for block in map(newlines.decode, _decoded(_unpacked(path), options.encoding)):
            for piece in io.StringIO(block, "\n"):
                if "\0" in piece:
                    raise UserError(
                        f"{path}, line {line}, has a NUL character, so it is not {options.encoding} text. "
                        f"{_encoding_advice(options)} If the NULs are strays, remove them with `tr -d '\\0'`."
                    )
                yield piece.lstrip("\ufeff")  # Files that were joined end to end have byte-order marks inside.
                line += piece.endswith("\n")
    except UnicodeError as error:
        line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        raise UserError(f"{path}, line {line}, is not {options.encoding} text. {_encoding_advice(options)}") from None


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
