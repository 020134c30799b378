"""Plan a capacity search: what one request is, and how far its batch may grow."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from agents.worker.contract import Capacity, Shapes
from harness.campaign.quantities import limit_in_ms
from harness.campaign.schema import ModelSpec
from harness.models.facts import Facts
from harness.planning.timed import TimedProfile, profile_of

_MOST_BATCH = 1024


def capacity_of(spec: ModelSpec, facts: Facts) -> Capacity | None:
    """Return the search that the model asks for. The batch sizes that it gives are a ceiling."""
    if not spec.capacity:
        return None
    named = (size for symbol in facts.batch_symbols for size in spec.dims.get(symbol, ()))
    axes = {} if spec.engine else _batch_axes(facts)
    most = max([*spec.batch_sizes, *named], default=_MOST_BATCH) if axes else 1
    return Capacity(limit_in_ms(spec.capacity), most, axes)


def request_profiles(
    spec: ModelSpec, facts: Facts, planned: Sequence[TimedProfile]
) -> tuple[TimedProfile, ...]:
    """Return a profile for each kind of request among the planned shapes, if there is a search."""
    if not (capacity := capacity_of(spec, facts)):
        return tuple(planned)
    name = f"capacity {spec.capacity}"
    requests = (_one_request(capacity, shapes) for timed in planned for shapes in timed.shapes)
    return tuple(
        TimedProfile(
            replace(planned[0].profile, name=name)
            if spec.engine
            else profile_of(name, facts, request, request, request),
            (request,),
        )
        for request in {repr(request): request for request in requests}.values()
    )


def _one_request(capacity: Capacity, shapes: Shapes) -> Shapes:
    axes = capacity.batch_axes
    return {
        name: tuple(1 if axis == axes.get(name) else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _batch_axes(facts: Facts) -> dict[str, int]:
    """Return each input's batch axis, or none unless repeating along those makes a valid batch."""
    axes = {}
    for tensor in facts.inputs:
        words = (re.findall(r"[\w.]+", dim) for dim in tensor.dims if isinstance(dim, str))
        mentions = sum(not set(names).isdisjoint(facts.batch_symbols) for names in words)
        axis = facts.batch_axis(tensor)
        if tensor.is_shape or mentions > (axis is not None):
            return {}
        if axis is not None:
            axes[tensor.name] = axis
    return axes
