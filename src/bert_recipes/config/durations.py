"""Spans of training, written as Composer writes them: `500ba`, `2ep`, `4096sp`, `1e9tok`, `0.06dur`, `30m`."""

import re
from dataclasses import dataclass
from fractions import Fraction

_COUNTED = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(ba|sp|ep|tok|dur|sec)")
_CLOCK = re.compile(r"(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?")


@dataclass(frozen=True)
class Duration:
    value: Fraction
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Duration":
        """Raises `ValueError` with the forms that are understood."""
        text = text.strip().lower()
        if counted := _COUNTED.fullmatch(text):
            duration = cls(Fraction(counted[1].replace("_", "")), counted[2])
            if duration.unit in ("dur", "ep") or duration.value.denominator == 1:
                return duration
        elif text and (clock := _CLOCK.fullmatch(text)):
            hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return cls(Fraction(3600 * hours + 60 * minutes + seconds), "sec")
        raise ValueError("a duration such as 500ba (steps), 4096sp (samples), 2ep (epochs), 0.1dur (of the run) or 90s")

    def __str__(self) -> str:
        return f"{self.value if self.value.denominator == 1 else float(self.value)}{self.unit}"
