"""Choose the shapes to time, and the optimization profiles that hold them."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterable, Sequence

from agents.worker.contract import Profile, Shapes
from harness.campaign.schema import Bounds, ModelSpec
from harness.campaign.wildcards import matching
from harness.models.facts import Facts
from harness.models.inputs import needs_value
from harness.models.samples import Sample
from harness.planning.capacity import capacity_of
from harness.planning.dimensions import Dimensions, Sizes
from harness.planning.expressions import evaluate
from harness.planning.timed import AUTO, TimedProfile, per_shape, profile_of
from results.errors import InputError, Location, MissingInputs
from results.shapes import format_shape, format_spec

log = logging.getLogger("trtfleet")

_MOST_SHAPES = 10_000
_MOST_PLACINGS = 200_000
_ENDS = ("min", "opt", "max")


def plan_profiles(
    spec: ModelSpec, facts: Facts, samples: Sequence[Sample] = ()
) -> tuple[TimedProfile, ...]:
    dimensions = Dimensions(
        facts, unvalued_inputs(spec, facts, samples[0].arrays if samples else ())
    )
    base = constant_sizes(spec, dimensions)
    asked = [(base | sizes, at) for sizes, at in _asked(spec, dimensions, samples)]
    if len(spec.profiles) * len(asked) > _MOST_PLACINGS:
        raise InputError(
            f"{len(spec.profiles)} profiles times {len(asked)} shapes is over {_MOST_PLACINGS}; "
            "ask for fewer",
            ("profiles",),
        )
    if spec.profiles:
        profiles = _named(spec, dimensions, base, asked)
    else:
        shapes = _distinct(dimensions.complete(sizes, at) for sizes, at in asked or [(base, ())])
        # Where a label is wrong, nothing tells which ends of a range would be valid inputs.
        mislabelled = len(shapes) > 1 and not all(map(dimensions.follows_labels, shapes))
        apart = spec.per_shape or mislabelled
        profiles = per_shape(facts, shapes) if apart else [_auto(dimensions, shapes)]
    searched = (search := capacity_of(spec, facts)) and search.batch_axes
    for symbol in sorted(dimensions.defaulted - set(facts.batch_symbols if searched else ())):
        log.warning(
            "%s: '%s' is open, so it is 1. Set it with --dim %s=1,8", spec.name, symbol, symbol
        )
    return tuple(profiles)


def unvalued_inputs(spec: ModelSpec, facts: Facts, sampled: Iterable[str]) -> set[str]:
    """Return the inputs that steer the work, and that neither `inputs` nor the samples give."""
    names = [tensor.name for tensor in facts.inputs if needs_value(facts, tensor)]
    given = (name for pattern in spec.inputs for name in matching(pattern, names))
    return set(names) - {*given, *sampled}


def grid_size(spec: ModelSpec) -> int:
    """Count the shapes that `dims` and `batch_sizes` ask for. It needs no model, so it is quick."""
    size = math.prod(len(set(sizes)) or 1 for sizes in (*spec.dims.values(), spec.batch_sizes))
    _require_few(size)
    return size


def _require_few(shapes: int) -> None:
    if shapes > _MOST_SHAPES:
        raise InputError(f"this asks for more than {_MOST_SHAPES} shapes; ask for fewer", ("dims",))


def constant_sizes(spec: ModelSpec, dimensions: Dimensions) -> Sizes:
    """Return the shape-tensor values that `inputs` fixes."""
    values = {
        name: tuple(map(int, spec.inputs[pattern].value or ()))
        for name, pattern in dimensions.expand(list(spec.inputs), ("inputs",)).items()
        if dimensions.facts.input(name).is_shape
    }
    return dimensions.read({n: v for n, v in values.items() if v}, ("inputs",))


def _asked(
    spec: ModelSpec, dimensions: Dimensions, samples: Sequence[Sample]
) -> list[tuple[Sizes, Location]]:
    """Return the sizes to time, each with the setting that asked for it."""
    axes = [
        [dimensions.named(name, size, ("dims", name)) for size in dict.fromkeys(sizes)]
        for name, sizes in spec.dims.items()
    ]
    if spec.batch_sizes:
        axes.append([dimensions.batch(size, ("batch_sizes",)) for size in spec.batch_sizes])
        if any(axis[0].symbols.keys() & axes[-1][0].symbols.keys() for axis in axes[:-1]):
            raise InputError("`dims` sets the batch too; keep one of the two", ("batch_sizes",))
    sampled = list({repr(s): s for s in (sample_sizes(dimensions, e) for e in samples)}.values())
    _require_few(math.prod(map(len, axes)) * max(1, len(spec.shapes), len(sampled)))
    grid = [_merged(choice) for choice in itertools.product(*axes)]
    crossed: Location = ("dims",) if spec.dims else ("batch_sizes",) if axes else ("samples",)

    asked: list[tuple[Sizes, Location]] = []
    grid_is_used = False
    for index, shapes in enumerate(spec.shapes):
        at: Location = ("shapes", index)
        sizes = dimensions.read(shapes, at)
        dimensions.refuse_slips(shapes, at)
        grid_is_used |= (grid[0] | sizes) != sizes  # It fills in what the shape leaves open.
        asked += [(_merged([*sampled[:1], point, sizes]), at) for point in grid]
    if (axes and not grid_is_used) or (sampled and not spec.shapes and not spec.profiles):
        starts = sampled or [Sizes()]
        asked += [(start | point, crossed) for start in starts for point in grid]
    return asked


def sample_sizes(dimensions: Dimensions, sample: Sample) -> Sizes:
    facts = dimensions.facts
    shapes = {
        name: tuple(map(int, array.flat)) if facts.input(name).is_shape else array.shape
        for name, array in sample.arrays.items()
    }
    try:
        sizes = dimensions.underived(dimensions.read(shapes, ()))
    except InputError as error:
        raise InputError(f"{sample.origin}: {error}", ("samples",)) from None
    unset = () if sample.batched else facts.batch_symbols
    return Sizes({s: n for s, n in sizes.symbols.items() if s not in unset}, sizes.values)


def _merged(parts: Iterable[Sizes]) -> Sizes:
    merged = Sizes()
    for part in parts:
        merged |= part
    return merged


def _distinct(shapes: Iterable[Shapes]) -> list[Shapes]:
    """Put the smallest first, so that a shape's memory is not left over from a larger one."""
    unique = {tuple(candidate.values()): candidate for candidate in shapes}
    return sorted(unique.values(), key=lambda candidate: sum(map(math.prod, candidate.values())))


