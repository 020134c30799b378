"""The campaign and the trtexec commands that put a recommendation to use."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from harness.advise.advisor import Advice, Option
from harness.advise.rounds import write_campaign
from harness.advise.sets import Kind
from harness.advise.subject import Subject
from results.shapes import format_shape
from results.trtexec.reproduce import reproduce


def trtexec_lines(advice: Advice, option: Option, store: Path) -> list[str]:
    """A command for each confirmed engine, after comments on what it needs."""
    lines = []
    for index, (box, rows) in enumerate(option.confirming.items()):
        if advice.target.has_profiles:
            command = reproduce(rows[box.opt], (), str(store))
            lines += [f"# {' '.join(remark.splitlines())}" for remark in command.remarks]
            saved = f"--saveEngine=profile{index}.engine"
            lines += [shlex.join([*command.words, saved])] * bool(command.words)
    return lines


def write_recommendation(subject: Subject, advice: Advice, folder: Path, store: Path) -> list[Path]:
    target, stem = advice.target, f"recommended-{file_name(advice.target.label)}"
    for suffix in ("yaml", "sh"):  # An earlier answer must not pass for this one.
        (folder / f"{stem}.{suffix}").unlink(missing_ok=True)
    if not (option := advice.recommended):
        return []
    wanted = {box: tuple(rows) for box, rows in option.confirming.items()}
    campaign = subject.campaign(f"{subject.settings['name']}-advised", wanted, [target])
    comment = f"# {routing(option)}\n"
    paths = [write_campaign(folder / f"{stem}.yaml", campaign, comment)]
    if lines := trtexec_lines(advice, option, store):
        paths.append(folder / f"{stem}.sh")
        paths[-1].write_text("\n".join([f"# {option.profiles.name}", *lines, ""]), "utf-8")
    return paths


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-") or "model"


def routing(option: Option) -> str:
    profiles = option.profiles
    if profiles.kind is Kind.PADDED:
        shapes = ", ".join(format_shape(box.opt) for box in profiles.boxes)
        return f"Pad each request up to the first of these that it fits in: {shapes}."
    if profiles.kind is Kind.UNPADDED:
        return "Run each request at its own shape."
    if profiles.kind is Kind.WIDE:
        return "One profile is enough."
    return "Send each request to the first profile that holds it."
