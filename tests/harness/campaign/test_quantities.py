from datetime import datetime

import pytest

from harness.campaign.quantities import (
    duration_in_seconds,
    limit_in_ms,
    seconds_until,
    size_in_bytes,
)
from results.errors import InputError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("20GB", 20e9),
        ("1.5 m", 1.5e6),
        ("2KiB", 2048),
        ("512MiB", 2**29),
        ("20Gi", 20 << 30),
        ("7 b", 7),
        ("1T", 1e12),
    ],
)
def test_sizes(text, size):
    assert size_in_bytes("--max-size", text) == size


@pytest.mark.parametrize(
    "text", ["20", "1,5GB", "1 5GB", "1GB 500MB", "-1GB", "1e3GB", "2 apples", ""]
)
def test_what_is_no_size(text):
    with pytest.raises(InputError, match="write a size with its unit"):
        size_in_bytes("--max-size", text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0.5", 0.5),
        ("0.1s", 0.1),
        ("10m", 600),
        ("10M", 600),
        ("5 min", 300),
        ("1.5h", 5400),
        ("2d", 172_800),
        ("1d 1h 1m 1s", 90_061),
        ("2 hours", 7200),
        ("250ms", 0.25),
    ],
)
def test_durations(text, seconds):
    assert duration_in_seconds("--wait", text) == seconds


@pytest.mark.parametrize("text", ["1,5h", "1 5h", "1h30", "-5m", "nat", "1y", "9" * 15 + "d", ""])
def test_what_is_no_duration(text):
    with pytest.raises(InputError, match="write a duration"):
        duration_in_seconds("--wait", text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1h30m", 5400), ("23:00", 3600), ("7:00", 9 * 3600), ("2030-01-11T22:00", 86400)],
)
def test_deadlines(text, seconds):
    assert seconds_until("--deadline", text, datetime(2030, 1, 10, 22)) == seconds


@pytest.mark.parametrize(
    ("text", "ms"),
    [
        ("20", 20),
        ("1.125ms", 1.125),
        ("1,5 ms", 1.5),
        (".07s", 70),
        ("0,005s", 5),
        ("20 msec", 20),
        ("2 sec", 2000),
        ("800μs", 0.8),
        ("60S", 60_000),
    ],
)
def test_limits_on_latency(text, ms):
    assert limit_in_ms(text) == ms
