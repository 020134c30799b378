"""A real trtexec log is the baseline of a real measured row, and of a later log."""

import re
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from results.layers.query import LayerQuery, query_layers
from results.store import Store, records
from results.trtexec.importer import import_paths
from tests.support.commands import pick
from tests.support.nights import judged, write

ROOT = Path(__file__).parents[3]
LOG = (ROOT / "tests/data/trtexec/resnet18-64.log").read_text()
LOGS = "imported_from=*.log"


def log(name, factor=1.0, year=2026):
    text = re.sub(r"= ([\d.]+) ms", lambda ms: f"= {float(ms[1]) * factor:.6g} ms", LOG)
    Path(name).write_text(text.replace("/2026-", f"/{year}-"))
    return Path(name)


def imported(*paths, **given):
    given = {key: value for key, value in ({"precision": "fp16"} | given).items() if value}
    return import_paths(paths, Path("trtfleet-store"), given).rows[0]["run_id"]


@pytest.fixture(scope="module")
def measure():
    rows = records(Store.open(ROOT / "examples/h100-tensorrt").measurements())
    real = pick(rows, model="resnet18", precision="fp16", batch=64, profile="auto")[-1]

    def call(factor, model="resnet18"):
        own = {"run_id": "run", "measurement_id": uuid.uuid4().hex, "started_at": datetime.now(UTC)}
        times = {"median_ms": real["median_ms"] * factor, "median_high_ms": None}
        write(real | own | times | {"model": model, "series_id": model})

    return call


def outcome(**options):
    status, [first, *_] = judged(**options)
    return status, first["verdict"], first["ratio"] and round(first["ratio"], 1)


@pytest.mark.parametrize("log_first", [True, False])
@pytest.mark.parametrize(("factor", "status"), [(1, 0), (3, 1)])
def test_a_measured_row_meets_its_log(measure, log_first, factor, status):
    steps = [lambda: imported(log("a.log")), lambda: measure(factor)]
    for step in steps if log_first else reversed(steps):
        step()
    assert outcome(baseline=LOGS) == (status, "unclear", factor)


@pytest.mark.parametrize("given", [{}, {"precision": None}])
def test_every_import_is_in_the_baseline(measure, given):
    imported(log("a.log"), **given)
    imported(log("b.log", 1.001), model="fine")
    measure(3)
    measure(1, "fine")
    assert outcome(baseline=LOGS) == (1, "unclear", 3)


@pytest.mark.parametrize(("model", "status", "ratio"), [("resnet18", 1, 3), ("fine", 0, 1)])
def test_where_reaches_past_the_logs_of_other_models(measure, model, status, ratio):
    measure(3)
    measure(1, "fine")
    imported(log("a.log"))
    imported(log("b.log", 1.001), model="fine")
    assert outcome(baseline=LOGS, where=f"model={model}") == (status, "unclear", ratio)


def test_an_import_that_passes_names_the_last_measured_run(measure, cli):
    measure(3)
    imported(log("a.log", year=2025), log("b.txt", 1.001))
    result = cli("check", "--baseline", LOGS)
    assert result.status == 0 and "check --run run`" in result.err


def test_a_log_of_another_device_is_no_baseline(measure):
    Path("a.log").write_text(LOG.replace("NVIDIA H100 80GB HBM3", "NVIDIA L4"))
    imported(Path("a.log"))
    measure(3)
    assert outcome(baseline=LOGS) == (1, "unjudged", None)


def test_a_log_of_unknown_precision_does_not_pass_beside_a_steady_one():
    old = [log("a.log"), log("b.log", 1.001)]
    new = [log("c.log", 3), log("d.log", 1.002)]
    for slow, fine in (old, new):
        last = imported(slow, fine, precision=None)
        imported(fine, model="fine")
    status, found = judged(baseline=f"run_id!={last}")
    assert (status, [row["verdict"] for row in found]) == (1, ["unclear", "steady"])


def test_an_older_log_is_not_judged_against_a_newer():
    imported(log("new.log", 3))
    old = imported(log("old.log", year=2025))
    assert outcome() == (1, "unjudged", None)
    assert judged(baseline=old)[0] == 3


def test_an_imports_newest_log_is_its_history():
    imported(log("a.log", 1, 2025), log("b.log", 3, 2024))
    imported(log("c.log", 3))
    assert outcome() == (3, "regression", 3)


def test_trtexecs_layers_of_an_equally_fast_engine_get_no_verdict():
    query = LayerQuery(baseline="run_id=*91f40e", candidate="run_id=*df14b8")
    [pair] = query_layers(ROOT / "examples/h100-tensorrt", query).pairs
    assert {chunk.verdict for chunk in pair.chunks} == {"same", "unclear"}
