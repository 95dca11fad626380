"""Decompresses and decodes a file, and reads its text in pieces of bounded size."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line

PACKED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
LONGEST_RECORD = 50_000_000  # Characters of a JSON object or a table's row, which must be parsed whole.
_PIECE = 1 << 20
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {b"PK\3\4": "a zip archive or a spreadsheet", b"%PDF-": "a PDF", b"PAR1\x15": "a Parquet file"}


def _unpacker(file: IO[bytes]) -> Any:
    """Returns a decompressing reader. It goes by the first bytes, since browsers unpack a file but keep its name."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", start):
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(file, "zstd"))
    return file


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    """Opens the file through `path.open`, which lets the disk estimate see how much of it has been read."""
    with path.open("rb") as file, _unpacker(file) as raw:
        yield raw


@functools.lru_cache(16)
def _is_utf8_anyway(path: Path, version: tuple[int, int], encoding: str) -> bool:
    """Returns whether the file is UTF-8 despite `--encoding`. Non-ASCII legacy text is almost never valid UTF-8."""
    with _unpacked(path) as raw:
        while (block := raw.read(_PIECE)) and block.isascii():
            pass
        try:
            codecs.getincrementaldecoder("utf-8")().decode(block + raw.read(_PIECE))
        except UnicodeDecodeError:
            return False
    if block:
        notice(f"{path} is valid UTF-8, so it is read as that and not as {encoding}.")
    return bool(block)


def _is_undecoded(text: str) -> bool:
    """Returns whether `text` has a byte that did not decode, or the NULs of UTF-16 with no byte-order mark."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return "\0" in text and bool(re.search("\0[^\0]\0[^\0]\0", text))


class WrongEncoding(UserError):
    """A file is not in the encoding that it is read with. By default the advice names the command-line flag."""

    def __init__(self, path: Path, line: int, encoding: str) -> None:
        self._finding = f"{path}, line {line}, is not {encoding} text."
        super().__init__(self.message("--encoding "))

    def message(self, setting: str) -> str:
        """Words the error for a user who sets the encoding by writing `setting` before its name."""
        return f"{self._finding} Name the files' encoding, as in {setting}cp1252 or {setting}utf-16-le."


def _encoding_of(path: Path, start: bytes, asked: str) -> str:
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    name = codecs.lookup(asked).name
    status = path.stat()
    if name.startswith(("utf-16", "utf-32")):
        return asked
    if len(re.findall(rb"[ \n]\0|\0[ \n]", start)) > max(len(re.findall(rb"[ \n]", start)) * 0.6, 2):
        raise WrongEncoding(path, 1, asked)  # This is UTF-16 in a script whose letters have no NUL byte.
    is_utf8 = not name.startswith("utf-8") and _is_utf8_anyway(
        path.resolve(), (status.st_mtime_ns, status.st_size), asked
    )
    return "utf-8" if is_utf8 else asked


def pieces(path: Path, encoding: str) -> Iterator[str]:
    """Yields each line with its line feed, a long one in several pieces. A byte-order mark overrules `encoding`."""
    number = 0
    at_start = True
    try:
        with _unpacked(path) as raw:
            start = raw.peek(262)
            other = next((name for mark, name in _OTHER_FORMATS.items() if start.startswith(mark)), None)
            if other := "a tar archive" if start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start else other:
                raise UserError(f"{path} is {other}, whatever its name says. Unpack it, or save it as text.")
            encoding = _encoding_of(path, start, encoding)
            text = io.TextIOWrapper(raw, encoding, "surrogateescape")
            while piece := text.readline(_PIECE):
                number += at_start
                at_start = piece[-1] == "\n"
                if _is_undecoded(piece):
                    raise WrongEncoding(path, number, encoding)
                yield piece.lstrip("\ufeff")  # Files that were joined end to end have marks inside too.
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{path} cannot be read after line {number}: {first_line(error)}. Replace the file, or leave it out."
        ) from None


def too_long(where: str) -> UserError:
    return UserError(
        f"{where} starts a record of over {LONGEST_RECORD:,} characters, which is the limit. "
        "Close its quote or bracket, split it, or save it as plain text, which has no limit."
    )


def record_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields whole lines with their line feeds. It raises if one is longer than `LONGEST_RECORD`."""
    number = 1
    line = ""
    for piece in pieces(path, encoding):
        line += piece
        if len(line) > LONGEST_RECORD:
            raise too_long(f"{path}, line {number},")
        if line.endswith("\n"):
            yield line
            number += 1
            line = ""
    if line:
        yield line
