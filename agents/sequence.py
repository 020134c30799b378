"""Order a job's steps, and collect what they find. Ray and exported folders both follow this.

Jobs that are timed together, each on its own device of a Jetson module, form a group. Any other
job is a group of one.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Generator, Mapping, Optional, Sequence, Tuple

from agents import capacity
from agents.worker.contract import (
    CaseCheck,
    Choice,
    EnergyPass,
    EngineFacts,
    Fault,
    Job,
    Outcome,
    PacedPass,
    Pass,
    ProfiledLayer,
    Status,
    Step,
    StepName,
    TimingPass,
)
from agents.worker.timing.stopping import least_passes, tail_samples, why_enough
from inventory.backends import backend_of

_BUILT_ONLY = "built only, as asked"
# How many of a device's jobs take turns. More would spread drift further, and delay the first rows.
JOBS_IN_TURN = 4
# Faults that trying again cannot mend.
FINAL = (Fault.MODEL, Fault.SHAPE, Fault.UNSUPPORTED)
# How often each fault is tried again. The others would only happen again.
RETRIES = {Fault.LOST: 3, Fault.FILES: 2, Fault.DEVICE: 1, Fault.CRASH: 1, Fault.DISK: 1}
_OF_THE_HOST = (Fault.DEVICE, Fault.FILES, Fault.DISK, Fault.LOST)


@dataclass(frozen=True)
class Unmeasured:
    """Why a case was skipped or has failed."""

    status: Status
    reason: str
    fault: Fault | None = None

    @classmethod
    def of(cls, reason: str, fault: Fault) -> Unmeasured:
        return cls(Status.SKIPPED if fault == Fault.UNSUPPORTED else Status.FAILED, reason, fault)


@dataclass
class Build:
    """One build of a job's engine, and its accuracy check at each case."""

    facts: EngineFacts
    checks: dict[str, CaseCheck] = field(default_factory=dict)


@dataclass
class Findings:
    """What a job's steps have reported so far. The dictionaries are keyed by case id.

    A case's passes go round the builds, so that drift is not taken for a difference between them.
    """

    builds: list[Build] = field(default_factory=list)
    passes: dict[str, list[TimingPass]] = field(default_factory=dict)
    repeats: dict[str, int] = field(default_factory=dict)  # Disturbed passes that were dropped.
    energy: dict[str, list[EnergyPass]] = field(default_factory=dict)
    paced: dict[str, list[PacedPass]] = field(default_factory=dict)
    layers: dict[str, list[ProfiledLayer]] = field(default_factory=dict)
    verdicts: dict[str, Unmeasured] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)  # Those from the fp32 engine.
    no_references: dict[str, str] = field(default_factory=dict)  # Why that engine gave none.
    choice: Choice | None = None  # What a capacity search chose and found.
    notes: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Findings:
        found = cls(**raw)
        found.builds = [Build(**build) for build in raw["builds"]]
        found.verdicts = {
            case: Unmeasured(
                Status(why["status"]), why["reason"], why["fault"] and Fault(why["fault"])
            )
            for case, why in dict(raw["verdicts"]).items()
        }
        return found

    def remaining(self, job: Job, build: int = 0) -> Job:
        """Return the job with the cases that have no verdict, and the engine of that build."""
        cases = tuple(
            replace(case, reference=self.references.get(case.id, case.reference))
            for case in job.cases
            if case.id not in self.verdicts
        )
        recipe = replace(job.recipe, build=f"{job.recipe.build}-{build}") if build else job.recipe
        engine = self.builds[build].facts["engine"] if build < len(self.builds) else None
        return replace(job, cases=cases, recipe=recipe, engine=engine)

    def end(self, job: Job, verdict: Unmeasured) -> None:
        """Give this verdict to each of the job's cases that has none."""
        self.verdicts.update({case.id: verdict for case in self.remaining(job).cases})


Group = Sequence[Tuple[Job, Findings]]
Attempt = Generator[Step, Outcome, Optional[Outcome]]