def _auto(dimensions: Dimensions, shapes: list[Shapes]) -> TimedProfile:
    facts = dimensions.facts
    ends = []
    for pick in (min, max):
        end = {n: tuple(map(pick, zip(*(s[n] for s in shapes), strict=True))) for n in shapes[0]}
        # TensorRT wants each end to be a valid input, so derived axes follow the ends too.
        sizes = dimensions.read(end, ())
        free = {s: n for s, n in sizes.symbols.items() if evaluate(s, sizes.symbols) is None}
        if len(shapes) > 1:
            sizes = Sizes(free, sizes.values)
        try:
            followed = dimensions.complete(sizes, ())
        except InputError:
            followed = end
        ends.append({n: tuple(map(pick, zip(end[n], followed[n], strict=True))) for n in end})
    name = AUTO if any(tensor.dynamic for tensor in facts.inputs) else "static"
    profile = profile_of(name, facts, ends[0], shapes[len(shapes) // 2], ends[1])
    return TimedProfile(profile, tuple(shapes))


def _named(
    spec: ModelSpec, dimensions: Dimensions, base: Sizes, asked: list[tuple[Sizes, Location]]
) -> list[TimedProfile]:
    for name, listed in spec.dims.items():
        if len(set(listed)) == 1:
            base |= dimensions.named(name, listed[0], ("dims", name))
    profiles, placed, misses = [], set(), dict[int, list[str]]()
    for name, ranges in spec.profiles.items():
        ends = _ends(dimensions, base, ranges, ("profiles", name))
        profile = profile_of(name, dimensions.facts, *ends)
        # What a shape leaves open comes from the profile's opt.
        fallback = dimensions.underived(dimensions.read(ends[1], ()))
        inside = []
        for index, (sizes, at) in enumerate(asked):
            shapes = dimensions.complete(fallback | sizes, at)
            if profile.holds(shapes):
                inside.append(shapes)
                placed.add(index)
            else:
                misses.setdefault(index, []).append(_miss(profile, shapes))
        if inside or not asked:
            profiles.append(TimedProfile(profile, tuple(_distinct(inside or ends))))
    for index, (_, at) in enumerate(asked):
        if index not in placed:
            raise InputError(
                f"{'; '.join(misses[index][:4])}. Widen a profile, or drop the shape", at
            )
    for name in sorted(spec.profiles.keys() - {timed.profile.name for timed in profiles}):
        log.warning("%s: no shape lies in profile '%s', so it is not built", spec.name, name)
    return profiles


def _ends(
    dimensions: Dimensions, base: Sizes, ranges: dict[str, Bounds], at: Location
) -> list[Shapes]:
    given = [{pattern: getattr(bounds, end) for pattern, bounds in ranges.items()} for end in _ENDS]
    sizes = [dimensions.read(end_sizes, at) for end_sizes in given]
    for pattern, bounds in ranges.items():
        for low, high in (("min", "max"), ("min", "opt"), ("opt", "max")):
            lower, higher = getattr(bounds, low), getattr(bounds, high)
            if any(a > b for a, b in zip(lower, higher, strict=True)):
                raise InputError(
                    f"'{pattern}' has {low} {format_shape(lower)} above {high} "
                    f"{format_shape(higher)}. Every axis needs min <= opt <= max",
                    (*at, pattern),
                )
    try:
        return [dimensions.complete(base | end_sizes, at) for end_sizes in sizes]
    except MissingInputs as error:
        raise MissingInputs(f"in profile '{at[-1]}', {error}", error.flags, at) from None
    except InputError as error:
        raise InputError(f"in profile '{at[-1]}', {error}", at) from None


def _miss(profile: Profile, shapes: Shapes) -> str:
    name, bounds = next((n, r) for n, r in profile.ranges.items() if not r.holds(shapes[n]))
    return (
        f"{format_spec({name: shapes[name]})} is outside profile '{profile.name}' "
        f"({format_shape(bounds.min)} to {format_shape(bounds.max)})"
    )
