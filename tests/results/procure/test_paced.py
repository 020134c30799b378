"""What paced rows, copies and energy do to a purchase."""

import json
import shlex

import pytest

from harness.buying.commands import command
from harness.campaign.flags import load_campaign
from harness.planning.jobs import plan_jobs
from harness.planning.resolve import resolve_models
from results.procure import history
from results.procure.answer import procure
from results.procure.caveats import assumptions
from results.procure.load import Demand, Load, Terms
from results.procure.missing import missing_runs
from results.procure.records import configuration_records, offer_records
from results.schema import MEASUREMENTS
from tests.support import models
from tests.support.jobs import gpu, host
from tests.support.nights import write
from tests.support.purchases import capacity, paced, timed, whole_module

CAMERAS = Demand("m", 40 * 30, 40, 4.2)
RANDOM = Demand("m", 1200, None, 5)
FELL_BEHIND = {"p99": None, "kept_up": False}


def whole(rows):
    return [dict.fromkeys(MEASUREMENTS.names) | row for row in rows]


def answer(rows, *demands, **terms):
    """The first offer's first record, with its commands."""
    load, rows = Load(demands, electricity=terms.pop("electricity", None)), whole(rows)
    offer = procure(rows, load, {"Card": Terms(**terms)})[0]
    runs = [" ".join(command(run, "s")) for run in missing_runs(offer, load, rows)]
    return offer_records(offer, load)[0] | {"runs": runs}


@pytest.mark.parametrize(
    ("demand", "trial", "units", "basis"),
    [
        # By the estimate, 1 ms a frame needs three units for the limit, and two for throughput.
        (CAMERAS, {}, 3, "estimate"),
        (CAMERAS, paced(20, 4), 2, "measured"),
        (CAMERAS, paced(20, 4, arrivals="poisson"), 2, "measured"),
        (CAMERAS, paced(20, 4, arrivals="synchronised"), 2, "measured"),
        (CAMERAS, paced(40, 4), 2, "measured"),  # The headroom still counts.
        (CAMERAS, paced(19, 4), 3, "measured"),
        (CAMERAS, paced(13, 4), 3, "estimate"),
        (CAMERAS, paced(40, 4, fps=15), 3, "estimate"),
        (CAMERAS, paced(20, None), 3, "estimate"),
        (CAMERAS, paced(20, 4, conditions="shared"), 3, "estimate"),
        (CAMERAS, paced(10, 6), 5, "estimate"),
        (CAMERAS, paced(10, None, paced_median_ms=6), 5, "estimate"),
        (CAMERAS, paced(10, 6, arrivals="poisson"), 3, "estimate"),
        (CAMERAS, paced(10, 6, arrivals="synchronised"), 3, "estimate"),
        (CAMERAS, paced(10, 6, conditions="shared"), 3, "estimate"),
        (Demand("m", 1200, 40), paced(20, None), 2, "measured"),
        # With 20% free below 300 a second, a unit takes eight sources.
        (Demand("m", 1200, 40), paced(10, arrivals="poisson", **FELL_BEHIND), 5, "estimate"),
        (RANDOM, paced(20, 4, arrivals="poisson"), 2, "measured"),
        (RANDOM, paced(20, 4), 3, "estimate"),
        (RANDOM, paced(20, 4, arrivals="synchronised"), 3, "estimate"),
        (RANDOM, paced(10, 6), 5, "estimate"),
    ],
)
def test_what_a_paced_row_proves_and_refutes(demand, trial, units, basis):
    found = answer([timed(1, **trial)], demand)
    assert (found["units"], found["basis"]) == (units, basis)
    asked = " ".join(found["runs"])
    assert ("--capacity" in asked) == bool(demand.p99_ms)
    assert ("--sources" in asked) == (basis == "estimate" and not demand.p99_ms)
    assert (found["estimated_p99_ms"] is None) == (basis == "measured")


@pytest.mark.parametrize(
    ("later", "proven", "refuted"),
    [
        ({}, True, True),
        ({"profile": "wide"}, True, True),
        ({"model_hash": "new"}, False, False),
        ({"backend_version": "2"}, False, False),
        ({"ms": 1.1}, False, True),
        ({"ms": 0.9}, True, False),
    ],
)
def test_a_paced_row_outlives_its_run_while_nothing_changes(later, proven, refuted):
    def after(trial):
        newer = timed(**{"ms": 1, "run": 2, "model_hash": "old"} | later)
        return answer([timed(1, model_hash="old", **trial), newer], CAMERAS)

    assert (after(paced(20, 4))["basis"] == "measured") == proven
    assert (after(paced(10, 6))["units"] == 5) == refuted


