"""Reads the model to advise on: its settings in the user's campaign, and its traffic."""

from __future__ import annotations

import glob
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agents.paths import expand_user
from agents.worker.contract import Shapes
from harness.advise.profiles import ShapeRange
from harness.advise.traffic import Traffic, read_traffic, sampled_traffic
from harness.campaign.campaign import Campaign
from harness.campaign.schema import ModelSpec
from harness.models.facts import read_facts
from harness.planning.dimensions import Dimensions, Sizes
from harness.planning.profiles import constant_sizes
from harness.planning.resolve import resolve_models
from results.errors import InputError, unknown

log = logging.getLogger("trtfleet")

# The advisor sets the shapes, and times each profile alone in an engine of its own.
_SET_BY_ADVISOR = {"profiles", "per_shape", "shapes", "dims", "batch_sizes"}
_NOT_APPLIED = {"capacity", "engines", "whole_module", "build_only", "layers"}


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model and its traffic. `settings` is its entry in a campaign, without any shapes."""

    settings: dict[str, Any]
    traffic: Traffic

    @property
    def name(self) -> str:
        return self.settings["name"]

    def profile_shapes(self, profile: ShapeRange) -> dict[str, Shapes]:
        """Return the dynamic inputs' shapes at the profile's `min`, `opt` and `max`."""
        dynamic = [tensor.name for tensor in self.traffic.dimensions.facts.inputs if tensor.dynamic]
        ends = {end: self.traffic.shapes(point) for end, point in vars(profile).items()}
        return {end: {name: shapes[name] for name in dynamic} for end, shapes in ends.items()}


def read_served_model(
    campaign: Campaign,
    name: str | None,
    traffic_file: Path | None,
    samples: Sequence[str],
    dims: Mapping[str, str],
) -> ServedModel:
    """Read one of a campaign's models. Without a traffic file, its samples are the traffic."""
    index = _index_of(campaign, name)
    spec = campaign.models[index]
    if spec.engine:
        raise InputError(f"{spec.engine} has its profiles already. Name the ONNX file instead")
    settings = _portable(spec, campaign.folder)
    if samples:
        settings["samples"] = [_absolute_pattern(pattern, Path.cwd()) for pattern in samples]
    with campaign.blaming(index):
        if not Path(settings["path"]).is_file():
            resolve_models(campaign)  # It says what is wrong with the path.
        facts = read_facts(Path(settings["path"]), tuple(spec.shape_inputs), spec.batch_axis)
        dimensions = Dimensions(facts)
        fixed = constant_sizes(spec, dimensions)
    if not any(tensor.dynamic for tensor in dimensions.facts.inputs):
        raise InputError(
            f"{spec.name} has no dynamic input, so it has no profiles to choose from. "
            "Export it with open dimensions"
        )
    fixed |= _single_sizes(dimensions, spec, dims)
    if traffic_file:
        return ServedModel(settings, read_traffic(traffic_file, dimensions, fixed))
    if not settings.get("samples"):
        raise InputError(
            "give the shapes that production sees: --traffic with a CSV file of "
            f"{','.join([*dimensions.free, 'count'])}, or --samples with real inputs"
        )
    return ServedModel(settings, sampled_traffic(settings["samples"], dimensions, fixed))


def _index_of(campaign: Campaign, name: str | None) -> int:
    names = [spec.name for spec in campaign.models]
    if name is None and len(names) > 1:
        raise InputError(f"the campaign has several models. Pick one: --model {' or '.join(names)}")
    if name is not None and name not in names:
        raise InputError(f"--model: {unknown('model', name, names)}")
    return names.index(name) if name else 0


def _single_sizes(dimensions: Dimensions, spec: ModelSpec, dims: Mapping[str, str]) -> Sizes:
    """Return the sizes that `--dim`, or else the campaign, sets to one value."""
    single = {name: sizes[0] for name, sizes in spec.dims.items() if len(set(sizes)) == 1}
    for name, text in dims.items():
        if not text.isdecimal():
            raise InputError(f"--dim {name}={text}: give one size. Several belong in the traffic")
        single[name] = int(text)
    fixed = dimensions.batch(spec.batch_sizes[0], ()) if len(spec.batch_sizes) == 1 else Sizes()
    for name, size in single.items():
        fixed |= dimensions.named(name, size, ())
    return fixed


def _portable(spec: ModelSpec, folder: Path) -> dict[str, Any]:
    """Return the model's settings with absolute paths, for campaigns in another folder."""

    def located(path: str) -> str:
        return str(folder / expand_user(path))

    given = spec.model_dump(mode="json", exclude_defaults=True, exclude=_SET_BY_ADVISOR)
    for key in sorted(given.keys() & _NOT_APPLIED):
        log.warning("`%s` is not applied: each profile is timed alone, in its own engine", key)
        del given[key]
    calibration = given.get("calibration", {})
    paths = [(given, "path"), (calibration, "cache"), (given.get("builder", {}), "timing_cache")]
    paths += [(given["files"], precision) for precision in spec.files]
    paths += [(values, "file") for values in given.get("inputs", {}).values()]
    for section, key in paths:
        if key in section:
            section[key] = located(section[key])
    for section in (given, calibration):
        if "samples" in section:
            section["samples"] = [
                _absolute_pattern(pattern, folder) for pattern in section["samples"]
            ]
    if spec.plugins:
        given["plugins"] = list(map(located, spec.plugins))
    return {"path": given["path"], "name": spec.name} | given


def _absolute_pattern(pattern: str, folder: Path) -> str:
    """Put a glob pattern under `folder`, whose own name must not act as a pattern."""
    own = expand_user(pattern)
    return str((folder if (folder / own).exists() else Path(glob.escape(str(folder)))) / own)
