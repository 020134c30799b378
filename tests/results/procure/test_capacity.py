"""What capacity rows do to a purchase."""

import shlex

import pytest

from tests.support.purchases import capacity, paced, stock, timed

LOST = {"status": "failed", "fault": "lost", "reason": "the deadline passed"}


@pytest.fixture
def ask(cli):
    return lambda line: cli("procure", *shlex.split(line), "--format", "json").rows[0]


def sized(offer):
    return offer["units"], offer["basis"]


@pytest.mark.parametrize(
    "load", ["--rate 8000 --p99 20", "--rate 8000 --p99 50", "--sources 400 --fps 20 --p99 20"]
)
def test_a_capacity_gives_a_measured_answer_with_its_range_and_power(ask, load):
    stock(capacity(1000, 20, capacity_power_w=250, power_w=90))
    offer = ask(f"{load} --watts 700")
    assert sized(offer) == (10, "measured") and offer["binding_limit"] == "capacity"
    assert (offer["units_low"], offer["units_high"]) == (10, 12)
    assert (offer["watts"], offer["watts_from"]) == (2500, "capacity load")
    assert (offer["capacity_per_s"], offer["estimated_p99_ms"]) == (1000, None)
    assert ("--capacity 50ms" in (offer["to_measure"] or "")) == load.endswith("50")


@pytest.mark.parametrize(
    ("rate", "limit", "verdict"),
    [
        (1000, 10, "not judged"),
        (0, 10, "cannot serve"),
        (0, 20, "cannot serve"),
        (0, 30, "not judged"),
    ],
)
def test_a_capacity_proves_nothing_across_its_limit(ask, rate, limit, verdict):
    stock(capacity(rate, 20))
    offer = ask(f"--rate 10 --p99 {limit}")
    assert offer["verdict"] == verdict
    assert (f"--capacity {limit}ms" in (offer["to_measure"] or "")) == (verdict == "not judged")


@pytest.mark.parametrize(
    ("load", "other", "units", "basis"),
    [
        ("--rate 3200 --p99 20", {}, 10, "measured"),
        ("--sources 160 --fps 20 --p99 20", {}, 10, "measured"),
        ("--rate 3200 --p99 20", {"precision": "int8"}, 5, "estimate"),
        ("--rate 3200 --p99 20", {"backend_version": "2", "run": 2}, 5, "estimate"),
        ("--rate 3200 --p99 20", {"backend_version": "0", "run": 0}, 10, "measured"),
        ("--rate 3200 --p99 19", {}, 11, "estimate"),
    ],
)
def test_a_capacity_overrules_a_rosier_estimate(ask, load, other, units, basis):
    stock(capacity(400, 20, backend_version="1"), timed(1, **{"backend_version": "1"} | other))
    assert sized(ask(load)) == (units, basis)


def test_at_a_looser_limit_an_estimate_wins_only_by_what_the_limit_adds(ask):
    stock(timed(1), timed(4, 16), capacity(30, 2))
    offer = ask(line := "--rate 16000 --p99 100")
    assert sized(offer) == (6, "estimate") and "confirm only that 667 units" in offer["caveats"]
    stock(capacity(2000, 20, run=2))  # By the rows, it would be over 3,500.
    assert sized(ask(line)) == (10, "measured")


def test_a_capacity_of_0_rules_out_only_its_limit(ask):
    stock(timed(1), capacity(0, 3))
    assert ask("--sources 1 --fps 30 --p99 3")["verdict"] == "cannot serve"
    assert sized(ask("--rate 4000 --p99 100")) == (6, "estimate")


def test_steady_sources_may_be_paced_beyond_a_capacity(ask):
    stock(timed(10), capacity(2, 12))
    assert sized(ask("--sources 4 --fps 30 --p99 12")) == (4, "estimate")  # One never queues.
    stock(capacity(40, 45, run=2))
    offer = ask(line := "--sources 4 --fps 30 --p99 45")
    assert sized(offer) == (4, "measured") and "--sources 2 --fps 30" in offer["to_measure"]
    stock(timed(10, run=3, **paced(2, 20)))
    assert sized(ask(line)) == (2, "measured")


@pytest.mark.parametrize(
    ("later", "units", "basis"),
    [
        (capacity(500, 20, batch=4), 20, "measured"),
        (capacity(100, 20, conditions="shared"), 10, "measured"),
        (capacity(None, 20, **LOST), 10, "measured"),
        (capacity(2000, 20, capacity_settled=False), 10, "measured"),
        (capacity(500, 20, capacity_settled=False), 20, "estimate"),
        (capacity(2000, 20, status="inaccurate"), None, "estimate"),
        (capacity(2000, 20, accuracy="waived"), None, "estimate"),
    ],
)
def test_which_later_capacity_replaces_an_earlier_one(ask, later, units, basis):
    stock(
        capacity(1000, 20), later | {"run_id": "run2", "started_at": timed(1, run=2)["started_at"]}
    )
    offer = ask("--rate 8000 --p99 20")
    assert sized(offer) == (units, basis)
    done = basis == "measured" or later["status"] == "inaccurate"
    assert ("--capacity 20ms" in (offer["to_measure"] or "")) != done


@pytest.mark.parametrize("row", [capacity(None, 20, **LOST), capacity(9000, 20, model_hash="old")])
def test_a_device_without_a_good_capacity_is_not_judged(cli, row):
    other = {"device": "b/gpu0", "device_model": "Dear", "model_hash": "new", "run": 2}
    stock(row, capacity(1000, 20, **other))
    line = "procure --rate 8000 --p99 20 --price 1 --format json"
    _, card = cli(*line.split()).rows
    assert card["verdict"] == "not judged" and "--capacity 20ms" in card["to_measure"]


def test_a_capacity_does_not_stand_for_the_times_of_a_stage(ask):
    stock(capacity(1000, 20, batch=16), timed(1, model="n"))
    offer = ask(line := "--sources 4 --fps m=30 --fps n=30 --frame-p99 50")
    assert offer["verdict"] == "not judged" and "--batch-sizes 1,2,4,8,16" in offer["to_measure"]
    stock(timed(2, run=2))
    assert [ask(line)[key] for key in ("units", "batch", "to_measure")] == [1, 1, None]


@pytest.mark.parametrize(("mb", "units"), [(3000, 1), (4000, 2)])
def test_servers_share_a_card_only_within_its_memory(ask, mb, units):
    memory = {"memory_gb": 8, "memory_mb": 100, "capacity_memory_mb": mb}
    stock(*(capacity(1000, 20, model=model, **memory) for model in "mn"))
    assert ask("--model m --model n --rate 10")["units"] == units
