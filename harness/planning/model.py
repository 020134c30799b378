"""Check each model's settings against its graph. None of this needs a device."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from agents.paths import expand_user
from agents.worker.contract import (
    CALIBRATION_CACHE_FILE,
    ENGINE_FILE,
    TIMING_CACHE_FILE,
    Capacity,
    Profile,
)
from harness.campaign.schema import ModelSpec, Values
from harness.campaign.text import require_file
from harness.campaign.wildcards import matching
from harness.models.facts import Facts, opaque_facts, read_facts
from harness.models.inputs import Feeder, needs_value, split_rows
from harness.models.limits import Limits, stated_limits
from harness.models.samples import read_raw_sample, read_samples
from harness.planning.capacity import capacity_of, request_profiles
from harness.planning.profiles import plan_profiles
from harness.planning.timed import TimedProfile
from results.errors import InputError, Location, unknown
from results.routes import QUANTIZED

PREBUILT = Profile("prebuilt", {})
# What needs the ONNX file, or a build.
_GRAPH_KEYS = ("dims", "batch_sizes", "batch_axis", "samples", "shape_inputs")
_BUILD_KEYS = ("profiles", "per_shape", "files", "keep_fp32", "keep_unquantized", "calibration")


@dataclass(frozen=True, eq=False)
class Model:
    """A campaign's model, with its files found and its graph read. `index` is its position."""

    index: int
    spec: ModelSpec
    facts: Facts
    precisions: tuple[str, ...]
    profiles: tuple[TimedProfile, ...]
    feeder: Feeder
    own_files: dict[str, Facts] = field(default_factory=dict)
    fp32_nodes: tuple[str, ...] = ()
    unquantized_nodes: tuple[str, ...] = ()
    calibration_cache: Path | None = None
    timing_cache: Path | None = None
    plugins: tuple[Path, ...] = ()
    engine: Path | None = None
    input_files: dict[str, Path] = field(default_factory=dict)
    reason: str = ""  # Why it cannot be measured, if it is `Unusable`.

    @property
    def capacity(self) -> Capacity | None:
        return capacity_of(self.spec, self.facts)

    @property
    def opaque(self) -> bool:
        """It is an engine with no ONNX file, so only a device can tell its inputs."""
        return self.spec.path is None

    def stated_limits(self, precision: str, output: str) -> Limits | None:
        """Return the user's own limits on an output, or None if it is ignored."""
        names = [known.name for known in self.facts.outputs]
        return stated_limits(self.spec.accuracy, precision, names, output)

    def reordered_outputs(self, random: Collection[str] = ()) -> tuple[str, ...]:
        """Return the outputs whose rows are matched together. An ignored one has no say."""
        ranked = (o.name for o in self.facts.outputs if o.ranked and o.name not in random)
        return tuple(name for name in ranked if self.stated_limits("", name) is not None)

    def extra_files(self) -> dict[str, dict[str, Path]]:
        """Return the plugins, caches and engine, each as the files of one bundle."""
        named = {
            CALIBRATION_CACHE_FILE: self.calibration_cache,
            TIMING_CACHE_FILE: self.timing_cache,
            ENGINE_FILE: self.engine,
        }
        return {
            **{f"plugin {i}": {path.name: path} for i, path in enumerate(self.plugins)},
            **{name: {name: path} for name, path in named.items() if path},
        }