def test_a_failure_overrules_a_success_unless_the_same_load_was_run_again():
    passed, failed = timed(1, **paced(20, 4)), timed(1, run=2, **paced(15, 6))
    found = answer([passed, failed], CAMERAS)
    assert found["units"] == 3 and "its p99 was 6 ms with 15 staggered" in found["caveats"]
    assert answer([passed, failed, timed(1, run=3, **paced(15, 3))], CAMERAS)["units"] == 2
    assert answer([passed, timed(1, run=2, **paced(20, None))], CAMERAS)["units"] == 2


def test_a_unit_that_fails_one_source_cannot_serve():
    found = answer([timed(1, **paced(1, 6))], CAMERAS)
    assert found["verdict"] == "cannot serve" and "p99 was 6 ms with 1 staggered" in found["reason"]


@pytest.mark.parametrize(("p99", "units"), [(1.5, 1), (2.5, 8)])
def test_frames_out_of_step_may_miss_the_batch_that_synchronised_ones_share(p99, units):
    rows = [timed(2, 8, **paced(8, p99, arrivals="synchronised"))]
    assert answer(rows, Demand("m", 240, 8, 3.5))["units"] == units


@pytest.mark.parametrize(("limit_ms", "basis"), [(3.61, "estimate"), (3.62, "measured")])
def test_a_missed_batch_has_its_copies_and_its_handover(limit_ms, basis):
    rows = [timed(2, 8, h2d_ms=0.1, **paced(8, 1.5, arrivals="synchronised"))]
    assert answer(rows, Demand("m", 240, 8, limit_ms))["basis"] == basis


def test_models_that_share_a_unit_are_refuted_but_never_proven():
    def shared(trial):
        rows = [timed(1, **trial), timed(1, model="n", **paced(40, 2))]
        return answer(rows, Demand("m", 300, 10, 50), Demand("n", 300, 10, 50))

    assert (shared(paced(40, 2))["units"], shared(paced(40, 2))["basis"]) == (1, "estimate")
    assert shared(paced(10, 60))["units"] == 2


def test_the_range_follows_the_paced_interval():
    found = answer([timed(1, **paced(20, 4, paced_median_high_ms=2.3))], CAMERAS)
    assert (found["units"], found["units_high"]) == (2, 3)


def test_a_cheaper_estimate_names_what_is_confirmed():
    found = answer([timed(1, **paced(10, 2))], CAMERAS)
    assert found["units"] == 3 and "confirm only that 4 units" in found["caveats"]


def test_copies_count_and_their_absence_is_said():
    copies, demand = {"h2d_ms": 0.75, "d2h_ms": 0.25}, Demand("m", 8000)
    alone, streamed = timed(1, **copies), timed(1, streams=2, **copies)
    found = answer([alone], demand)  # A handover of 20 µs takes it past ten units' 8,000 a second.
    assert [found[c] for c in ("units", "service_ms", "copies_ms")] == [11, 2.02, 1]
    assert answer([streamed], demand)["units"] == 11  # Each stream waits for its own copies.
    assert answer(whole_module(1, 3, **copies), demand)["units"] == 7
    rows, load = whole([alone, timed(1, device="b/gpu0", device_model="Old")]), Load((demand,))
    assert "copies to and from Old, which" in " ".join(
        assumptions(procure(rows, load, {}), load, rows)
    )


ENERGY = {"power_w": 50.0, "load_power_w": 200.0, "energy_mj": 800.0}


@pytest.mark.parametrize(
    ("columns", "watts", "source", "per_joule"),
    [
        ({}, 300, "given", 1000 / 300),
        ({"power_w": 50.0}, 300, "given", 1000 / 300),
        ({"power_w": 350.0, "power_limit_w": 400.0}, 400, "power limit", 2.5),
        ({"power_w": 350.0}, None, None, None),
        ({"power_w": 50.0, "family": "jetson"}, 300, "given", 1000 / 300),
        ({"power_w": 400.0, "family": "jetson"}, 400, "short bursts", 2.5),
        (ENERGY, 200, "full load", 2.5),
        (ENERGY | paced(10, 4, paced_power_w=90.0), 90, "paced load", 2.5),
        (ENERGY | paced(5, 4, paced_power_w=60.0), 200, "full load", 2.5),
        (ENERGY | {"conditions": "shared"}, 300, "given", 1000 / 300),
        (ENERGY | {"device": "a/gpu0-mig0", "device_model": "Card MIG 1g"}, None, None, None),
    ],
)
def test_power_comes_from_the_best_reading(columns, watts, source, per_joule):
    found = answer([timed(2, 2, **columns)], Demand("m", 300, 10), watts=300, electricity=0.1)
    assert (found["watts"], found["watts_from"]) == (watts, source)
    assert found["samples_per_joule"] == pytest.approx(per_joule)
    readable = source not in ("full load", "paced load") and "device" not in columns
    assert ("--energy" in "".join(found["runs"])) == readable


