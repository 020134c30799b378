"""Read from a large store only the rows that can affect a purchase."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from results.procure.assessment import SETUP
from results.procure.paced import LOAD
from results.schema import Row
from results.store import Store

_DEVICE = (
    *("device", "device_model", "host", "kind", "family", "imported_from"),
    *("memory_gb", "power_limit_w", "power_mode"),
)
# Of rows that agree in these, and in which of `_PRESENT` they have, only the last can count.
_ALIKE = (
    *("model", "model_hash", "device", "device_model", "backend_version", "profile", "timing"),
    *("input_values", "device_uuid", "machine_id", "memory_gb", "power_limit_w"),
    *("status", "fault", "conditions", "accuracy", "calibration", "paced_kept_up", *LOAD, *SETUP),
    "capacity_settled",
)
_PRESENT = ("median_ms", "p99_ms", "paced_p99_ms", "load_power_w", "capacity_per_s")
COLUMNS = tuple(dict.fromkeys(("run_id", "measurement_id", *_DEVICE, *_ALIKE, *_PRESENT)))


def relevant_rows(store: Store, index: pa.Table, models: Sequence[str]) -> list[Row]:
    """Return these models' rows that no later row replaces, with all columns, oldest first.

    `index` holds `COLUMNS` of the selected rows, oldest first.
    """
    own = index.filter(pc.field("model").isin(models))
    keys = own.select(_ALIKE).unify_dictionaries()
    for column in _PRESENT:
        keys = keys.append_column(column, own[column].is_valid())
    groups = keys.append_column("row", [np.arange(own.num_rows)]).group_by(keys.column_names)
    kept = np.array(own["imported_from"].is_valid())  # No imported row replaces another.
    kept[groups.aggregate([("row", "max")])["row_max"].to_numpy()] = True
    # A whole module's rows count only together.
    together, runs = own["concurrency"].is_valid().to_numpy(), own["run_id"].cast(pa.string())
    kept |= together & pc.is_in(runs, runs.filter(kept & together).unique()).to_numpy()
    ids = own["measurement_id"].filter(kept).to_pylist()
    return list(store.table(None, set(runs.filter(kept).to_pylist()), ids=ids).to_pylist())


def device_rows(index: pa.Table) -> list[Row]:
    """List each device once a run, which is enough to price it and to count its MIG slices."""
    devices = index.select(["run_id", *_DEVICE]).unify_dictionaries()
    return list(devices.group_by(devices.column_names, use_threads=False).aggregate([]).to_pylist())
