"""Follow a planned job through a run: from its files, to the worker's job, to its findings."""

from __future__ import annotations

import secrets
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Callable, Sequence

from agents.sequence import Findings, Unmeasured
from agents.worker.contract import Case, Fault, Job, Recipe, StepError, Target
from agents.worker.settings import Builder
from harness.planning.jobs import Measurement, PlannedJob, timed_together
from harness.planning.places import Place
from harness.planning.timed import AUTO, per_shape
from harness.run.accuracy import Tolerances, tolerances_of
from harness.run.files import CaseFiles, JobFiles
from results.shapes import format_spec

if TYPE_CHECKING:
    from harness.run.prepare import Preparer
    from results.schema import Row


@dataclass(frozen=True)
class RowContext:
    """The planned rows, files and tolerances needed to turn a job's findings into rows.

    The dictionaries are keyed by series. A job that got no files has only its planned rows.
    Exported folders store the other fields under these names.
    """

    planned: list[dict[str, Any]]
    computes: str = ""  # The precision that the engine is meant to compute in.
    graph_hash: str | None = None
    calibrated_on: str | None = None
    input_data: dict[str, str] = field(default_factory=dict)
    standards: dict[str, Tolerances] = field(default_factory=dict)
    kept_nodes: tuple[str, ...] = ()


@dataclass
class JobRun:
    """One planned job in a run, with its files, its device and what its steps have found.

    A job that the plan has settled, or whose files could not be made, has no files and no place.
    """

    job: PlannedJob
    files: JobFiles | None = None
    place: Place | None = None
    found: Findings = field(default_factory=Findings)

    def context(self, planned: list[Row]) -> RowContext:
        """Return what turns the findings into rows, given the planned row of each measurement."""
        job, files = self.job, self.files
        if files is None:
            return RowContext(planned)
        cases = {m.series: self._files_of(m) for m in job.measurements}
        return RowContext(
            planned,
            job.route.computes,
            files.graph.digest,
            files.calibrated_on,
            {series: case.input_data for series, case in cases.items()},
            {series: tolerances_of(job, case) for series, case in cases.items()},
            files.kept_nodes,
        )

    def worker_job(self) -> Job:
        """Return the job as a worker gets it. Each call names its rebuilds anew."""
        assert self.place and self.files
        model, device = self.job.model, self.place.device
        random = {name for case in self.files.cases.values() for name in case.random_outputs}
        return Job(
            Target(
                device.kind or "",
                device.device_model or "",
                device.uuid,
                device.power_mode,
                device.clocks,
                device.threads,
                device.shares_module,
                device.driver_version,
            ),
            self._recipe(),
            tuple(map(self._case, self.job.measurements)),
            model.spec.timing.budget(),
            tuple(tensor.name for tensor in model.facts.inputs if tensor.is_shape),
            tuple(tensor.name for tensor in model.facts.outputs if tensor.data_sized),
            device=device.name,
            build_only=model.spec.build_only,
            builds=self.job.builds,
            layers=model.spec.layers and not self.job.group,
            energy=self.job.metered,
            pace=None if self.job.group else model.spec.paced.pace(),
            verbose=model.spec.builder.verbose,
            raw_inputs=model.opaque,
            matrix_nodes=len(model.facts.matrix_nodes),
            reordered_outputs=model.reordered_outputs(random),
            reference_recipe=self._reference_recipe(),
            capacity=model.capacity,
        )

    def _reference_recipe(self) -> Recipe | None:
        """Return the recipe of a plain fp32 engine, with none of the options that are on trial."""
        assert self.files
        if not (graph := self.files.reference_graph):
            return None
        own, builder = (
            self._recipe(),
            Builder(workspace_mb=self.job.model.spec.builder.workspace_mb),
        )
        return Recipe(
            own.backend,
            own.backend_version,
            graph.digest,
            "fp32",
            own.profiles,
            builder,
            own.plugins,
        )

    def _recipe(self) -> Recipe:
        job, files, place = self.job, self.files, self.place
        assert files and place
        return Recipe(
            place.backend,
            place.installed.version or "",
            files.graph.digest,
            job.precision,
            job.profiles,
            builder_of(job, place),
            tuple(plugin.digest for plugin in files.plugins),
            files.calibration.digest if files.calibration else None,
            files.timing_cache.digest if files.timing_cache and job.builds == 1 else None,
            job.model.engine is not None,
            job.build or (secrets.token_hex(8) if job.builds > 1 else None),
        )

    def _files_of(self, measurement: Measurement) -> CaseFiles:
        assert self.files
        return self.files.cases[format_spec(measurement.shapes)]

    def _case(self, measurement: Measurement) -> Case:
        own = self._files_of(measurement)
        reference = own.reference.digest if own.reference else None
        index = self.job.profiles.index(measurement.profile)
        model, shapes = self.job.model, measurement.shapes
        case = Case(measurement.series, shapes, own.inputs.digest, reference, index)
        case = replace(case, rounding=own.rounding.digest if own.rounding else None)
        if model.opaque:
            return case
        axes = {tensor.name: model.facts.batch_axis(tensor) for tensor in model.facts.inputs}
        sample = [
            [n for i, n in enumerate(shapes[name]) if i != axis] for name, axis in axes.items()
        ]
        batch = model.facts.batch(shapes)
        return replace(case, batch=batch, family=str(sample) if batch else "")