def resolve_model(index: int, spec: ModelSpec, folder: Path) -> Model:
    """Find the model's files under the campaign's folder, and check its settings."""
    engine = _find(folder, spec.engine, "engine", ("engine",)) if spec.engine else None
    plugins = tuple(_find(folder, path, "plugin library", ("plugins",)) for path in spec.plugins)
    input_files = {
        name: _find(folder, values.file, "input", ("inputs", name))
        for name, values in spec.inputs.items()
        if values.file
    }
    if engine:
        _refuse_what_an_engine_cannot_take(spec)
    named = partial(Model, index, spec, engine=engine, plugins=plugins, input_files=input_files)
    if engine and spec.path is None:
        facts = opaque_facts(engine)
        shapes = {repr(shapes): shapes for shapes in spec.shapes or ({},)}
        profiles = request_profiles(spec, facts, [TimedProfile(PREBUILT, tuple(shapes.values()))])
        precisions = tuple(spec.precisions or ["as-is"])
        return named(facts, precisions, profiles, Feeder(facts, {}, spec.seed))

    facts = _read_model(folder, spec.path or "", spec, ("path",))
    _check_names(spec, facts)
    own_files = _own_files(folder, spec, facts)
    profiles, feeder = _profiles_and_inputs(folder, spec, facts, input_files)
    _check_formats(spec, facts)
    scales, timings = spec.calibration.cache, spec.builder.timing_cache
    return named(
        facts,
        _precisions(spec, facts),
        request_profiles(spec, facts, profiles),
        feeder,
        own_files,
        _nodes(facts, spec.keep_fp32, ("keep_fp32",)),
        _nodes(facts, spec.keep_unquantized, ("keep_unquantized",)),
        _find(folder, scales, "calibration cache", ("calibration", "cache")) if scales else None,
        _find(folder, timings, "timing cache", ("builder", "timing_cache")) if timings else None,
    )


def _find(folder: Path, path: str, what: str, at: Location) -> Path:
    found = folder / expand_user(path)
    require_file(found, what, at)
    return found


def _precisions(spec: ModelSpec, facts: Facts) -> tuple[str, ...]:
    default = "fp32" if facts.precision == "fp32" and not spec.engine else "as-is"
    return tuple(dict.fromkeys(spec.precisions or ())) or (default,)


def _check_names(spec: ModelSpec, facts: Facts) -> None:
    """Refuse settings that name an input or an output which the model lacks."""
    inputs = [tensor.name for tensor in facts.inputs]
    for name in spec.shape_inputs:
        if name not in inputs:
            raise InputError(unknown("input", name, inputs), ("shape_inputs",))
        if not all(isinstance(dim, int) for dim in facts.input(name).dims):
            message = f"'{name}' has an open axis, as no shape tensor has"
            raise InputError(message, ("shape_inputs",))
    outputs = [tensor.name for tensor in facts.outputs]
    for pattern in spec.accuracy.outputs:
        if not matching(pattern, outputs):
            raise InputError(unknown("output", pattern, outputs), ("accuracy", "outputs", pattern))


def _check_formats(spec: ModelSpec, facts: Facts) -> None:
    for side, tensors in (("input", facts.inputs), ("output", facts.outputs)):
        if (count := len(getattr(spec.builder, f"{side}_formats"))) not in (0, 1, len(tensors)):
            raise InputError(
                f"{count} formats for {len(tensors)} {side}s. Give one for each, or one for all",
                ("builder", f"{side}_formats"),
            )


def _own_files(folder: Path, spec: ModelSpec, facts: Facts) -> dict[str, Facts]:
    """Read the files that the user gives for single precisions."""
    own_files = {}
    for precision, path in spec.files.items():
        at: Location = ("files", precision)
        own_files[str(precision)] = own = _read_model(folder, path, spec, at)
        for side in ("inputs", "outputs"):
            ours, theirs = ({tensor.name for tensor in getattr(f, side)} for f in (facts, own))
            if ours != theirs:
                differing = ", ".join(sorted(ours ^ theirs))
                raise InputError(f"{path} needs the same {side} as {spec.path}: {differing}", at)
    return own_files


def _profiles_and_inputs(
    folder: Path, spec: ModelSpec, facts: Facts, input_files: dict[str, Path]
) -> tuple[tuple[TimedProfile, ...], Feeder]:
    """Samples can set the shapes, and raw input files need them, so both are found together."""
    samples = read_samples(spec.samples, folder, facts, spec.max_samples, ("samples",))
    calibration = read_samples(
        spec.calibration.samples, folder, facts, spec.max_samples, ("calibration",)
    )
    profiles = plan_profiles(spec, facts, samples)
    timed_shapes = tuple(shapes for profile in profiles for shapes in profile.shapes)
    if input_files:
        if samples:
            raise InputError("give either `samples` or input files", ("samples",))
        samples = (read_raw_sample(input_files, facts, timed_shapes),)
    quantizes = any(p in QUANTIZED and p not in spec.files for p in _precisions(spec, facts))
    calibrates = quantizes and facts.precision == "fp32" and not spec.engine
    rows = split_rows(facts, samples, calibration, calibrates)
    feeder = Feeder(facts, _values(spec, facts), spec.seed, *rows)
    return ((TimedProfile(PREBUILT, timed_shapes),) if spec.engine else profiles), feeder