def attempt(group: Group) -> Attempt:
    """Yield each step that the findings lack, and take in the outcome that is sent back.

    Return the outcome of a step that failed as a whole. Another attempt goes on from there.
    """
    job, found = group[0]
    if job.capacity:
        failure = yield from _search_capacity(job, found)
        if failure or not found.choice:
            return failure
        job = capacity.full_batch(job, found.choice)
        group = [(job, found)]
    for (own_job, own_findings), build in itertools.product(group, range(job.builds)):
        failure = yield from _build_and_check(own_job, own_findings, build, alone=len(group) == 1)
        if failure and len(group) > 1:
            return replace(failure, error=f"{own_job.device}: {failure.error}")
        if failure:
            return failure
    if not job.build_only:
        failure = yield from _time(group)
        if failure:
            return failure
        if job.energy:
            found.energy = yield from _extra_passes(job, found, StepName.ENERGY, 1)
        if job.pace:
            count = least_passes(list(itertools.chain(*found.passes.values())), job.budget)
            found.paced = yield from _extra_passes(job, found, StepName.PACED, count)
    if job.layers and found.remaining(job).cases:
        yield from _profile(job, found)
    if job.build_only:
        found.end(job, Unmeasured(Status.SKIPPED, _BUILT_ONLY))
    return None


def give_up(group: Group, failure: Outcome) -> None:
    for job, found in group:
        found.end(job, Unmeasured.of(failure.error or "", failure.fault or Fault.MODEL))


def _search_capacity(job: Job, found: Findings) -> Attempt:
    if found.choice:
        return None
    failure = yield from _make_references(job, found)
    if failure:
        return failure
    searched = yield from capacity.search(found.remaining(job), found.log)
    if isinstance(searched, Outcome):
        return searched
    found.choice = searched
    return None


def _build_and_check(job: Job, found: Findings, index: int, alone: bool) -> Attempt:
    which = f" {index + 1}" if job.builds > 1 else ""
    wanted = found.remaining(job, index)
    built = yield from _step(found, Step(StepName.BUILD, f"build{which}", wanted))
    if built.error:
        return built
    if built.facts["engine"] == wanted.engine and found.builds[index].checks:
        return None
    failure = yield from _make_references(job, found)
    if failure:
        return failure
    # Passes of another build of the engine would not be of the engine that was checked.
    build = Build(built.facts.copy())
    found.builds[index:], found.passes, found.repeats = [build], {}, {}
    if job.build_only or (alone and _first_pass_can_check(job, build)):
        return None
    check = Step(StepName.CHECK, f"check{which}", found.remaining(job, index))
    checked = yield from _step(found, check)
    if checked.error:
        return checked
    build.facts.update(checked.facts)
    build.checks = checked.checks
    return None


def _make_references(job: Job, found: Findings) -> Attempt:
    """Take the references that the CPU could not give from an fp32 engine on the job's own GPU.

    If that engine cannot be had, the job goes on unchecked.
    """
    cases = tuple(case for case in job.cases if not (case.reference or case.id in found.verdicts))
    if not (job.reference_recipe and cases):
        return None
    target = replace(job.target, kind="gpu")  # A DLA has no fp32.
    fp32 = replace(job, target=target, recipe=job.reference_recipe, cases=cases, engine=None)
    outcome = yield Step(StepName.BUILD, "build the fp32 reference", fp32)
    if not outcome.error:
        fp32 = replace(fp32, engine=outcome.facts["engine"])
        outcome = yield Step(StepName.REFERENCE, "run the fp32 reference", fp32)
    if outcome.error:
        found.log.append(f"=== the fp32 reference\n{outcome.log}{outcome.error}\n")
        if outcome.fault in _OF_THE_HOST:
            return outcome
    found.references.update(outcome.references)
    for case in cases:
        if reason := outcome.error or outcome.case_errors.get(case.id):
            found.no_references[case.id] = reason
    return None


def _first_pass_can_check(job: Job, build: Build) -> bool:
    """Tell whether the first pass can be the check too, which spares a process and its load.

    A new engine has kernels to compile first. A backend with no engine file checks a session of
    another kind than it times.
    """
    cached = build.facts.get("engine_cached", False)
    return cached and backend_of(job.recipe.backend).builds_engines


def _time(group: Group) -> Attempt:
    first_job, first_findings = group[0]
    while _can_go_on(group) and (lacking := _lacking_passes(group)):
        number = min(lacking.values())
        index = number % first_job.builds
        job, *companions = (found.remaining(own, index) for own, found in group)
        # Companions have one case each, and all are timed for as long as any lacks a pass.
        due = {case for case, done in lacking.items() if done % job.builds == index}
        cases = tuple(case for case in job.cases if companions or case.id in due)
        build = first_findings.builds[index]
        job = replace(job, cases=cases, companions=tuple(companions), checking=not build.checks)
        job = _for_next_pass(job, first_findings)
        timed = yield from _step(first_findings, Step(StepName.TIME, f"pass {number + 1}", job))
        if timed.error:
            return timed
        if job.checking:
            build.facts.update(timed.facts)
            build.checks = timed.checks
        for own, found in group:
            _keep_passes(own, found, timed.passes)
    return None


