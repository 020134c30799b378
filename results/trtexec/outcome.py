"""How a run ended, and why."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from results.trtexec.log import Log
from results.trtexec.settings import capture_failed
from results.trtexec.transcript import Line

# These follow any failure, and name no cause.
_GENERIC = re.compile(
    r"--- (?:Begin|End) node|Failed to parse onnx|Parsing model failed|Failed to create engine"
    r"|(?:Engine|Inference) (?:set up|creation) failed|Building engine failed"
    r"|Engine could not be created|Network And Config setup failed|Error occurred during inference"
)
_CRASH = re.compile(
    r"Segmentation fault|core dumped|\bKilled\b|\bAborted\b|Bus error|Illegal instruction"
    r"|what\(\):|Cuda failure|error while loading shared|Unknown option|\^C",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"^(?:Error\[\d+\]: )?(?:\d+: )?(?:\[[\w.:<>~]+\] )?(?:\w+\.cpp:\d+: )?")
_CONTINUATION_LINES = 2
_STDERR = "Errors go to standard error: capture it with 2>&1"


def outcome(log: Log) -> tuple[str, str | None]:
    """The row's status and its reason."""
    errors = causes(log.lines)
    cause = " ".join(f"{each.rstrip('.:')}." for each in errors[:2]).rstrip(".")
    timed = log.summary.compute.get("median") or log.summary.host.get("median") or log.profile
    if log.passed is False:
        return (
            "failed",
            cause or f"trtexec failed{_after(log)}, and the log has no error. {_STDERR}",
        )
    if spoiled := inference_error(log):
        return (
            "failed",
            f"trtexec reported an error while it timed, so its times are void: {spoiled}",
        )
    if timed:
        return "ok", None
    if log.passed is None:
        stopped = f"the log stops{_after(log)}, so trtexec crashed or the log is cut short"
        return "failed", f"{stopped}: {cause}" if cause else stopped
    if {"skipInference", "buildOnly"} & log.flags.keys() or any(
        map(log.enabled, ("Skip inference", "Build only"))
    ):
        return "skipped", "built only: trtexec was told to skip inference"
    return "skipped", "trtexec passed, but the log holds no times"


def inference_error(log: Log) -> str | None:
    """Old versions time launches that failed, and pass. A failed capture is tried again without."""
    marks = [
        index
        for index, line in enumerate(log.lines)
        if line.text.startswith(("Starting inference", "Warmup completed"))
    ]
    if len(marks) < 2 or capture_failed(log):
        return None
    during = log.lines[marks[0] : marks[1]]
    return next(iter(causes([line for line in during if line.level])), None)


def causes(lines: Sequence[Line]) -> list[str]:
    """The errors in order, less those that only repeat that something failed."""
    found: list[list[str]] = []
    open_ = False
    for line in lines:
        if line.level in ("E", "F") or (not line.level and _CRASH.search(line.text)):
            found.append([_PREAMBLE.sub("", line.text)])
            open_ = bool(line.level) and not line.text.startswith("Unknown option")
        elif not line.level and open_ and len(found[-1]) <= _CONTINUATION_LINES:
            found[-1].append(line.text)
        else:
            open_ = False
    texts = dict.fromkeys(" ".join(each)[:2000] for each in found if each[0])
    specific = [text for text in texts if not _GENERIC.search(text[:120])]
    return [textwrap.shorten(text, 400, placeholder=" ...") for text in specific or texts]


def _after(log: Log) -> str:
    last = next((x.text for x in reversed(log.lines) if x.level == "I" and x.text), None)
    return f" after '{textwrap.shorten(last[:2000], 100, placeholder=' ...')}'" if last else ""
