"""Make the files that jobs need, once, so that every device gets the same bytes."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from agents.cache import Bundle, Cache, Facts
from agents.locks import host_lock
from agents.worker import tensors
from agents.worker.contract import (
    CALIBRATION_CACHE_FILE,
    ENGINE_FILE,
    MODEL_FILE,
    TENSORS_FILE,
    TIMING_CACHE_FILE,
    Fault,
    Shapes,
    StepError,
)
from harness import trace
from harness.models import convert, reference, rounding
from harness.models.facts import Facts as GraphFacts
from harness.models.sandbox import Sandbox
from harness.planning.jobs import PlannedJob
from harness.planning.model import Model
from harness.run.conversion import Converter
from harness.run.files import CaseFiles, JobFiles
from harness.run.snapshot import Snapshot
from inventory.backends import backend_of
from results.routes import QUANTIZED
from results.shapes import format_spec

# Raise it when the same inputs would give another reference file.
_REFERENCE_REVISION = 1


class Preparer:
    """Converts models, and makes inputs and references, in the submitter's cache."""

    def __init__(
        self,
        cache: Cache,
        announce: Callable[[str], None],
        deadline: float | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._snapshot = snapshot or Snapshot()
        self._cache, self._announce = cache, announce
        self._sandbox = Sandbox(deadline)
        self._converter = Converter(cache, self._sandbox, announce)
        self._done: dict[Any, Any] = {}
        self._making: dict[Any, threading.Lock] = {}
        self._drawing = threading.Lock()
        self._track = trace.COMMAND

    def close(self) -> None:
        self._sandbox.close()

    def with_sandbox(self, sandbox: Sandbox, announce: Callable[[str], None]) -> Preparer:
        """Return a preparer for another thread. What either of the two makes, both have."""
        twin = copy.copy(self)
        twin._sandbox, twin._announce = sandbox, announce
        twin._converter = Converter(self._cache, sandbox, announce)
        return twin

    def size_of(self, model: Model) -> int:
        """Return the bytes of the model's files. One that has gone fails its jobs later."""
        paths = self._snapshot.sources(model.facts.files).values()
        return sum(path.stat().st_size for path in paths if path.is_file())

    def identity(self, files: dict[str, Path]) -> Bundle:
        """Hash the files, without copying them to the cache."""
        if self._snapshot.copies:  # They are hashed already, so no lock has to be waited for.
            return self._snapshot.hashed(files)
        return self._once(("hashed", *files.items()), lambda: self._snapshot.hashed(files))

    def _stored(self, files: dict[str, Path]) -> Bundle:
        def add() -> Bundle:
            if self._cache.add_files(self._snapshot.sources(files), hashed) != hashed:
                raise StepError(f"{next(iter(files.values()))} changed during the run", Fault.FILES)
            return hashed

        hashed = self.identity(files)
        return self._once(("stored", hashed.digest), add, "copy to the cache")

    def _graph(self, facts: GraphFacts) -> Bundle:
        original = self._stored(facts.files)
        if not facts.repeats_a_placeholder:
            return original

        def make(folder: Path) -> Facts:
            convert.write_without_placeholders(self._cache.path(original) / MODEL_FILE, folder)
            return {}

        recipe = {
            "conversion": convert.REVISION,
            "model": original.digest,
            "precision": facts.precision,
        }
        return self._once(repr(recipe), lambda: self._cache.memoized(recipe, make).bundle)

    def files(self, job: PlannedJob) -> JobFiles:
        """Make the job's files. Raise StepError if the model cannot be converted."""
        model, route = job.model, job.route
        self._track = f"prepare {model.spec.name}"
        extras = {use: self._stored(files) for use, files in model.extra_files().items()}
        graph = extras.get(ENGINE_FILE) or self._graph(
            model.own_files.get(job.precision, model.facts)
        )
        calibration = calibrated_on = None
        if route.calibrator and model.calibration_cache:
            calibration, calibrated_on = extras[CALIBRATION_CACHE_FILE], "cache"
        elif route.calibrator or (route.convert and route.computes in QUANTIZED):
            calibration = self._once(
                ("calibration", model), lambda: self._converter.calibration(model), "calibration"
            )
            calibrated_on = "samples" if model.feeder.calibration_rows else "generated"
        kept_nodes = ()
        if route.convert:
            key = ("converted", model, graph.digest, job.precision, route)
            write = functools.partial(self._converter.converted, job, graph, calibration)
            converted = self._once(key, write, f"convert to {route.computes}")
            graph, kept_nodes = converted.bundle, converted.kept_nodes
        cases = {}
        for measurement in job.measurements:
            spec = format_spec(measurement.shapes)
            make = functools.partial(self._case, model, measurement.shapes)
            case = self._once(("case", model, spec), make, f"reference at {spec}")
            bits = rounding.bits_of(route.computes)
            make = functools.partial(self._with_rounding, model, measurement.shapes, case, bits)
            cases[spec] = self._once(("rounding", model, spec, bits), make, f"rounding at {spec}")
        builds_engines = backend_of(job.places[0].backend).builds_engines
        plugins = tuple(extras.values())[: len(model.plugins)]
        return JobFiles(
            graph,
            sum((self._cache.path(graph) / name).stat().st_size for name in graph.files),
            plugins,
            calibration if route.calibrator else None,
            calibrated_on,
            extras.get(TIMING_CACHE_FILE) if builds_engines else None,
            cases,
            kept_nodes,
            self._graph(model.facts) if builds_engines and _needs_fp32_engine(job, cases) else None,
        )

    def _once(self, key: Any, make: Callable[[], Any], stage: str = "") -> Any:
        """Call `make` the first time, and repeat its result or its error after that."""
        with self._making.setdefault(key, threading.Lock()):
            if key not in self._done:
                traced = trace.span(self._track, "prepare", stage)
                try:
                    with host_lock(), traced if stage else contextlib.nullcontext():
                        self._done[key] = make()
                except StepError as error:
                    self._done[key] = error
                except MemoryError:
                    reason = "out of memory on the submitting host"
                    self._done[key] = StepError(reason, Fault.MEMORY)
        if isinstance(self._done[key], StepError):
            raise self._done[key]
        return self._done[key]

    def _case(self, model: Model, shapes: Shapes) -> CaseFiles:
        with self._drawing:  # Each draw first checks that it fits in the free memory.
            rows, full_shapes, input_data = model.feeder.inputs(shapes)
        if model.opaque and model.input_files:
            sources = self._snapshot.sources(model.input_files)
            rows = {name: np.fromfile(path, np.uint8) for name, path in sources.items()}
            input_data = "samples"
        with self._cache.staging() as folder:
            tensors.save(folder / TENSORS_FILE, rows, full_shapes)
            inputs = self._cache.add(folder)
        if model.opaque:
            why = "a prebuilt engine has no reference without its ONNX file as `path`"
            return CaseFiles(inputs, input_data, no_reference=why)
        if model.spec.accuracy.waive or model.spec.build_only:
            return CaseFiles(inputs, input_data)
        source = self._graph(model.facts)

        def make(folder: Path) -> Facts:
            self._announce(f"Computing the reference of {model.spec.name} at {format_spec(shapes)}")
            return self._sandbox.call(
                model.spec.timeouts.step_s,
                reference.write_reference,
                self._cache.path(source) / MODEL_FILE,
                self._cache.path(inputs) / TENSORS_FILE,
                model.feeder.batch_axes(shapes),
                model.facts.random,
                folder,
            )

        recipe = {"reference": _REFERENCE_REVISION, "model": source.digest, "inputs": inputs.digest}
        try:
            memo = self._cache.memoized(recipe, make)
        except StepError as error:
            return CaseFiles(inputs, input_data, no_reference=f"the CPU gave no reference: {error}")
        return CaseFiles(inputs, input_data, memo.bundle, None, tuple(memo.facts["random_outputs"]))

    def _with_rounding(self, model: Model, shapes: Shapes, case: CaseFiles, bits: int) -> CaseFiles:
        """Add what rounding does to the case. If that cannot be measured, fixed limits hold."""
        if not (wanted := case.reference):
            return case
        source, batch = self._graph(model.facts), model.facts.batch(shapes)
        reordered = model.reordered_outputs(case.random_outputs)

        def make(folder: Path) -> Facts:
            return self._sandbox.call(
                model.spec.timeouts.step_s,
                rounding.write_rounding,
                self._cache.path(source) / MODEL_FILE,
                self._cache.path(case.inputs) / TENSORS_FILE,
                self._cache.path(wanted) / TENSORS_FILE,
                *(bits, reordered, batch, folder),
            )

        recipe = {"rounding": rounding.REVISION, "model": source.digest, "bits": bits}
        recipe |= {"inputs": case.inputs.digest, "reordered": list(reordered), "batch": batch}
        try:
            memo = self._cache.memoized(recipe, make)
        except StepError:
            return case
        errors, chaotic = memo.facts["errors"], tuple(memo.facts["chaotic"])
        return replace(case, rounding=memo.bundle, rounding_errors=errors, chaotic_outputs=chaotic)


def _needs_fp32_engine(job: PlannedJob, cases: dict[str, CaseFiles]) -> bool:
    """Tell whether an fp32 engine can stand in for the CPU. It cannot vouch for itself."""
    facts = job.model.facts
    usable = facts.precision == "fp32" and not facts.random and job.route.computes != "fp32"
    return usable and any(case.no_reference for case in cases.values())
