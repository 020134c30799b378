"""Cross the campaign's models with the devices that are there, and so make its jobs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Dict, List

from agents.cache import digest_of
from agents.sequence import Unmeasured
from agents.worker.contract import Fault, Profile, Shapes, Status
from harness.planning.places import Place, find_modules, find_places
from harness.planning.routes import PlannedRoute, choose_route
from harness.planning.timed import MOST_MEASUREMENTS, TimedProfile, per_shape
from inventory.capabilities import why_not_backend, why_not_precision, why_not_state, why_too_old
from inventory.devices import Host
from inventory.selector import SelectorError, parse_selector
from results.errors import InputError
from results.rows import join_notes
from results.shapes import format_spec
from results.steering import steering_values

if TYPE_CHECKING:
    from harness.campaign.campaign import Campaign
    from harness.campaign.schema import ModelSpec
    from harness.planning.model import Model

log = logging.getLogger("trtfleet")

WHOLE_MODULE = "whole module"
_Places = Dict[str, List[Place]]


@dataclass(frozen=True)
class Measurement:
    """One set of shapes to time. `series` names it alike in every run, whatever the versions."""

    series: str
    profile: Profile
    shapes: Shapes
    verdict: Unmeasured | None = None


@dataclass(frozen=True, eq=False)
class PlannedJob:
    """One engine to build and time. Any one of `places` may run it, as they are alike.

    The jobs of one `group` are timed at once, each on its own device of a module.
    """

    model: Model
    precision: str
    route: PlannedRoute
    places: tuple[Place, ...]
    profiles: tuple[Profile, ...]
    measurements: tuple[Measurement, ...]
    group: str | None = None
    build: str | None = None  # A new value makes the engine be built anew.

    @property
    def builds(self) -> int:
        """Only TensorRT chooses its kernels by timing them, and so builds differently each time."""
        built = self.places[0].traits.builds_engines and not self.model.spec.engine
        return self.model.spec.rebuilds if built else 1

    @property
    def metered(self) -> bool:
        device = self.places[0].device
        sensor = not device.is_slice if device.family == "jetson" else device.kind != "cpu"
        return self.model.spec.energy and sensor and not self.group

    def _left_out(self) -> Iterator[str]:
        spec = self.model.spec
        if self.builds != spec.rebuilds:
            yield "not rebuilt, as TensorRT builds nothing here"
        if spec.energy and not self.metered:
            shared = self.group or self.places[0].device.is_slice
            why = "a module's devices share one sensor" if shared else "a CPU has no sensor"
            yield f"no energy, as {why}"
        if spec.paced.sources and self.group:
            yield "not paced, as requests go to one device"

    def columns(self, measurement: Measurement, place: Place | None = None) -> dict[str, Any]:
        spec, facts, shapes = self.model.spec, self.model.facts, measurement.shapes
        where = (place or self.places[0]).columns()
        if place is None and len(self.places) > 1:
            where.update(dict.fromkeys(("device", "host", "machine_id", "device_uuid", "tags")))
        ranges = measurement.profile.ranges
        ends = {
            f"{end}_shapes": format_spec({n: getattr(r, end) for n, r in ranges.items()}) or None
            for end in ("min", "opt", "max")
        }
        verdict, capacity = measurement.verdict, self.model.capacity
        values = self.model.feeder.steering_values(shapes)
        work = {"input_values": json.dumps(values) if values else None}
        steered = [f"timed with the input {value}" for value in steering_values(work)]
        return {
            "series_id": measurement.series,
            "model": spec.name,
            **where,
            "concurrency": WHOLE_MODULE if self.group else None,
            "precision": self.precision,
            "precision_route": self.route.name,
            "profile": measurement.profile.name,
            **ends,
            "engine_profiles": None if spec.engine else len(self.profiles),
            "shapes": format_spec(shapes),
            "batch": None if self.model.opaque else facts.batch(shapes),
            "dims": json.dumps(_dims(self.model, shapes)),
            "batch_axis": None if spec.batch_axis is None else str(spec.batch_axis),
            **work,
            "capacity_limit_ms": capacity and capacity.limit_ms,
            "request_shapes": capacity and format_spec(shapes),
            "notes": join_notes([*spec.notes, *steered, *(() if verdict else self._left_out())]),
            "status": verdict.status if verdict else Status.PLANNED,
            "reason": verdict.reason if verdict else None,
        }


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Full collections would rescan the growing plan, and make large ones slower for each job."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_paused()
def plan_jobs(
    campaign: Campaign, models: Sequence[Model], hosts: Sequence[Host]
) -> list[PlannedJob]:
    placed, total = [], 0
    for model in models:  # Counted before any job is made, which is slow.
        with campaign.blaming(model.index):
            groups, modules = _places_of(model.spec, hosts)
            placed.append((model, groups, modules))
            places = len(groups) + sum(map(len, modules.values()))
            shapes = sum(len(timed.shapes) for timed in model.profiles)
            total += places * len(model.precisions) * shapes
            if total > MOST_MEASUREMENTS:
                raise InputError(f"the plan passes {MOST_MEASUREMENTS} measurements; split it")
    jobs: list[PlannedJob] = []
    for model, groups, modules in placed:
        with campaign.blaming(model.index):
            jobs += _jobs_of(model, groups, modules)
    return [
        job for group in timed_together(_with_exclusions(campaign, jobs)) for job in _as_one(group)
    ]


def timed_together(jobs: Iterable[PlannedJob]) -> list[list[PlannedJob]]:
    found: dict[object, list[PlannedJob]] = {}
    for job in jobs:
        found.setdefault(job.group or job, []).append(job)
    return list(found.values())


def _as_one(group: list[PlannedJob]) -> list[PlannedJob]:
    """If one device cannot take part, the rest would not be the whole module."""
    for job in group:
        if job.group and (verdict := job.measurements[0].verdict):
            shared = replace(verdict, reason=f"{job.places[0].device.name}: {verdict.reason}")
            return [
                replace(member, measurements=(replace(member.measurements[0], verdict=shared),))
                for member in group
            ]
    return group


def _places_of(spec: ModelSpec, hosts: Sequence[Host]) -> tuple[_Places, _Places]:
    """Return the groups of alike places, and the whole modules."""
    groups = find_places(spec, hosts)
    selected = [places[0] for places in groups.values()]
    _warn_of_unused(spec, selected)
    modules = find_modules(spec, hosts, selected) if spec.whole_module else {}
    for name, (first, *_) in list(modules.items()):
        if first.device.is_slice:  # One process times a module, and it can use only one slice.
            log.warning("%s is in MIG mode, so its whole module is not timed", first.device.host)
            del modules[name]
    return groups, modules


def _jobs_of(model: Model, groups: _Places, modules: _Places) -> Iterator[PlannedJob]:
    for where, places in groups.items():
        for precision, timed in itertools.product(model.precisions, _engines(model, places[0])):
            yield _job(model, precision, timed, where, places)
    for module, members in modules.items():
        for precision, exact in itertools.product(model.precisions, _exact(model)):
            name = model.spec.name
            group = digest_of([name, module, precision, exact.profile.name, exact.shapes])
            for place in members:
                job = _job(model, precision, [exact], f"{module} {place.device.name}", [place])
                yield replace(job, group=group)


def _warn_of_unused(spec: ModelSpec, places: list[Place]) -> None:
    built = not spec.engine and any(place.traits.builds_engines for place in places)
    if not built and spec.builder.model_dump(exclude_defaults=True, exclude={"tf32", "verbose"}):
        log.warning("%s: TensorRT builds nothing here, so `builder` has no effect", spec.name)
    jetson = any(place.device.family == "jetson" or place.device.absent for place in places)
    if not jetson and spec.require.model_dump(exclude_defaults=True):
        log.warning("%s: no selected device is a Jetson, so `require` has no effect", spec.name)


def _exact(model: Model) -> list[TimedProfile]:
    """Give each shape a profile of its own, under the name of the range that it lies in."""
    return [
        replace(exact, profile=timed.profile if model.engine else replace(exact.profile, name=name))
        for timed in model.profiles
        for name in [timed.profile.name]
        for exact in per_shape(model.facts, timed.shapes)
    ]


def _engines(model: Model, place: Place) -> list[Sequence[TimedProfile]]:
    """Return the profiles of each engine to build."""
    if place.device.kind == "dla" and not model.capacity:  # It takes static shapes only.
        return [[timed] for timed in _exact(model)]
    if model.spec.engines == "multi-profile" and not model.capacity:
        return [model.profiles]
    return [[timed] for timed in model.profiles]


def _job(
    model: Model, precision: str, timed: Sequence[TimedProfile], where: str, places: list[Place]
) -> PlannedJob:
    spec, place = model.spec, places[0]
    route = choose_route(model, precision, place.device, place.installed)
    unusable = Unmeasured.of(model.reason, Fault.MODEL) if model.reason else None
    verdict = unusable or _verdict(spec, place, precision, route)
    measurements = tuple(
        Measurement(
            digest_of([spec.name, where, precision, held.profile.name, *_work(model, shapes)])[:16],
            held.profile,
            shapes,
            verdict,
        )
        for held in timed
        for shapes in held.shapes
    )
    profiles = tuple(held.profile for held in timed)
    return PlannedJob(model, precision, route, tuple(places), profiles, measurements)


def _work(model: Model, shapes: Shapes) -> list[object]:
    """Return what a series times: its shapes, and the values that steer the model, if any do."""
    values = model.feeder.steering_values(shapes)
    return [shapes, values] if values else [shapes]


def _verdict(
    spec: ModelSpec, place: Place, precision: str, route: PlannedRoute
) -> Unmeasured | None:
    device, runtime, backend = place.device, place.runtime, place.backend
    if device.absent:
        return Unmeasured(Status.FAILED, device.absent, Fault.LOST)
    if not runtime.python:
        return Unmeasured(Status.SKIPPED, f"{device.host} has no runtime '{runtime.name}'")
    if reason := why_not_backend(device, runtime, backend):
        return Unmeasured(Status.SKIPPED, reason)
    if error := runtime.error or place.installed.error:
        reason = f"{backend} is broken in runtime '{runtime.name}' of {device.host}: {error}"
        return Unmeasured(Status.FAILED, reason, Fault.DEVICE)
    if reason := why_too_old(device, runtime, backend):
        return Unmeasured(Status.FAILED, reason, Fault.DEVICE)
    judged = route.computes if precision == "best" or device.kind == "dla" else precision
    reason = (
        _why_not_settings(spec, place)
        or route.skip
        or why_not_precision(device, backend, judged)
        or why_not_state(device, spec.require.power_mode, spec.require.clocks)
    )
    return Unmeasured(Status.SKIPPED, reason) if reason else None


def _why_not_settings(spec: ModelSpec, place: Place) -> str | None:
    if spec.engine and not place.traits.builds_engines:
        return "only TensorRT runs a prebuilt engine"
    if spec.timing.streams > 1 and place.device.kind == "cpu":
        return "a CPU has no streams"
    if spec.timing.cold_l2 and place.device.kind != "gpu":
        return "only a GPU's L2 cache can be flushed"
    return None


def _dims(model: Model, shapes: Shapes) -> dict[str, int]:
    """Return the named dimensions, but for a batch that a capacity search is to choose."""
    chosen = capacity.batch_axes if (capacity := model.capacity) else {}
    return {
        dim: size
        for tensor in model.facts.inputs
        if not tensor.is_shape
        for axis, (dim, size) in enumerate(zip(tensor.dims, shapes[tensor.name]))
        if isinstance(dim, str) and axis != chosen.get(tensor.name)
    }


def _with_exclusions(campaign: Campaign, jobs: list[PlannedJob]) -> list[PlannedJob]:
    def record(job: PlannedJob, measurement: Measurement, place: Place) -> dict[str, Any]:
        named = _dims(job.model, measurement.shapes)
        return {**named, **place.device.tags, **job.columns(measurement, place)}

    if not any(model.exclude for model in campaign.models):
        return jobs
    keys = {
        key
        for job in jobs
        for place in job.places
        for key in record(job, job.measurements[0], place)
    }
    rules = {}
    for index, spec in enumerate(campaign.models):
        rules[index] = [(parse_selector(rule.where), rule.reason) for rule in spec.exclude]
        for selector, _ in rules[index]:
            try:
                selector.check_keys(keys)
            except SelectorError as error:
                raise campaign.source.error(str(error), ("models", index, "exclude")) from None

    def excluded(job: PlannedJob, measurement: Measurement) -> Measurement:
        records = [record(job, measurement, place) for place in job.places]
        reasons = (why for rule, why in rules[job.model.index] if any(map(rule.matches, records)))
        reason = next(reasons, None)
        return (
            replace(measurement, verdict=Unmeasured(Status.SKIPPED, reason))
            if reason
            else measurement
        )

    return [
        replace(job, measurements=tuple(excluded(job, m) for m in job.measurements)) for job in jobs
    ]
