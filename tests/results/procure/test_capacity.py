"""What capacity rows do to a purchase."""

import json
import shlex

import pytest

from agents.worker.settings import PRESETS
from tests.support.purchases import capacity, paced, stock, timed
from tests.support.purchases import short_simulations as short_simulations

LOST = {"status": "failed", "fault": "lost", "reason": "the deadline passed"}
QUICK, SUSTAINED = ({"timing": json.dumps(PRESETS[name])} for name in ("quick", "sustained"))


@pytest.fixture
def ask(cli):
    return lambda line: cli("procure", *shlex.split(line), "--format", "json").rows[0]


def next_night(row):
    return row | {"run_id": "run2", "started_at": timed(1, run=2)["started_at"]}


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


@pytest.mark.parametrize(
    ("limit", "other", "doubted"),
    [
        (20, {"conditions": "shared"}, False),
        (20, {"conditions": "shared", "precision": "int8"}, True),
        (40, {"conditions": "shared"}, True),
    ],
)
def test_a_shared_row_casts_no_doubt_on_a_capacity_that_bounds_it(ask, limit, other, doubted):
    stock(timed(5, **other), capacity(400, 20, run=2))
    offer = ask(f"--rate 3200 --p99 {limit}")
    assert sized(offer) == (10, "measured")
    assert ("might need fewer units" in (offer["caveats"] or "")) == doubted
    assert bool(offer["to_measure"]) == doubted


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
    stock(capacity(1000, 20), next_night(later))
    offer = ask("--rate 8000 --p99 20")
    assert sized(offer) == (units, basis)
    done = basis == "measured" or later["status"] == "inaccurate"
    assert ("--capacity 20ms" in (offer["to_measure"] or "")) != done


@pytest.mark.parametrize(
    ("nights", "units"),
    [
        ([SUSTAINED, {}], 15),
        ([{}, QUICK], 15),
        ([SUSTAINED, {}, QUICK], 15),
        ([QUICK, {}], 10),
        ([SUSTAINED, SUSTAINED, {}], 10),
        ([SUSTAINED, {"backend_version": "2"}], 10),
    ],
)
def test_a_shorter_search_does_not_hide_throttling(ask, nights, units):
    stock(*(capacity(1000 if i else 667, 20, run=i + 1, **own) for i, own in enumerate(nights)))
    assert sized(ask("--rate 8000 --p99 20")) == (units, "measured")


@pytest.mark.parametrize(
    ("search", "units", "basis"),
    [
        (capacity(1000, 20, run=3, **QUICK), 15, "estimate"),
        (capacity(700, 20, run=3), 15, "measured"),
        (capacity(700, 20, run=3, capacity_settled=None, **SUSTAINED), 15, "measured"),
    ],
)
def test_only_a_cool_search_is_slowed_as_the_device_throttles(ask, search, units, basis):
    stock(timed(4), timed(6, run=2, **SUSTAINED), search)
    offer = ask("--rate 8000 --p99 20")
    assert sized(offer) == (units, basis)
    assert ("--capacity 20ms" in (offer["to_measure"] or "")) == (basis == "estimate")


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


@pytest.mark.parametrize(("rate", "at_10", "at_20"), [(500, None, 20), (950, 10, 10)])
def test_a_later_lower_capacity_at_a_looser_limit_refutes_an_earlier_one(ask, rate, at_10, at_20):
    stock(capacity(1000, 10), next_night(capacity(rate, 20)))
    tight = ask("--rate 8000 --p99 10")
    assert (tight["units"], ask("--rate 8000 --p99 20")["units"]) == (at_10, at_20)
    assert ("--capacity 10ms" in (tight["to_measure"] or "")) == (at_10 is None)


def test_times_that_were_raised_to_match_a_capacity_rule_no_limit_out(ask):
    stock(timed(1), capacity(400, 20))
    offer = ask(line := "--rate 10 --p99 1.5")
    assert offer["verdict"] == "not judged" and "--capacity 1.5ms" in offer["to_measure"]
    stock(next_night(capacity(0, 1.5)))
    assert ask(line)["verdict"] == "cannot serve"


