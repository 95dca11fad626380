"""Ends a report's page and picture with a checksum, which tells them from files that must not be replaced."""

import hashlib
import re
from pathlib import Path

_LABEL = b"<!-- bert-recipes report "
# Earlier releases wrote no checksum. Their pages are known by their head, and their pictures by their width and maker.
_EARLIER = re.compile(
    rb"<!doctype html>\n.{100,200}content=\"default-src 'none'; style-src 'unsafe-inline'\">\n<title>.*</body></html>\n"
    rb"|\x89PNG.{8}IHDR\x00\x00\x05\x14.{21}Software\x00Matplotlib.*IEND....",
    re.DOTALL,
)


def with_checksum(content: bytes) -> bytes:
    """The line is a comment in HTML, and readers of PNG stop before it."""
    return content + _LABEL + hashlib.sha256(content).hexdigest().encode() + b" -->\n"


def is_unedited_report(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return not content or with_checksum(content.rpartition(_LABEL)[0]) == content or bool(_EARLIER.fullmatch(content))
