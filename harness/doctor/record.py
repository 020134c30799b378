"""The file of `doctor --out`. It goes into public bug reports, so it names no host and no path."""

from __future__ import annotations

import json
import platform
import re
from datetime import UTC, datetime

from agents import __version__
from harness.doctor.examine import Examination

# A folder's name may have a few words.
_PATH = re.compile(r"(?<![\w.])/(?:[\w.+@()-]+(?:,? [\w.+@()-]+){0,4}/)+[\w.+@-]+")


def record_text(examination: Examination) -> str:
    names = dict.fromkeys(finding["host"] for finding in examination.findings)
    aliases = {name: f"host{number}" for number, name in enumerate(names, 1)}

    def anonymous(key: str, value: object, host: str) -> object:
        if key not in ("device", "reason", "notes") or not isinstance(value, str):
            return value
        text = _PATH.sub(lambda path: f".../{path[0].rpartition('/')[2]}", value)
        # An address has no short form: its first number would match a version.
        short = re.escape(host if host.partition(".")[0].isdigit() else host.partition(".")[0])
        return re.sub(rf"(?<![\w-]){short}(?:\.[\w-]+)*(?![\w-])", aliases[host], text)

    checks = [
        {
            key: anonymous(key, value, finding["host"])
            for key, value in finding.items()
            if value is not None and key != "host"
        }
        for finding in examination.findings
    ]
    record = {
        "trtfleet": __version__,
        "python": platform.python_version(),
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "passed": examination.passed,
        "checks": checks,
    }
    return json.dumps(record, indent=1) + "\n"