# Stores the rows of finished jobs.
Record = Callable[[Sequence[JobRun]], object]


def split_settled(jobs: Sequence[PlannedJob]) -> tuple[list[JobRun], list[PlannedJob]]:
    """Split the measurements that the plan has skipped or failed from those that need a device."""
    settled, runnable = [], []
    for job in jobs:
        verdicts = {m.series: m.verdict for m in job.measurements if m.verdict}
        decided = tuple(m for m in job.measurements if m.verdict)
        undecided = tuple(m for m in job.measurements if not m.verdict)
        if decided:
            found = Findings(verdicts=verdicts)
            settled.append(JobRun(replace(job, measurements=decided), found=found))
        if undecided:
            runnable.append(replace(job, measurements=undecided))
    return settled, runnable


def prepare_jobs(
    jobs: Iterable[PlannedJob], preparer: Preparer, record: Record
) -> dict[PlannedJob, JobFiles]:
    """Make each job's files. If they cannot be made, record the job and its whole group."""
    work = {}
    for group in timed_together(jobs):
        try:
            work.update({job: preparer.files(job) for job in group})
        except (StepError, OSError) as error:
            if isinstance(error, OSError):
                error = StepError(f"the submitter's cache cannot be written: {error}", Fault.DISK)
            verdict = Unmeasured.of(error.reason, error.fault)
            record([_ended(job, verdict) for job in group])
    return work


def _ended(job: PlannedJob, verdict: Unmeasured) -> JobRun:
    return JobRun(job, found=Findings(verdicts={m.series: verdict for m in job.measurements}))


def builder_of(job: PlannedJob, place: Place) -> Builder:
    """Return the builder settings that the job's worker gets."""
    model, options = job.model, job.model.spec.builder
    return Builder.of(
        options,
        tf32=options.tf32 and job.precision != "fp32",
        weakly_typed=job.route.weakly_typed,
        precision_flags=job.route.flags,
        fp32_nodes=model.fp32_nodes if job.route.weakly_typed else (),
        unquantized_nodes=model.unquantized_nodes if job.route.calibrator else (),
        dla_core=place.device.dla_core,
    )


def to_try_alone(run: JobRun) -> list[JobRun]:
    """Return a job for each shape that failed in an `auto` range.

    A range can break a model's own shape constraints where single shapes do not.
    """
    job, profile, verdicts = run.job, run.job.profiles[0], run.found.verdicts
    ranged = any(bounds.min != bounds.max for bounds in profile.ranges.values())
    automatic = profile.name == AUTO and not job.model.spec.profiles
    if not (ranged and automatic and job.places[0].traits.builds_engines):
        return []
    faults = {series: verdict.fault for series, verdict in verdicts.items()}
    failed = [m for m in job.measurements if faults.get(m.series) == Fault.SHAPE]
    retries = []
    for old, exact in zip(failed, per_shape(job.model.facts, [m.shapes for m in failed])):
        new = replace(old, profile=exact.profile)
        brief = textwrap.shorten(verdicts[old.series].reason, 300, placeholder=" ...")
        found = Findings(notes=[f"tried alone, because the auto range failed: {brief}"])
        alone = replace(job, profiles=(new.profile,), measurements=(new,))
        retries.append(JobRun(alone, run.files, found=found))
    return retries
