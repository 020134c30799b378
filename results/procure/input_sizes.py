"""Require that a model's rows are of one input size."""

from __future__ import annotations

import json
from collections.abc import Sequence

from results.errors import InputError
from results.schema import Row
from results.shapes import parse_spec


def require_one_size(model: str, rows: Sequence[Row]) -> None:
    """Refuse rows of several input sizes: the smallest would win, whatever the load's size is."""
    timed = {row["shapes"]: row for row in rows if row["shapes"] and row["median_ms"]}
    sizes: dict[tuple[str, int], set[tuple[int, int | None]]] = {}
    for spec, row in timed.items():
        for name, shape in parse_spec(spec).items():
            for axis, size in enumerate(shape):
                sizes.setdefault((name, axis), set()).add((size, row["batch"]))
    varying = {key: seen for key, seen in sizes.items() if len({size for size, _ in seen}) > 1}
    # Only one axis of an input can be its batch.
    if len({name for name, _ in varying}) == len(varying) and all(
        len({size / (batch or 1) for size, batch in seen}) == 1 for seen in varying.values()
    ):
        return
    raise InputError(
        f"{model} was measured at several input sizes ({'; '.join(list(timed)[:6])}). Choose the "
        f"load's, as in --where 'model={model},{_selector(list(timed.values()))}', and give each "
        "other model a --where of its own"
    )


def _selector(rows: Sequence[Row]) -> str:
    """Suggest a selector for the last row's input size."""
    dims = [(json.loads(row["dims"] or "{}"), row["batch"]) for row in rows]
    terms = [
        f"{name}={size}"
        for name, size in dims[-1][0].items()
        if any(own.get(name, size) != size for own, _ in dims)
        and any(own.get(name, batch) != batch for own, batch in dims)
    ]
    # Each device's capacity has a batch of its own, and so other `shapes`.
    column = "request_shapes" if rows[-1]["request_shapes"] else "shapes"
    return ",".join(terms) or f"{column}={rows[-1][column]}"