def _for_next_pass(job: Job, found: Findings) -> Job:
    """Ask for the copies in one pass alone, and for this pass's share of each case's tail.

    Copies need a quiet host, so they come in the first build's last pass that is certain to run.
    """
    budget, on_cpu = job.budget, job.target.kind == "cpu"
    done = {case.id: found.passes[case.id] for case in job.cases}
    owed = {case: tail_samples(own, budget, job.builds, on_cpu) for case, own in done.items()}
    last = any(len(own) == (least_passes(own, budget) - 1) * job.builds for own in done.values())
    budget = replace(budget, transfers=budget.transfers and (last or not job.overlapped))
    # Only a pass shows whether a graph can be captured. Without one, Python is in the loop.
    graphs = all(timed["cuda_graph"] for own in done.values() for timed in own)
    return replace(job, budget=budget, tail_samples=owed, overlapped=job.overlapped and graphs)


def _lacking_passes(group: Group) -> dict[str, int]:
    """Return the cases that need another pass, and how many passes each has."""
    lacking = {}
    for job, found in group:
        for case in found.remaining(job).cases:
            done = found.passes.setdefault(case.id, [])
            if not why_enough(done, job.budget, job.builds):
                lacking[case.id] = len(done)
    return lacking


def _keep_passes(job: Job, found: Findings, passes: dict[str, TimingPass]) -> None:
    """Add the job's passes to its findings, but drop disturbed ones while repeats are left."""
    for case in [case.id for case in found.remaining(job).cases if case.id in passes]:
        disturbed, repeats = passes[case].get("disturbed"), found.repeats.get(case, 0)
        if disturbed and repeats < job.budget.max_repeats:
            found.repeats[case] = repeats + 1
            found.log.append(f"{case}: the pass was {disturbed}, and is measured again\n")
        else:
            found.passes[case].append(passes[case])


def _extra_passes(
    job: Job, found: Findings, name: StepName, count: int
) -> Generator[Step, Outcome, dict[str, list[Any]]]:
    """Return `count` energy or paced passes of each case. The latency stands if they fail."""
    job, repeats = found.remaining(job), job.budget.max_repeats
    kept: dict[str, list[Pass]] = {case.id: [] for case in job.cases}
    number = 0
    while job.cases and number < count:
        if job.pace:
            job = replace(job, pace=replace(job.pace, seed=number))
        label = f"{name} pass {number + 1}"
        outcome = yield Step(name, label, job)
        if outcome.log:
            found.log.append(f"=== {label}\n{outcome.log}")
        passes: Mapping[str, Pass] = outcome.energy or outcome.paced
        if repeats and any(report["disturbed"] for report in passes.values()):
            repeats -= 1
            continue
        for case in job.cases:
            trouble = outcome.error or outcome.case_errors.get(case.id)
            kept[case.id].append({"trouble": trouble} if trouble else passes[case.id])
        number = count if outcome.error else number + 1
    return kept


def _profile(job: Job, found: Findings) -> Generator[Step, Outcome, None]:
    """Profile the layers. The latency stands if this fails."""
    profiled = yield Step(StepName.LAYERS, "layers", found.remaining(job))
    found.log.append(f"=== layers\n{profiled.log}")
    found.layers = profiled.layers
    reason = profiled.error or next(iter(profiled.case_errors.values()), None)
    if reason:
        found.notes.append(f"layers were not profiled: {reason}")


def _step(found: Findings, step: Step) -> Generator[Step, Outcome, Outcome]:
    """Have the step done, and keep its log and the verdicts of the cases that it ended."""
    outcome = yield step
    if outcome.log or outcome.error:
        error = f"{outcome.error}\n" if outcome.error else ""
        found.log.append(f"=== {step.label}\n{outcome.log}{error}")
    for case, reason in outcome.case_errors.items():
        found.verdicts[case] = Unmeasured.of(reason, Fault.SHAPE)
        found.log.append(f"{reason}\n")
    for case, reason in outcome.case_skips.items():
        found.verdicts[case] = Unmeasured.of(reason, Fault.UNSUPPORTED)
    return outcome


def _can_go_on(group: Group) -> bool:
    """Tell whether every job still has a case to time. If one has none, end the others too."""
    for job, found in group:
        if not found.remaining(job).cases:
            verdict = next(iter(found.verdicts.values()))
            for other_job, other in group:
                other.end(other_job, replace(verdict, reason=f"{job.device}: {verdict.reason}"))
            return False
        # A job that was built again has lost its passes, and the others' were timed beside those.
        if not found.passes:
            for _, other in group:
                other.passes.clear()
                other.repeats.clear()
    return True
