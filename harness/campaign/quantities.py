"""Parse the sizes, durations, limits and deadlines that flags take.

pydantic and pandas are imported where they are used, because `--help` imports this module.
"""

from __future__ import annotations

import contextlib
import re
from datetime import datetime, time, timedelta

from results.errors import InputError

# Both libraries skip what they do not understand: 1,5GB would be 1 byte, and 1,5h 15 hours.
# So they are given only numbers that are each followed by a unit.
_NUMBER = r"[0-9]{1,15}(\.[0-9]+)?"
_WITH_UNIT = rf"{_NUMBER}\s*[a-z]+\s*"


def size_in_bytes(flag: str, text: str) -> int:
    """Parse a size such as 20GB or 512MiB. Only 0 needs no unit."""
    from pydantic import ByteSize, TypeAdapter

    size = re.sub("i$", "ib", text.strip().lower())  # 20Gi, as Kubernetes writes it.
    if re.fullmatch(rf"{_WITH_UNIT}|0+(\.0+)?", size):
        with contextlib.suppress(ValueError):
            return int(TypeAdapter(ByteSize).validate_python(size))
    raise InputError(f"{flag} {text}: write a size with its unit, as in 20GB or 512MiB")


def duration_in_seconds(flag: str, text: str) -> float:
    """Parse a duration such as 90s or 1h30m. A bare number is in seconds."""
    duration = text.strip().lower()
    if re.fullmatch(_NUMBER, duration):
        return float(duration)
    if re.fullmatch(f"({_WITH_UNIT})+", duration):
        from pandas import Timedelta

        # pandas wants days and weeks in capitals.
        duration = re.sub("(?<![a-z])[dw](?![a-z])", lambda unit: unit[0].upper(), duration)
        with contextlib.suppress(ValueError, OverflowError):
            return Timedelta(duration).total_seconds()
    raise InputError(f"{flag} {text}: write a duration, as in 90s, 10m or 1h30m")


def limit_in_ms(text: str, needs_unit: bool = False) -> float:
    """Parse a limit on latency, such as 20ms or 0,5s. A bare number is in milliseconds."""
    found = re.fullmatch(
        r"(\d{1,9}(?:[.,]\d+)?|\.\d+)\s*(?:([muµμ]?s)(?:ec)?)?", text.strip().lower()
    )
    if not found or (needs_unit and not found[2]):
        raise ValueError("write a time with its unit, as in 20ms or 0.5s")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number := found[1]):
        whole, fraction = number.replace(",", ""), number.replace(",", ".")
        raise ValueError(f"{number} has two readings. Write {whole} or {fraction}")
    per_unit = {"s": 1000, "ms": 1, None: 1}.get(found[2], 0.001)
    if not (ms := round(float(number.replace(",", ".")) * per_unit, 6)):
        raise ValueError("write a time above 0")
    return ms


def seconds_until(flag: str, text: str, now: datetime) -> float:
    """Return the time left until a deadline: a duration, the next 07:00, or a date and time."""
    if ":" not in text:
        return duration_in_seconds(flag, text)
    try:
        if re.fullmatch(r"\d?\d:\d\d", text):
            moment = datetime.combine(now.date(), time.fromisoformat(text.zfill(5)))
            moment += timedelta(days=moment <= now)
        else:
            moment = datetime.fromisoformat(text)
        left = moment.timestamp() - now.timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{flag} {text}: write it as in 6h, 07:00 or 2030-01-31T07:00") from None
    if left <= 0:
        raise InputError(f"{flag} {text} has passed. Name a later time")
    return left
