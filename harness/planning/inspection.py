"""What `trtfleet inspect` does: describe models' inputs, and write a first campaign for them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from agents.worker.contract import Range
from harness.campaign.campaign import Campaign
from harness.campaign.flags import load_campaign
from harness.campaign.options import Options
from harness.campaign.schema import ModelSpec, is_engine_file
from harness.campaign.search import is_model_file, is_search, is_yaml_file
from harness.models.facts import Facts, Input
from harness.planning.guesses import guessed_dims, guessed_values
from harness.planning.resolve import Unusable, report_unusable, resolve_models
from harness.planning.siblings import Graphs, Member, members_of
from results.errors import InputError
from results.shapes import format_shape

_COLUMNS = ["name", "shape", "min", "max", "type", "note"]


@dataclass(frozen=True)
class ModelDescription:
    """A model's settings and facts, and a record of each of its inputs."""

    spec: ModelSpec
    facts: Facts
    inputs: list[dict[str, Any]]

    @property
    def summary(self) -> str:
        outputs = ", ".join(output.name for output in self.facts.outputs)
        files = "".join(f"; {key}: {Path(path).name}" for key, path in self.spec.files.items())
        return f"{len(self.facts.nodes)} nodes in {self.facts.precision}; outputs: {outputs}{files}"


@dataclass(frozen=True)
class Inspection:
    """The models that could be read, and how many could not."""

    campaign: Campaign
    models: list[ModelDescription]
    unusable: int

    @property
    def columns(self) -> list[str]:
        return ["model", *_COLUMNS] if self.campaign.found else _COLUMNS

    @property
    def inputs(self) -> list[dict[str, Any]]:
        if not self.campaign.found:
            return self.models[0].inputs
        return [{"model": m.spec.name} | record for m in self.models for record in m.inputs]

    @property
    def summary(self) -> str:
        if not self.campaign.found:
            return self.models[0].summary
        return "\n".join(f"{model.spec.name}: {model.summary}" for model in self.models)


def split_arguments(paths: Sequence[Path], init: bool) -> tuple[Sequence[Path], Path | None]:
    """Return the models among `inspect`'s arguments, and the campaign to write, if one is named."""
    last = paths[-1]
    is_yaml = is_yaml_file(last)
    is_new = not (os.path.lexists(last) or is_model_file(last) or is_search(str(last), Path()))
    if len(paths) == 1 or not (is_yaml or (init and is_new)):
        return paths, None
    if not init:
        raise InputError(f"inspect takes models. To write a campaign to {last}, add --init")
    return paths[:-1], last


def inspect_models(paths: Sequence[Path], options: Options) -> Inspection:
    """Describe ONNX files. Given sizes or samples, each input shows the range of those."""
    for path in filter(is_engine_file, paths):
        raise InputError(f"only a GPU can read an engine. `trtfleet run {path}` shows its shapes")
    # A file given alone is a model, whatever it is called.
    alone = len(paths) == 1 and not is_search(str(paths[0]), Path())
    source = {"name": paths[0].stem, "models": [str(paths[0])]} if alone else paths
    campaign, graphs, described = load_campaign(source, options), Graphs(Path.cwd()), []
    if options.keys() - {"--name"}:
        models = resolve_models(campaign)
        for model in (m for m in models if not isinstance(m, Unusable) and not m.opaque):
            described.append(_model(model.spec, model.facts, model.profiles[0].profile.ranges))
        return Inspection(campaign, described, len(models) - len(described))
    failed: list[tuple[Member, InputError]] = []
    for member in members_of(campaign, graphs):
        try:
            described.append(_model(member.spec, graphs.of(member.spec), {}))
        except InputError as error:
            failed.append((member, error))
    report_unusable(failed, len(described))
    return Inspection(campaign, described, len(failed))


def _model(spec: ModelSpec, facts: Facts, ranges: dict[str, Range]) -> ModelDescription:
    inputs = [_described(tensor, ranges.get(tensor.name)) for tensor in facts.inputs]
    return ModelDescription(spec, facts, inputs)


