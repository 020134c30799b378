"""The order of a job's steps, and what they have found. Ray and exported folders both follow it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Generator, Optional, Sequence

from agents.worker.contract import Fault, Job, Outcome

BUILT_ONLY = "built only, as asked"
# How many of a device's jobs take turns. More would spread drift further, and delay the first rows.
JOBS_IN_TURN = 4
# Faults that trying again cannot mend.
FINAL = (Fault.MODEL, Fault.SHAPE, Fault.UNSUPPORTED)
# Plain launches and CPUs vary far more from process to process than CUDA graphs do.
_PASSES_WITH_GRAPHS, _PASSES_WITHOUT = 3, 5


@dataclass(frozen=True)
class Verdict:
    """How a measurement ends without being measured."""

    status: str
    reason: str
    fault: Fault | None = None

    @classmethod
    def of(cls, reason: str, fault: Fault) -> Verdict:
        return cls("skipped" if fault == Fault.UNSUPPORTED else "failed", reason, fault)


@dataclass
class Findings:
    """All that is known of a job so far. `engine` aside, the dictionaries are keyed by case."""

    engine: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    passes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    layers: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Member:
    """One job of a team, which is timed together. Most teams are of one."""

    job: Job
    found: Findings

    def open(self) -> Job:
        cases = tuple(case for case in self.job.cases if case.id not in self.found.verdicts)
        return replace(self.job, cases=cases, engine=self.found.engine.get("engine"))

    def end(self, verdict: Verdict) -> None:
        self.found.verdicts.update({case.id: verdict for case in self.open().cases})


@dataclass(frozen=True)
class Step:
    name: str
    label: str
    job: Job


Attempt = Generator[Step, Outcome, Optional[Outcome]]


def attempt(team: Sequence[Member]) -> Attempt:
    """Yield each step that is lacking, and take its outcome. Return one that fails as a whole."""
    for member in team:
        failure = yield from _build_and_check(member)
        if failure and len(team) > 1:
            return replace(failure, error=f"{member.job.device}: {failure.error}")
        if failure:
            return failure
    leader = team[0]
    while not leader.job.build_only and _intact(team):
        passes = [m.found.passes.setdefault(case.id, []) for m in team for case in m.open().cases]
        graphs = all(one["cuda_graph"] for each in passes for one in each)
        wanted = leader.job.budget.passes or (_PASSES_WITH_GRAPHS if graphs else _PASSES_WITHOUT)
        if len(passes[0]) >= wanted:
            break
        job = replace(leader.open(), companions=tuple(member.open() for member in team[1:]))
        timed = yield from _step(leader, Step("time", f"pass {len(passes[0]) + 1}", job))
        if timed.error:
            return timed
        for member in team:
            for case in member.open().cases:
                if case.id in timed.cases:
                    member.found.passes[case.id].append(timed.cases[case.id])
    if leader.job.layers and leader.open().cases:
        yield from _profile(leader)
    if leader.job.build_only:
        leader.end(Verdict("skipped", BUILT_ONLY))
    return None


def give_up(team: Sequence[Member], failure: Outcome) -> None:
    for member in team:
        member.end(Verdict.of(failure.error or "", failure.fault or Fault.MODEL))


def _build_and_check(member: Member) -> Attempt:
    found = member.found
    built = yield from _step(member, Step("build", "build", member.open()))
    if built.error:
        return built
    if built.facts["engine"] != found.engine.get("engine") or not found.checks:
        # Passes of another build of the engine would not be of the engine that was checked.
        found.engine, found.checks, found.passes = dict(built.facts), {}, {}
        if not member.job.build_only:
            checked = yield from _step(member, Step("check", "check", member.open()))
            if checked.error:
                return checked
            found.engine.update(checked.facts)
            found.checks = checked.cases
    return None


def _profile(member: Member) -> Generator[Step, Outcome, None]:
    """The latency stands even if this fails."""
    profiled = yield Step("layers", "layers", member.open())
    member.found.log.append(f"=== layers\n{profiled.log}")
    member.found.layers = {case: result["layers"] for case, result in profiled.cases.items()}
    reason = profiled.error or next(iter(profiled.case_errors.values()), None)
    if reason:
        member.found.notes.append(f"layers were not profiled: {reason}")


def _step(member: Member, step: Step) -> Generator[Step, Outcome, Outcome]:
    outcome = yield step
    if outcome.log or outcome.error:
        ending = f"{outcome.error}\n" if outcome.error else ""
        member.found.log.append(f"=== {step.label}\n{outcome.log}{ending}")
    for case, reason in outcome.case_errors.items():
        member.found.verdicts[case] = Verdict("failed", reason, Fault.SHAPE)
        member.found.log.append(f"{reason}\n")
    return outcome


def _intact(team: Sequence[Member]) -> bool:
    """Whether there is still something to time. A team that has lost a member ends whole."""
    for member in team:
        if not member.open().cases:
            verdict = next(iter(member.found.verdicts.values()))
            for other in team:
                other.end(replace(verdict, reason=f"{member.job.device}: {verdict.reason}"))
            return False
        # A member that was built again has lost its passes, and the others' were beside those.
        if not member.found.passes:
            for other in team:
                other.found.passes.clear()
    return True
