"""Which logs and exports describe one run. In doubt, each stays a measurement of its own."""

from __future__ import annotations

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from results.trtexec.exports import LayerInfo, Query, Times
from results.trtexec.figures import Profile, agree
from results.trtexec.log import Log
from results.trtexec.settings import DEFAULT_WARMUP_MS, iterations_of, warmup_ms
from results.trtexec.sources import KINDS, Part

T = TypeVar("T")

_FLAGS = {"times": "exportTimes", "profile": "exportProfile", "layer_info": "exportLayerInfo"}
_KIND_WORD = re.compile(
    r"(?<![a-z0-9])(?:export[-_]?)?(?:times|timings?|trace|profile|layer[-_]?info|layers|graph)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


@dataclass
class Bundle:
    """The parts of one measurement, by kind."""

    parts: dict[str, Part] = field(default_factory=dict)

    @property
    def lead(self) -> Part:
        return next(self.parts[kind] for kind in KINDS.values() if kind in self.parts)

    @property
    def log(self) -> Log | None:
        return self._content(Log)

    @property
    def info(self) -> LayerInfo | None:
        return self._content(LayerInfo)

    @property
    def times(self) -> Times | None:
        return self._content(Times)

    @property
    def profile(self) -> Profile | None:
        """An export has more digits than the log's table."""
        return self._content(Profile) or (self.log.profile if self.log else None)

    def _content(self, kind: type[T]) -> T | None:
        contents = (part.content for part in self.parts.values())
        return next((each for each in contents if isinstance(each, kind)), None)


def pair(parts: Sequence[Part]) -> list[Bundle]:
    logs = [Bundle({"log": part}) for part in parts if part.kind == "log"]
    alone: dict[tuple[Path, str], list[Part]] = {}
    for part in sorted(parts, key=lambda part: part.kind == "layer_info"):
        if part.kind == "log":
            continue
        if owner := _owner(part, logs):
            owner.parts[part.kind] = part
        else:
            alone.setdefault((part.path.parent, stem(part.path)), []).append(part)
    bundles = list(logs)
    for group in alone.values():
        together = Bundle({part.kind: part for part in group})
        if len(together.parts) == len(group) and _same_layers(together.profile, together.info):
            bundles.append(together)
        else:
            bundles += [Bundle({part.kind: part}) for part in group]
    return bundles


def stem(path: Path) -> str:
    """`resnet.profile.json` and `times_resnet.json` both give `resnet`."""
    return re.sub(r"([-_. ])[-_. ]+", r"\1", _KIND_WORD.sub("", path.stem)).strip("-_. ")


def timed_queries(times: Times, log: Log | None) -> list[Query]:
    warmup = warmup_ms(log) if log else None
    return times.after(DEFAULT_WARMUP_MS if warmup is None else warmup)


def _owner(part: Part, logs: Sequence[Bundle]) -> Bundle | None:
    asked = [b for b in logs if b.log and _FLAGS[part.kind] in b.log.flags]
    free = [b for b in asked if b.parts.get(part.kind, part).digest == part.digest]
    # The same figures prove it, wherever the file has moved.
    if proven := [bundle for bundle in free if _same_figures(part, bundle)]:
        return proven[0] if len({bundle.lead.digest for bundle in proven}) == 1 else None
    # Each run that names a file overwrites it, and separate logs do not tell which came last.
    naming = [bundle for bundle in asked if _names(bundle, part)]
    if len({bundle.lead.origin for bundle in naming}) != 1:
        return None
    last = naming[-1]
    if not (last.log and last.log.passed) or part.kind in last.parts:
        return None
    if isinstance(part.content, LayerInfo):
        return last if _same_layers(last.profile, part.content) else None
    # Times, and a profile that the log prints too, had figures to compare, and they differed.
    return last if part.kind == "profile" and not last.log.profile else None


def _names(bundle: Bundle, part: Part) -> bool:
    assert bundle.log
    written = PureWindowsPath(bundle.log.flags[_FLAGS[part.kind]])  # It takes either slash.
    folder = bundle.lead.path.parent
    places = {os.path.realpath(folder / each) for each in (written.as_posix(), written.name)}
    return os.path.realpath(part.path) in places


def _same_figures(part: Part, bundle: Bundle) -> bool:
    log, export = bundle.log, part.content
    assert log
    if isinstance(export, Times):
        queries = timed_queries(export, log)
        if len(queries) != iterations_of(log):
            return False
        times = [query.compute_ms for query in queries]
        figures = {"median": statistics.median(times), "min": min(times)}
        return all(agree(value, log.summary.compute.get(name)) for name, value in figures.items())
    if isinstance(export, Profile) and log.profile:
        means = {layer.name.strip(): layer.mean_ms for layer in export.layers}
        first = log.profile.layers[0]
        return (
            export.iterations == log.profile.iterations
            and agree(export.total_ms, log.profile.total_ms)
            and first.name in means
        )
    return False


def _same_layers(profile: Profile | None, info: LayerInfo | None) -> bool:
    """Either may leave layers out: a profile, idle ones; the inspector, a subgraph's kernels."""
    if not profile or not info:
        return True
    timed, listed = {x.name for x in profile.layers}, {x["Name"] for x in info.layers}
    return len(timed & listed) >= 0.9 * min(len(timed), len(listed))
