"""Masks e-mail and IP addresses. datatrove's formatter misses IPv6, and puts real addresses in place of the others."""

import ipaddress
import re
from collections import Counter

EMAIL, IP = "<email>", "<ip>"

_LETTER = "A-Za-z0-9\u00c0-\u024f\u0370-\u052f\u1e00-\u1eff"  # No script without spaces, whose text would go too.
_EMAIL = re.compile(
    rf"(?<![{_LETTER}])[{_LETTER}_](?:[{_LETTER}_.%+-]|'(?=\w)){{0,63}}"
    rf"@(?:[{_LETTER}-]{{1,63}}\.){{1,8}}(?![0-9])[{_LETTER}]{{2,24}}"
)
_MAY_HAVE_IP = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|::|:[0-9A-Fa-f]{1,4}:[0-9A-Fa-f]{1,4}:")
_IP = re.compile(
    r"(?<![0-9A-Za-z])(?:(?:[0-9A-Fa-f]{1,4}|(?=::))(?::[0-9A-Fa-f]{0,4}){2,7}(?:(?:\.[0-9]{1,3}){3})?"
    r"|(?<![0-9]\.)[0-9]{1,3}(?:\.[0-9]{1,3}){3})(?![0-9A-Za-z]|\.[0-9])"
)
_NUMBERED = re.compile(r"(?:\b(?:ver|vers[ij]\w+|wersj\w+|верси\w+|section|release)|§|版本)\W{0,2}$", re.IGNORECASE)
_LEADING_ZEROS = re.compile(r"(?<![\w:])0{1,2}(?=[1-9])")
_SHORTEST_IPV6 = 8  # `a::b` and `::1` are more often code.


def _is_address(found: re.Match[str], written: str) -> bool:
    try:
        address = ipaddress.ip_address(_LEADING_ZEROS.sub("", written))
    except ValueError:
        return False
    if address.version == 6:
        return len(written) >= _SHORTEST_IPV6 and any(map(str.isdigit, written))
    return not _NUMBERED.search(found.string[max(found.start() - 16, 0) : found.start()])


def masked(text: str, counts: Counter[str]) -> str:
    """Adds what it has masked to `counts`, as `emails` and `ips`."""

    def replace(found: re.Match[str]) -> str:
        written = found[0] if found[0].endswith("::") else found[0].removesuffix(":")
        if not _is_address(found, written):
            return found[0]
        counts["ips"] += 1
        return IP + found[0][len(written) :]

    if "@" in text:
        text, count = _EMAIL.subn(EMAIL, text)
        counts["emails"] += count
    return _IP.sub(replace, text) if _MAY_HAVE_IP.search(text) else text