def test_energy_outlives_its_run():
    found = answer([timed(2, 2, **ENERGY), timed(2, 2, run=2, power_w=50.0)], Demand("m", 300))
    assert (found["watts"], found["samples_per_joule"]) == (200, pytest.approx(2.5))


def test_cold_rows_count_only_where_none_is_warm():
    cold, load = timed(4, run=2, timing='{"cold_l2": true}'), Load((Demand("m", 800),))
    warm = timed(1, timing='{"cold_l2": false}')
    [offer] = procure(whole([timed(0.1, timing=None), warm, cold]), load, {})
    chosen, other = configuration_records(offer)
    assert chosen.measurement_id == warm["measurement_id"] and "cold L2" in other.reason
    alone = answer([cold], *load.demands)
    assert alone["units"] == 4 and '"cold_l2": true' in alone["runs"][0]


def test_the_confirming_run_has_the_rows_engine_and_its_smaller_batches(tmp_path):
    path = models.dense(tmp_path / "m.onnx")
    ends = {"min_shapes": "x:1x64", "opt_shapes": "x:4x64", "max_shapes": "x:16x64"}
    own = {"model_files": json.dumps({"onnx": str(path)}), **ends}
    rows = [timed(ms, b, shapes=f"x:{b}x64", **own) for b, ms in ((1, 3), (4, 4), (16, 90))]
    _, _, target, *words = shlex.split(answer(rows, Demand("m", 1230, 41))["runs"][-1])
    pairs = list(zip(words[::2], words[1::2], strict=True))
    assert pairs[-4:-1] == [("--sources", "21"), ("--fps", "30"), ("--arrivals", "staggered")]
    flags = {flag: value for flag, value in pairs if flag.endswith("-shapes")}
    flags["--shapes"] = [value for flag, value in pairs if flag == "--shapes"]
    campaign = load_campaign(tmp_path / target, flags)
    [job] = plan_jobs(campaign, resolve_models(campaign), [host(gpu())])[:1]
    planned = [job.columns(measurement) for measurement in job.measurements]
    assert [row["batch"] for row in planned] == [1, 4] and ends.items() <= planned[0].items()


def test_a_slow_load_is_confirmed_for_long_enough_and_with_the_rows_settings():
    builder = json.dumps({"tf32": False, "optimization_level": 0, "sparsity": False, "flags": []})
    rows = [timed(1, builder=builder, timing='{"cuda_graph": false}')]
    rows.append(capacity(0.1, 9, builder=builder, timing='{"cuda_graph": false}'))
    [run] = answer(rows, Demand("m", 2 / 3, 1, 9))["runs"]
    [model] = json.loads(shlex.split(run)[2])["models"]
    assert model["paced"] == {"sources": 1, "fps": 0.667, "arrivals": "staggered", "seconds": 225}
    assert model["builder"] == {"optimization_level": 0, "tf32": False}
    assert model["timing"] == {"cuda_graph": False}


def test_a_model_that_a_jetson_never_ran_is_asked_of_its_gpu():
    dla_first = whole_module(1, 3, model="n")[::-1]
    load, rows = Load((Demand("m", 1), Demand("n", 1))), whole([timed(1), *dla_first])
    [run] = missing_runs(procure(rows, load, {})[1], load, rows)
    assert run.row["device_model"] == "Jetson AGX Orin 64GB"


def test_only_the_rows_that_can_count_are_read(tmp_path):
    telling = [timed(1, **paced(20, 4)), timed(1, run=2, **ENERGY), timed(1, run=9)]
    module = whole_module(1, 3, run=3)
    module_again = [row | {"status": "failed"} for row in whole_module(1, 3, run=4)[:1]]
    module_again += whole_module(1, 3, run=4)[1:]
    nights = [timed(1, run=run) for run in range(3, 9)]
    store = write(
        *telling, *nights, *module, *module_again, timed(1, model="n"), path=tmp_path / "s"
    )
    rows = history.relevant_rows(store, store.table(history.COLUMNS, encoded=True), ["m"])
    expected = {row["measurement_id"] for row in (*telling, *module, *module_again)}
    assert {row["measurement_id"] for row in rows} == expected
