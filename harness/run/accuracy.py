"""Judge the errors that a worker measured."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from harness.campaign.fields import matching
from harness.campaign.schema import Accuracy, Limits
from harness.models.facts import Output
from harness.plan.jobs import PlannedJob
from harness.run.prepare import CaseFiles
from results.shapes import format_shape

_EIGHT_BIT = Limits(min_cosine=0.98, max_rel_error=0.2, min_agreement=0.9)
DEFAULT_LIMITS = {
    # Tight enough to notice TF32, whose error is 0.0003 in a single matrix product.
    "fp32": Limits(min_cosine=0.99999, max_rel_error=0.0002, min_agreement=0.999),
    "tf32": Limits(min_cosine=0.9995, max_rel_error=0.03, min_agreement=0.99),
    "fp16": Limits(min_cosine=0.999, max_rel_error=0.05, min_agreement=0.99),
    "bf16": Limits(min_cosine=0.995, max_rel_error=0.1, min_agreement=0.95),
    "int8": _EIGHT_BIT,
    "fp8": _EIGHT_BIT,
    "4-bit": _EIGHT_BIT,
    "unknown": _EIGHT_BIT,  # A prebuilt engine, which may be in any of them.
}
# Each limit, the error that it bounds, and how that reads in a sentence.
_BOUNDS = {
    "min_cosine": ("cosine", "cosine similarity"),
    "max_rel_error": ("rel_error", "relative error"),
    "max_abs_error": ("max_abs_error", "largest error"),
    "min_top1": ("top1_agreement", "top-1 agreement"),
    "min_agreement": ("agreement", "share of equal values"),
}
_WORST = {"max_abs_error": max, "rel_error": max, "cosine": min, "top1_agreement": min}


@dataclass(frozen=True)
class Judgement:
    columns: dict[str, Any]
    notes: list[str]
    failure: str | None = None


@dataclass(frozen=True)
class Standard:
    """What one case's outputs are held to. An output whose limits are None is ignored."""

    outputs: tuple[tuple[Output, dict[str, float] | None], ...]
    random_outputs: tuple[str, ...]
    reference_precision: str
    waive: str | None
    no_reference: str | None


def standard_of(job: PlannedJob, case: CaseFiles) -> Standard:
    settings, facts = job.model.spec.accuracy, job.model.facts
    outputs = tuple((output, _limits(settings, job, output.name)) for output in facts.outputs)
    return Standard(
        outputs, case.random_outputs, facts.precision, settings.waive, case.no_reference
    )


def judge(standard: Standard, measured: dict[str, dict[str, Any]]) -> Judgement:
    if standard.waive:
        return Judgement({"accuracy": "waived"}, [f"accuracy check waived: {standard.waive}"])
    if why := standard.no_reference:
        return Judgement({"accuracy": "not comparable"}, [f"not comparable: {why}"])
    failures, excuses, compared, nonfinite = [], dict[str, list[str]](), [], 0
    for output, limits in standard.outputs:
        errors = measured.get(output.name)
        if limits is None:
            excuses.setdefault("ignored", []).append(output.name)
        elif errors is None:
            excuses.setdefault("not comparable, being no tensor of numbers", []).append(output.name)
        else:
            nonfinite += errors["nonfinite"]
            breach = _breach(errors, limits)
            excuse = _excuse(output, standard, errors, breach)
            if excuse and not errors["nonfinite"]:
                excuses.setdefault(f"not comparable, {excuse}", []).append(output.name)
            else:
                compared.append(errors)
                failures += [f"'{output.name}' {breach}"] if breach else []
    columns = {
        metric: worst((each[metric] for each in compared if metric in each), default=None)
        for metric, worst in _WORST.items()
    }
    verdict = "failed" if failures else "passed" if compared else "not comparable"
    columns |= {"accuracy": verdict, "nonfinite": nonfinite, "output_errors": json.dumps(measured)}
    notes = [f"{why}: {', '.join(names)}" for why, names in excuses.items()]
    if standard.reference_precision != "fp32":
        notes.append(f"the reference is the {standard.reference_precision} file itself, on a CPU")
    return Judgement(columns, notes, "; ".join(failures[:3]) or None)


def _limits(settings: Accuracy, job: PlannedJob, output: str) -> dict[str, float] | None:
    """None if the output is ignored."""
    names = [each.name for each in job.model.facts.outputs]
    patterns = sorted(settings.outputs, key=names.__contains__)
    own = [settings.outputs[p] for p in patterns if output in matching(p, names)]
    if any(limits.ignore for limits in own):
        return None
    by_precision = [limits for name, limits in settings.precisions.items() if name == job.precision]
    merged: dict[str, float] = {}
    for limits in (DEFAULT_LIMITS[job.route.computes], settings, *by_precision, *own):
        merged |= {key: getattr(limits, key) for key in _BOUNDS if getattr(limits, key) is not None}
    return merged


def _breach(errors: dict[str, Any], limits: dict[str, float]) -> str | None:
    if errors["nonfinite"]:
        return f"has {errors['nonfinite']} NaN or infinite values that differ from the reference"
    if errors["shape"] != errors["reference_shape"]:
        ours, theirs = (format_shape(tuple(errors[k])) for k in ("shape", "reference_shape"))
        return f"is {ours}, but the reference is {theirs}"
    for key, limit in limits.items():
        metric, words = _BOUNDS[key]
        value, least = errors.get(metric), key.startswith("min")
        if value is not None and (value < limit if least else value > limit):
            return f"has {words} {value:.6g}, {'below' if least else 'above'} {key} {limit:g}"
    return None


def _excuse(
    output: Output, standard: Standard, errors: dict[str, Any], breach: str | None
) -> str | None:
    if output.name in standard.random_outputs:
        return "being random"
    if output.selected:
        return "as the data decides its size and order"
    if output.data_sized and errors["shape"] != errors["reference_shape"]:
        return "as the data decides its size"
    if output.ranked and breach:
        return "as the data decides its order"
    return None