def _refuse_what_an_engine_cannot_take(spec: ModelSpec) -> None:
    for key in (*_BUILD_KEYS, *(_GRAPH_KEYS if spec.path is None else ())):
        if getattr(spec, key) != ModelSpec.model_fields[key].get_default(call_default_factory=True):
            why = "is for a build" if key in _BUILD_KEYS else "needs the ONNX file as `path`"
            key = key.replace("per_shape", "profiles")
            raise InputError(f"`{key}` {why}, and {spec.engine} is built. Use `shapes`", (key,))
    if spec.path is None and any(not values.file for values in spec.inputs.values()):
        raise InputError("without the ONNX file as `path`, `inputs` takes only files", ("inputs",))
    if len(set(spec.precisions or ())) > 1:
        message = f"{spec.engine} is built at one precision. Give the model that one, or as-is"
        raise InputError(message, ("precisions",))


def _read_model(folder: Path, path: str, spec: ModelSpec, at: Location) -> Facts:
    found = _find(folder, path, "model", at)
    try:
        return read_facts(found, tuple(spec.shape_inputs), spec.batch_axis)
    except InputError as error:
        raise InputError(str(error), error.at or at) from None


def _values(spec: ModelSpec, facts: Facts) -> dict[str, Values]:
    names, values = [tensor.name for tensor in facts.inputs], dict[str, str]()
    for pattern in sorted(spec.inputs, key=names.__contains__):  # A name beats a wildcard.
        values |= dict.fromkeys(matching(pattern, names), pattern)
    values = {name: pattern for name, pattern in values.items() if not spec.inputs[pattern].file}
    for name, pattern in values.items():
        tensor, given = facts.input(name), spec.inputs[pattern]
        numbers = np.array(given.range or given.value)
        with np.errstate(all="ignore"):
            typed = numbers.astype(tensor.dtype)
        if not (np.isfinite(typed) if typed.dtype.kind == "f" else typed == numbers).all():
            raise InputError(
                f"these values do not fit '{name}' ({tensor.dtype})", ("inputs", pattern)
            )
        if tensor.is_shape and given.range:
            raise InputError(f"'{name}' is a shape tensor; give it a `value`", ("inputs", pattern))
        if needs_value(facts, tensor) and given.range and given.range[0] != given.range[1]:
            message = f"'{name}' steers the work, so it is never drawn at random. Give it a `value`"
            raise InputError(message, ("inputs", pattern))
        fixed = [dim for dim in tensor.dims if isinstance(dim, int)]
        if given.value and len(fixed) == len(tensor.dims) and np.prod(fixed) % len(given.value):
            message = f"'{name}' holds {int(np.prod(fixed))} values, not {len(given.value)}"
            raise InputError(message, ("inputs", pattern))
    return {name: spec.inputs[pattern] for name, pattern in values.items()}


def _nodes(facts: Facts, patterns: list[str], at: Location) -> tuple[str, ...]:
    """Return the nodes that these names, wildcards or `op:TYPE` entries stand for."""
    names, found = [node.name for node in facts.nodes], set()
    for pattern in patterns:
        if pattern.startswith("op:"):
            what, known = "operator", sorted({node.operator for node in facts.nodes})
            pattern = pattern[3:]
            matched = [node.name for node in facts.nodes if node.operator == pattern]
        else:
            what, known, matched = "node", names, matching(pattern, names)
        if not matched:
            raise InputError(unknown(what, pattern, known), at)
        found.update(matched)
    return tuple(sorted(found))