def test_a_source_above_the_capacity_has_its_batches_timed(ask):
    stock(capacity(20, 45, batch=2))
    offer = ask(line := "--sources 4 --fps 30 --p99 45")
    assert offer["verdict"] == "not judged" and "--batch-sizes 1,2" in offer["to_measure"]
    stock(timed(20, run=2))
    assert ask(line)["units"] == 4


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"conditions": "throttled"}, None),
        ({"conditions": "throttled", "capacity_settled": False}, "throttled"),
        ({"conditions": "shared"}, "shared"),
    ],
)
def test_a_capacity_has_only_the_notes_that_apply(ask, columns, said):
    stock(capacity(1000, 20, **columns))
    notes = ask("--rate 8000 --p99 20 --host-watts 0")["caveats"]
    assert said in notes and "looser" not in notes if said else notes is None


@pytest.fixture
def two_cards(cli):
    """Card holds 1,000 requests/s at 500 W. Both were measured under one host's name."""

    def answer(rate, watts, line):
        fast = {"device_model": "Fast", "capacity_power_w": watts}
        stock(capacity(1000, 10, capacity_power_w=500), next_night(capacity(rate, 10, **fast)))
        return " ".join(cli("procure", "--p99", "10ms", *line.split()).out.split())

    return answer


def test_a_purchase_from_capacities_shows_its_arithmetic(two_cards):
    prices = "--price Card=900 --price Fast=2000 --host-price 300 --devices-per-host 4"
    said = two_cards(1250, 600, f"--rate 7000 {prices} --host-watts 0 --electricity 0.1 --spares 1")
    assert "Measured: buy 10 x Card, 1 of them spare, for 21,726 in all." in said
    assert "One Card holds 1,000 requests/s (900 to 1,100), and would be at 78% of that." in said
    assert "One Fast holds 1,250 requests/s (1,125 to 1,375), and would be at 80%" in said
    assert "Cost: 9,900 to buy, with 3 hosts, and 11,826 for electricity (4,500 W" in said


@pytest.mark.parametrize(
    ("watts", "line", "said"),
    [
        (500, "--electricity 0", "Measured: buy 2 x Fast, for 2,000"),
        (500, "--electricity 0", "Runner-up: buy 2 x Card, which costs the same."),
        (505, "", "Card costs the same so far, and wins if a kWh costs anything"),
        (505, "--electricity 0.1", "close call: buy 2 x Card"),
        (505, "--electricity 0.1", "26 more (under 1%), but a power reading may be off by more"),
        (600, "--electricity 0.1", "Measured: buy 2 x Card"),
    ],
)
def test_two_cards_that_need_as_many_units(two_cards, watts, line, said):
    assert said in two_cards(1100, watts, f"--rate 1200 --price 1000 {line}")


@pytest.mark.parametrize(
    ("other", "close"),
    [
        ("--price Fast=1200", True),
        ("--price Fast=1600", False),
        ("--price-per-hour Card=0.04", False),  # Rented, Card is 5% dearer at any count.
        ("--price-per-hour Card=0.04 --price Fast=1300", True),
        ("--claimed-rate New=1000 --claimed-by them --price New=1100", True),
    ],
)
def test_a_call_is_close_if_the_intervals_could_reverse_it(two_cards, other, close):
    free = "--host-price 0 --electricity 0"
    said = two_cards(1120, 500, f"--rate 8000 --price Card=1000 {free} {other}")
    assert f"Measured{', but a close call' if close else ''}: buy 10 x Card" in said
    assert ("the order is unclear" in said) == close


@pytest.mark.parametrize(
    ("limit", "price", "unclear"), [(2, 1, True), (2, 11, False), (20, 1, False)]
)
def test_a_device_does_not_lose_for_being_held_to_a_tighter_limit(cli, limit, price, unclear):
    stock(capacity(1000, 20), capacity(200, limit, device="b/gpu0", device_model="Other"))
    line = f"procure --rate 8000 --p99 20 --price Card=1 --price Other={price} --host-price 0"
    said = " ".join(cli(*line.split(), "--electricity", 0, "--details").out.split())
    assert ("measured within only 2 ms, so the order is unclear" in said) == unclear
    assert ("--measure would run m on Other" in said) == unclear


def test_the_selector_for_one_input_size_keeps_every_devices_capacity(cli):
    long = {"request_shapes": "x:1x9", "run": 2}
    other = capacity(500, 20, 2, shapes="x:2x9", device="b/gpu0", device_model="Other", **long)
    stock(capacity(900, 20), capacity(400, 20, shapes="x:8x9", **long), other)
    where = cli("procure", "--rate", 8000).err.split("'")[-2]
    offers = cli("procure", "--rate", 8000, "--where", where, "--format", "json").rows
    assert [offer["units"] for offer in offers] == [20, 25]