def write_starter(inspection: Inspection, campaign: Path) -> str:
    """Write a first campaign for the models to a new file, and return what to do next."""
    if campaign.exists():
        raise InputError(f"{campaign} exists. Name a new file after --init")
    campaign.write_text(starter_campaign(inspection, campaign.parent), encoding="utf-8")
    if any(0 in tensor.dims for model in inspection.models for tensor in model.facts.inputs):
        return "export the model without the literal 0"
    return f"trtfleet run {shlex.quote(str(campaign))}"


def _described(tensor: Input, bounds: Range | None) -> dict[str, Any]:
    limits = [size - offset for size, offset in tensor.index_limits if isinstance(size, int)]
    note = f"indices below {min(limits)}" if limits else None
    if tensor.is_shape:
        note = "shape tensor: give its values"
    elif 0 in tensor.dims:
        note = "a literal 0 makes it empty"
    low = bounds.min if bounds else tuple(1 if isinstance(d, str) else d for d in tensor.dims)
    high = bounds.max if bounds else tuple("?" if isinstance(d, str) else d for d in tensor.dims)
    unknown = tensor.is_shape and not bounds
    return {
        "name": tensor.name,
        "shape": tensor.signature,
        "min": None if unknown else format_shape(low),
        "max": None if unknown else format_shape(high),
        "type": tensor.dtype,
        "dynamic": tensor.dynamic,
        "note": note,
    }


def _guessed_settings(facts: Facts) -> dict[str, Any]:
    """Return the sizes and values with which a model with these inputs should run."""
    model: dict[str, Any] = {}
    dims = guessed_dims(facts)
    if facts.batch_symbols:
        model["batch_sizes"] = [1]
    if others := {s: sizes for s, sizes in dims.items() if s not in facts.batch_symbols}:
        model["dims"] = others
    values, by_shape = guessed_values(facts), {i.name for i in facts.inputs if i.is_shape}
    if shapes := {name: format_shape(tuple(map(int, values[name]))) for name in sorted(by_shape)}:
        model["shapes"] = [shapes]
    if steering := {name: {"value": values[name]} for name in values if name not in by_shape}:
        model["inputs"] = steering
    return model


def _starter_entry(model: ModelDescription, folder: Path) -> dict[str, Any]:
    """Return a model's entry in a campaign in `folder`. What the user gave replaces the guesses."""

    def relative(written: str) -> str:
        path = Path(written)  # A link keeps its own name, as its weights lie beside it.
        return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())

    spec, facts = model.spec, model.facts
    entry: dict[str, Any] = {"path": relative(str(spec.path))}
    if spec.name != Path(entry["path"]).stem:
        entry["name"] = spec.name
    if spec.files:
        entry["files"] = {precision: relative(path) for precision, path in spec.files.items()}
    entry |= _guessed_settings(facts)
    keys = {"dims", "inputs", "batch_sizes", "batch_axis"}
    for key, given in spec.model_dump(mode="json", include=keys, exclude_defaults=True).items():
        entry[key] = entry.get(key, {}) | given if isinstance(given, dict) else given
    if spec.dims.keys() & {"batch", *facts.batch_symbols} and not spec.batch_sizes:
        entry.pop("batch_sizes", None)
    usual = ["fp32", "fp16"] if facts.precision == "fp32" else ["as-is"]
    return entry | {"precisions": spec.precisions or usual}


def starter_campaign(inspection: Inspection, folder: Path) -> str:
    models = [_starter_entry(model, folder) for model in inspection.models]
    campaign: dict[str, Any] = {"name": inspection.campaign.name, "models": models}
    if len({tuple(model["precisions"]) for model in models}) == 1:
        for model in models:
            campaign["precisions"] = model.pop("precisions")
    text = yaml.safe_dump(campaign, sort_keys=False, default_flow_style=None, allow_unicode=True)
    advice = (
        "# The sizes are guesses: list those that you serve, as in `batch_sizes: [1, 8]`.\n"
        "# Add `samples: data/*.npz` to the model to check accuracy on real inputs.\n"
    )
    return advice + text
